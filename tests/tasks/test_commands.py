"""Through Airflow's command line, as a user types it."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.sites import assert_nothing_left
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
DAG_FILE = """
from airflow.sdk import DAG
from airflow_provider_distjob.operators import DistributedTrainingOperator

with DAG({dag_id!r}):
    DistributedTrainingOperator(task_id="job", **{arguments!r})
"""
ALL_REDUCE = (
    "import torch, torch.distributed as d; d.init_process_group('gloo'); "
    "t = torch.tensor(d.get_rank() + 1); d.all_reduce(t); print('sum', int(t))"
)


@pytest.fixture
def airflow_command(database, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(tmp_path))

    def start(*words, **arguments):
        dag_id = re.sub(r"\W", "_", tmp_path.name)
        (tmp_path / "dag.py").write_text(DAG_FILE.format(dag_id=dag_id, arguments=arguments))
        command = [sys.executable, "-m", "airflow", *(word.format(dag=dag_id) for word in words)]
        return subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A test run in the background inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    return start


@pytest.mark.extended
def test_the_provider_is_registered(airflow_command):
    assert "airflow-provider-distjob" in airflow_command("providers", "list", "-o", "plain").communicate()[0]


@pytest.mark.extended
@pytest.mark.parametrize("words", [("tasks", "test", "{dag}", "job"), ("dags", "test", "{dag}")], ids=["tasks", "dags"])
def test_a_collective_through_the_test_commands(airflow_command, words, deferrable):
    process = airflow_command(*words, command=["python", "-c", ALL_REDUCE], num_nodes=2, deferrable=deferrable)
    output = process.communicate()[0]
    assert process.returncode == 0
    assert [output.count(f"[rank {rank}] sum 3") for rank in (0, 1)] == [1, 1]
    assert re.search(r"job-\w+ succeeded", output)


@pytest.mark.extended
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_interrupting_a_test_command_stops_the_job(airflow_command, local_site, deferrable, number):
    arguments = {"command": "echo up; sleep 600", "conn_id": local_site.conn_id, "retries": 3}
    process = airflow_command("tasks", "test", "{dag}", "job", deferrable=deferrable, **arguments)
    assert any("[rank 0] up" in line for line in process.stdout)
    assert eventually(local_site.live_jobs, "the job runs")
    process.send_signal(number)
    process.communicate(timeout=60)
    assert_nothing_left(local_site)


@pytest.mark.extended
def test_running_a_finished_task_again_starts_anew_with_fresh_checkpoints(airflow_command, local_site):
    command = 'cd "$DISTJOB_CHECKPOINT_DIR"; echo "found: $(ls)."; touch model.pt'
    arguments = {"command": command, "conn_id": local_site.conn_id}
    outputs = [
        airflow_command(*words, "2026-01-01", **arguments).communicate()[0]
        for words in [("dags", "test", "{dag}"), ("tasks", "test", "{dag}", "job")]
    ]
    assert all("[rank 0] found: ." in output for output in outputs)
    assert len(list(local_site.root.rglob("model.pt"))) == 2


@pytest.mark.extended
def test_the_example_resumes_after_a_failed_try(airflow_command, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(ROOT / "dags_examples"))
    command = [sys.executable, "-m", "airflow", "dags", "test", "train_digits", "-c", json.dumps({"fail_at_epoch": 4})]
    done = subprocess.run(command, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert "rank 1 (worker-1) failed first" in output
    assert re.search(r"\[rank 1\] resuming after epoch [34]", output)
    assert output.count("[rank 0] epoch 1:") == 1
    assert float(re.search(r"held-out accuracy: ([\d.]+)", output)[1]) > 0.9


@pytest.mark.slow
def test_the_demo_ends_with_the_accuracy_and_fails_when_its_task_does(tmp_path):
    env = {**os.environ, "DEMO_HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    demo = [str(ROOT / "dags_examples/demo.sh")]
    good = subprocess.run(demo, env=env, capture_output=True, text=True, check=True).stdout.splitlines()
    assert float(good[-1].removeprefix("held-out accuracy: ")) > 0.9
    assert sum(" epoch 10: loss" in line for line in good) == 2

    bad = subprocess.run([*demo, "-t", '{"fail_at_epoch": 2}'], env=env, capture_output=True, text=True)
    assert bad.returncode == 1
    assert "failing at epoch 2, as asked" in bad.stdout
