import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.dag_runs import run_through_airflow
from tests.support.sites import SITES, assert_nothing_left, cannot_run

EXAMPLES = Path(__file__).parents[2] / "dags_examples/frameworks.py"
LINE = pytest.approx([3, 1], abs=0.01)
CASES = {
    "tensorflow_job": ("tensorflow", LINE),
    "mpi_job": ("openmpi", 500_500),
    "horovod_job": ("horovod", LINE),
    "deepspeed_job": ("deepspeed", LINE),
    "mxnet_job": ("mxnet", LINE),
    "spark_job": ("spark", {"total": 500_500, "executors": ["0", "1"]}),
    "volcano_job": (None, 500_500),
}
# The Horovod that installs here has no elastic mode.
AT_ONE_SIZE = """#!/bin/sh
while [ "$1" != --host-discovery-script ]; do shift; done
slots=$("$2" | awk -F: '{ sum += $2 } END { print sum }')
shift 2
while [ "${1#-}" != "$1" ]; do shift 2; done
exec mpirun -np $slots "$@"
"""
WITH_LAUNCHER = ("mpi_job", "horovod_job", "deepspeed_job", "spark_job")
ONLY = {"ray": ("tensorflow_job", "mxnet_job", "volcano_job"), "azure": ()}


@pytest.fixture
def run_example(site, database):
    def run(dag_id, python, envs=None):
        dag = runpy.run_path(str(EXAMPLES))[dag_id]
        dag.relative_fileloc, (task,) = EXAMPLES.name, dag.tasks
        task.envs = envs
        outcome = run_through_airflow(dag, conn_id=site.conn_id, image=site.job.get("image"), python=python)
        assert_nothing_left(site)
        return outcome.value(task.task_id)

    return run


@pytest.mark.parametrize(
    ("site", "dag_id"),
    [
        pytest.param(site, dag_id, marks=pytest.mark.ci_sites("kubernetes" if dag_id in WITH_LAUNCHER else "local"))
        for site in SITES
        for dag_id in ONLY.get(site, CASES)
    ],
    indirect=["site"],
)
def test_an_example_gets_the_answer_that_takes_all_ranks(run_example, python_of, dag_id):
    environment, answer = CASES[dag_id]
    if dag_id == "deepspeed_job" and not shutil.which("pdsh"):
        cannot_run("DeepSpeed's launcher needs pdsh")
    envs = {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": "/tmp/torch-extensions"} if "deep" in dag_id else None
    assert run_example(dag_id, python_of(environment) if environment else sys.executable, envs) == answer


@pytest.mark.parametrize("site", ["local"], indirect=True)
def test_the_elastic_example_gets_its_answer_on_the_hosts_that_its_script_lists(run_example, python_of, tmp_path):
    python = python_of("horovod")
    (tmp_path / "horovodrun").write_text(AT_ONE_SIZE)
    (tmp_path / "horovodrun").chmod(0o755)
    path = f"{tmp_path}:{Path(python).parent}:{os.environ['PATH']}"
    assert run_example("elastic_horovod_job", python, {"PATH": path}) == LINE
