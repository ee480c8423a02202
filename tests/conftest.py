import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before anything imports Airflow, which reads its settings once.
HOME = Path(tempfile.mkdtemp(prefix="distjob-tests-")).resolve()
(HOME / "dags").mkdir()
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=str(HOME), AIRFLOW__CORE__LOAD_EXAMPLES="False")

pytest_plugins = [
    "tests.support.dag_runs",
    "tests.support.sites",
    "tests.support.live_airflow",
    "tests.support.cluster",
    "tests.support.controllers",
    "tests.support.ray_cluster",
]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Most tests wait more than they compute, so four lanes run side by side, each with its own Airflow."""
    for item in items:
        folder, on_cluster = item.path.parent.name, "kubernetes" in item.name
        lane = folder if folder in ("kubernetes", "live") else "cluster" if on_cluster else "local"
        item.add_marker(pytest.mark.xdist_group(lane))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def airflow_home():
    return HOME
