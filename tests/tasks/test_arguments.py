"""How a task's arguments become a job."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
from airflow.sdk import literal, task
from airflow.triggers.base import TriggerEvent

from airflow_provider_distjob import runtime
from airflow_provider_distjob._airflow import services
from airflow_provider_distjob.backends.bundle import library_files
from airflow_provider_distjob.builders import PyTorchJobBuilder
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.decorators import distributed_job
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.operators import DistributedTrainingOperator
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.sensors import DistributedJobSensor
from airflow_provider_distjob.triggers import JobTrigger
from tests.support.sites import oldest_python

SHOW = 'echo "$WORLD_SIZE $A $B"'


@task
def give(value):
    return value


def test_with_no_connection_the_job_runs_here(run, airflow_home):
    DistributedTrainingOperator(task_id="job", command="true")
    ref = run().xcom("job_ref")
    assert (ref["backend"], ref["conn_id"]) == ("local", None)
    assert (airflow_home / "distjob/jobs" / ref["name"]).is_dir()


def test_defaults_come_from_the_configuration(run, local_site, monkeypatch):
    monkeypatch.setenv("AIRFLOW__DISTJOB__DEFAULT_CONN_ID", local_site.conn_id)
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "True")
    monkeypatch.delattr("airflow_provider_distjob.lifecycle.submission.runner.follow")  # So only a trigger can wait.
    DistributedTrainingOperator(task_id="job", command="true")
    outcome = run()
    assert outcome.xcom("job_ref")["location"]["root"] == str(local_site.root)
    assert outcome.value() is None


def test_upstream_outputs_inside_a_builder_make_dependencies(run):
    builder = PyTorchJobBuilder().name("Bert").command(SHOW).worker_count(give("3")).envs({"A": give(1.5), "B": "b"})
    job = DistributedTrainingOperator(task_id="job", job=builder, envs={"B": "{{ dag.dag_id[:3] }}"})
    assert len(job.upstream_task_ids) == 2
    outcome = run()
    assert outcome.printed("rank 2") == ["3 1.5 dag"]
    assert outcome.xcom("job_ref")["name"].startswith("bert-")


def test_a_job_file_is_found_beside_the_dag_and_rendered(dag, run, tmp_path):
    dag.params["size"] = {"nodes": 1}
    (tmp_path / "job.yaml").write_text(
        f"kind: pytorch\nworkerCount: params:size.nodes\ncommand: {SHOW}\nenvs: {{A: 007, B: '{{{{ ds[:2] }}}}'}}\n"
    )
    DistributedTrainingOperator(task_id="job", job="job.yaml")
    assert run(size={"nodes": "2"}).printed("rank 1") == ["2 007 20"]


def test_operators_can_be_mapped_over_jobs_and_shortcuts(run):
    jobs = [PyTorchJobBuilder().command(SHOW).envs({"A": name}).build() for name in "xy"]
    DistributedTrainingOperator.partial(task_id="job", envs={"B": "b"}).expand(job=jobs, num_nodes=[1, 2])
    assert sorted(run().printed("rank 0")) == ["1 x b", "1 y b", "2 x b", "2 y b"]


def test_a_sensor_finds_one_instance_of_a_mapped_task(run):
    @task.distributed_job
    def job(number):
        return number

    job.expand(number=[5, 6]) >> DistributedJobSensor(task_id="sense", job_task_id="job", job_map_index=1)
    assert run().value("sense") == 6


@pytest.mark.extended
def test_a_sensor_can_reschedule(run):
    job = DistributedTrainingOperator(task_id="job", command="sleep 3; echo hi", wait_for_completion=False)
    job >> DistributedJobSensor(task_id="sense", job=job.output, mode="reschedule", poke_interval=0.5)
    outcome = run()
    assert outcome.value("sense") is None
    assert outcome.logged("Rescheduling task")
    assert outcome.printed("rank 0") == ["hi"]


def test_a_sensor_fails_if_its_task_ends_without_a_job(run):
    job = DistributedTrainingOperator(task_id="job", command="true", num_nodes=0)
    job >> DistributedJobSensor(task_id="sense", job_task_id="job", until="finished", trigger_rule="all_done")
    assert "The task job ended (failed) without a job" in run().failure(Exception, "sense")


def test_the_marker_is_read_and_the_task_overrides_it(run):
    @distributed_job("PyTorch", num_nodes=3, processes_per_node=2)
    def count():
        return runtime.world_size()

    assert count() == 1
    DistributedTrainingOperator(task_id="job", python_callable=count, num_nodes=1)
    assert run().value() == 2


def test_jinja_renders_arguments_and_never_the_source(dag, run):
    dag.params["rate"] = 0.1

    @task.distributed_job(multiple_outputs=True, deferrable=True)
    def job(rendered, kept, ds, params):
        text = """
# {{ not a template }} $HOME
        """
        return {"seen": [rendered, kept, len(ds), params, text]}

    job("{{ 1 + 1 }}", literal("{{ 1 + 1 }}"))
    text = "\n# {{ not a template }} $HOME\n        "
    assert run().xcom("seen") == ["2", "{{ 1 + 1 }}", 10, {"rate": 0.1}, text]


def test_azure_placeholders_survive_beside_jinja(run):
    DistributedTrainingOperator(task_id="job", command=["echo", "${{inputs.x}} {{ 2 * 2 }} ${#a}"])
    assert run().printed("rank 0") == ["${{inputs.x}} 4 ${#a}"]


@pytest.mark.system
def test_all_that_ships_is_python_3_9():
    files = {
        name: content.decode()
        for name, content in library_files(resolve({"command": "true", "requirements": ["a"]})).items()
    }
    source = "import json, sys; [compile(t, n, 'exec') for n, t in json.load(sys.stdin).items() if n.endswith('.py')]"
    subprocess.run([oldest_python(), "-c", source], input=json.dumps(files), text=True, check=True)


@pytest.mark.system
def test_a_function_runs_on_python_3_9_without_airflow(run):
    @task.distributed_job(python=oldest_python(), num_nodes=2, stall_timeout=60)
    def job() -> list[int | None]:
        import importlib.util

        runtime.report(step=1, loss=1)
        return [*sys.version_info[:2], importlib.util.find_spec("airflow"), runtime.__file__]

    job()
    *found, runtime_file = run().value()
    assert found == [3, 9, None]
    assert "/jobs/job-" in runtime_file


def test_a_functions_classes_reach_spawned_processes_and_its_open_files_are_flushed(run, tmp_path):
    def square(number):
        return number * number

    @task.distributed_job
    def job(path):
        import multiprocessing

        sys.left_open = open(path, "w")  # noqa: SIM115
        sys.left_open.write("flushed")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.map(square, [2, 3])

    job(tmp_path / "out")
    assert run().value() == [4, 9]
    assert (tmp_path / "out").read_text() == "flushed"


def test_options_with_no_effect_here_are_named_once(run):
    job = PyTorchJobBuilder().command("true").image("example.com/a:1").priority("high").tolerations(["all"])
    DistributedTrainingOperator(task_id="job", job=job, deferrable=True)
    assert run().logged("No effect") == ["No effect on this machine: image, tolerations, priority."]


def test_checkpoints_go_under_the_root_that_is_given(run, tmp_path):
    DistributedTrainingOperator(task_id="job", command="touch $DISTJOB_CHECKPOINT_DIR/x", checkpoint_root=tmp_path)
    assert run().xcom("job_summary")["checkpoint_dir"] == os.path.dirname(*tmp_path.rglob("x"))


def test_a_trigger_that_crashes_does_not_cost_the_job(run, monkeypatch):
    def resume_as_after_a_crash(self, context, event):
        return self.resume_execution("__fail__", {"error": "Trigger failure", "traceback": ["boom"]}, context)

    async def fire_at_once(self):
        yield TriggerEvent({})

    monkeypatch.setattr(JobTrigger, "run", fire_at_once)
    monkeypatch.setattr(DistributedTrainingOperator, "execute_complete", resume_as_after_a_crash)
    DistributedTrainingOperator(task_id="job", command="sleep 2; echo done", deferrable=True)
    outcome = run()
    assert outcome.value() is None
    assert outcome.logged("takes over from the trigger, which says: boom")
    assert outcome.printed("rank 0") == ["done"]


def test_what_airflow_cannot_store_does_not_reach_it(run):
    @task.distributed_job(deferrable=True)
    def job():
        runtime.report(flops=42 * 10**18)
        return 2**100, "a\0\udcff"

    job()
    outcome = run()
    assert outcome.value() == [str(2**100), "a\ufffd\ufffd"]
    assert repr(outcome.xcom("job_summary")["metrics"]["flops"]) == "4.2e+19"


def test_a_handled_exception_frees_its_memory_at_once_and_log_lines_are_shown(run):
    @task.distributed_job
    def job():
        import logging
        import time
        import weakref

        def step(batches):
            batch = set()
            batches.append(weakref.ref(batch))
            raise MemoryError

        batches = []
        try:
            step(batches)
        except MemoryError:
            time.sleep(0.25)
        logging.getLogger(__name__).info("freed: %s", batches[0]() is None)

    job()
    assert run().printed("rank 0") == ["freed: True"]


def test_a_task_that_is_killed_before_it_executes_submits_nothing(run, local_site):
    local_site.task(command="sleep 600", pre_execute=lambda context: context["task"].on_kill())
    assert "told to end" in run().failure(Exception)
    assert not list(local_site.root.iterdir())


def test_a_connection_that_cannot_be_looked_up_for_a_moment_does_not_cost_the_job(run, local_site, monkeypatch):
    original, calls = services.read_connection, []

    def flaky(conn_id):
        calls.append(conn_id)
        return original(conn_id if len(calls) % 2 else "as_in_an_outage")

    monkeypatch.setattr(services, "read_connection", flaky)
    local_site.task(command="sleep 1", deferrable=True)
    assert run().value() is None
    assert len(calls) > 3


def test_a_secret_is_masked_although_the_watcher_cannot_look_it_up(run, local_site, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", "planted-value")
    monkeypatch.setattr(
        "airflow_provider_distjob.lifecycle.follow.redactor_for", mock.AsyncMock(return_value=Redactor())
    )
    local_site.task(command='echo "is $TOKEN"; exit 1', secret_envs={"TOKEN": "variable:token"})
    outcome = run()
    assert outcome.printed("rank 0") == ["is ***"]
    assert "planted-value" not in repr(outcome) + next(local_site.root.rglob("worker-0.log")).read_text()


def takes_the_task_instance(ti): ...


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"num_nodes": "{{ 'three' }}"}, "num_nodes is 'three', but must be a whole number"),
        ({"num_nodes": 10_001}, "num_nodes is 10001, but must be at most 10,000"),
        ({"num_nodes": 300}, "it has 300 ranks and the limit is 256"),
        ({"num_nodes": "params:nodes"}, "num_nodes is 'params:nodes', but there is no 'nodes'"),
        ({"conn_id": "gpu_clutser"}, "conn_id is 'gpu_clutser', but Airflow has no such connection"),
        ({"conn_id": "database"}, "a connection of type 'postgres'"),
        ({"framework": "pytroch"}, "did you mean 'pytorch'?"),
        ({"run_timeout": "1h"}, "run_timeout is '1h', but must be a number of seconds"),
        ({"run_timeout": timedelta(0)}, "above 0"),
        ({"log_ranks": ["master"]}, "log_ranks[0] is 'master'"),
        ({"command": None}, "there is nothing to run"),
        ({"command": "torchrun --standalone a.py", "num_nodes": 2}, "--standalone keeps the 2 nodes"),
        ({"command": ["python train.py"]}, "each argument as an item of its own"),
        ({"job": {"kind": "pytorch", "gpus": 1}}, "did you mean 'gpu_count'?"),
        ({"code": "nowhere"}, "code is 'nowhere'"),
        ({"python": "python2.0"}, "python is 'python2.0', which is no program here"),
        ({"job": "missing.yaml"}, "missing.yaml cannot be read"),
        ({"job": {"kind": "pytorch", "datas": {"claim": "/data"}}}, "datas places files"),
        ({"gpu_count": 1}, "need 1 GPU(s), and this machine shows 0"),
        ({"secret_envs": {"A": "variable:absent"}}, "secret_envs['A'] is 'variable:absent', which has no usable value"),
        ({"command": None, "python_callable": takes_the_task_instance}, "takes 'ti' from Airflow's context"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_before_anything_starts_and_is_not_retried(
    run, local_site, monkeypatch, arguments, complaint
):
    monkeypatch.setenv("AIRFLOW_CONN_DATABASE", json.dumps({"conn_type": "postgres"}))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    DistributedTrainingOperator(
        task_id="job", retries=2, **{"command": "true", "conn_id": local_site.conn_id, **arguments}
    )
    outcome = run()
    assert complaint in outcome.failure(InvalidJobError)
    assert outcome.tries["job", -1] == 1
    assert not list(local_site.root.iterdir())


@pytest.mark.parametrize("value", ["hunter2-literal", "{{ var.value.hunter2 }}"])
def test_a_literal_secret_is_refused_at_parse_time_without_repeating_it(value):
    for arguments in ({"secret_envs": {"A": value}}, {"job": {"kind": "pytorch", "secretEnvs": {"A": value}}}):
        with pytest.raises(InvalidJobError, match=r"secret_envs\['A'\] must be a reference") as refusal:
            DistributedTrainingOperator(task_id="job", **arguments)
        assert "hunter2" not in str(refusal.value)
