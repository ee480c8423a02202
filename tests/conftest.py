import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.selection import is_left_out

# Before anything imports Airflow, which reads its settings once.
HOME = Path(tempfile.mkdtemp(prefix="distjob-tests-")).resolve()
(HOME / "dags").mkdir()
for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
    del os.environ[name]
# Ray runs its workers at a low priority, at which the other lanes would starve them.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ.update(AIRFLOW_HOME=str(HOME), AIRFLOW__CORE__LOAD_EXAMPLES="False")

pytest_plugins = [
    "tests.support.dag_runs",
    "tests.support.sites",
    "tests.support.live_airflow",
    "tests.support.cluster",
    "tests.support.controllers",
    "tests.support.ray_cluster",
    "tests.support.azure.site",
]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="run every test on every backend, in both modes")
    parser.addoption("--faults", type=int, default=0, help="how many the campaign has; by default one of each kind")
    parser.addoption("--sequences", type=int, default=500, help="how many the state machine's model runs")
    parser.addoption("--seed", type=int, default=1, help="of the campaign and of the model")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = [] if config.getoption("--all-combinations") else [item for item in items if is_left_out(item)]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    # These need no cluster, and one that has been started costs CPU until its lane ends.
    items.sort(key=lambda item: item.path.parent.name not in ("unit", "model", "tasks"))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_lane(item)))


def _lane(item):
    """Most tests wait more than they compute, so lanes run side by side, each with its own Airflow and clusters."""
    folder = item.path.parent.name
    if folder in ("live", "ui", "azureml") or "[azure" in item.name:
        return "live"
    if folder != "unit" and "kubernetes" in item.nodeid:
        return "kubernetes"
    return "ray" if folder in ("ray", "unit", "model", "tasks") or "[ray" in item.name else "local"


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def airflow_home():
    return HOME
