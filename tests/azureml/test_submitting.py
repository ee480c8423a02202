import asyncio
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk import task

from airflow_provider_distjob.backends.api import check_capabilities
from airflow_provider_distjob.backends.azureml import validation
from airflow_provider_distjob.backends.azureml.backend import AzureMLBackend
from airflow_provider_distjob.builders import PyTorchJobBuilder, load_job
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import client
from tests.support.azure.service import CLIENT, WORKSPACE, Fault
from tests.support.dag_runs import run_through_airflow
from tests.support.services import SERVICES
from tests.support.sites import script

EXAMPLE = Path(__file__).parents[2] / "dags_examples/train_digits.py"


@pytest.mark.extended
def test_the_demo_trains_with_only_a_connection_and_an_image(site, database):
    dag = runpy.run_path(str(EXAMPLE))["train_digits"]()
    dag.relative_fileloc = EXAMPLE.name
    dag.get_task("train").conn_id, dag.get_task("train").image = site.conn_id, site.job["image"]
    outcome = run_through_airflow(dag, fail_at_epoch=4)
    assert outcome.value("train")["accuracy"] > 0.9
    assert outcome.logged(r"\[rank 1\] resuming after epoch [34]")
    assert outcome.logged(r"Azure ML Studio: https://studio.invalid/runs/train-")
    assert outcome.xcom("job_summary", "train")["checkpoint_dir"].startswith("azureml://datastores/workspaceblobstore/")


def test_every_setting_reaches_azure(site, service, monkeypatch, tmp_path):
    subprocess.run(
        "git init -q && git remote add origin https://u:pw@example.com/r", shell=True, cwd=tmp_path, check=True
    )
    monkeypatch.chdir(tmp_path)
    service.hold = "Queued"
    job = PyTorchJobBuilder().command("true").worker_count(5).gpu_count(4).shm_size("8Gi").labels({"team": "vision"})
    job = job.active_deadline_seconds(90).envs({"PLAIN": 1, "ODD": "$x"})
    job = job.azureml(compute="Serverless", instanceType="Standard_ND40rs_v2", environment="azureml:torch:3")
    site.hook.submit(job.azureml(experiment_name="bert", identity=CLIENT, tier="SPOT", priority="high"))
    body = site.only_run.body
    assert "computeId" not in body
    resources = {"instanceCount": 5, "instanceType": "Standard_ND40rs_v2", "shmSize": "8192m"}
    assert body["resources"].items() >= resources.items()
    assert body["distribution"] == {"distributionType": "PyTorch", "processCountPerInstance": 4}
    assert body["environmentId"] == f"{WORKSPACE}/environments/torch/versions/3"
    assert body["identity"] == {"identityType": "Managed", "clientId": CLIENT}
    assert body["queueSettings"] == {"jobTier": "Spot", "priority": 3}
    assert (body["experimentName"], body["tags"]) == ("bert", {"team": "vision"})
    assert body["limits"]["timeout"] in ("PT1M30S", "PT01M30S", "PT90S")
    assert body["environmentVariables"] == {"PLAIN": "1"}
    assert "pw@" not in str(body)


@pytest.mark.parametrize(
    ("identity", "kind"), [("user", "UserIdentity"), ("managed", "Managed"), ("token", "AMLToken")]
)
def test_identities(site, service, identity, kind):
    service.hold = "Queued"
    site.hook.submit(site.described(command="true", azureml={"identity": identity}))
    assert site.only_run.body["identity"] == {"identityType": kind}


@pytest.mark.usefixtures("either_way")
def test_placeholders_are_filled_beside_jinja_and_other_text_is_not(site, service, run):
    data = "azureml://datastores/raw/paths/digits"
    service.stored(data).mkdir(parents=True)
    (service.stored(data) / "note").write_text("read")
    settings = {
        "inputs": {"data": data, "rate": "{{ 1 + 1 }} 'x'"},
        "outputs": {"model": "azureml://datastores/m/paths/a"},
    }
    odd = "{inputs.shape} {outputs.x} {search_space.x} $[[x]] ${{foo}}"
    source = "import os, sys; print(open(sys.argv[1]).read(), *sys.argv[2:], os.environ['ODD'], sep='|')"
    command = [*script(source), "${{inputs.data}}/note", "${{ inputs.rate }}{{ 3 }}", odd]
    site.task("command", job={"azureml": settings}, command=command, envs={"ODD": f"${{{{inputs.rate}}}} {odd}"})

    @task.distributed_job(**site.arguments({"azureml": settings}))
    def job(folders):
        inputs = type("Tensor", (), {"shape": 7})
        Path(folders["out"], "weights").write_text(f"{inputs.shape}")

    job({"out": "${{outputs.model}}"})
    outcome = run()
    outcome.value()
    assert outcome.printed("rank 0") == [f"read|2 'x'3|{odd}|2 'x' {odd}"]
    assert (service.stored("azureml://datastores/m/paths/a") / "weights").read_text() == "7"


def test_private_files_are_not_uploaded_and_ignore_files_hide_nothing_else(site, service, tmp_path):
    for name in ("train.py", ".env", ".git/config", "keys/id", "built/kept"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    (tmp_path / ".amlignore").write_text("keys/\n")
    (tmp_path / ".gitignore").write_text("built/\n*.sh\n")
    site.hook.wait(site.hook.submit(site.described(command="test -f built/kept"), code=tmp_path))
    uploaded = {str(path).partition("/code/")[2] for path in (service.folder / "blobs").rglob("*") if path.is_file()}
    assert uploaded == {"", "train.py", "built/kept", ".amlignore", ".gitignore"}


def test_a_file_keeps_its_text_and_azures_own_folders_are_saved(site, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "kind: pytorch\ncommand: echo ${{inputs.v}} > outputs/v\n"
        "azureml: {environment: torch@latest, inputs: {v: 1.10}}"
    )
    site.hook.wait(site.hook.submit(load_job(tmp_path / "job.yaml")))
    assert (site.only_run.folder / "node-0/outputs/v").read_text() == "1.10\n"
    assert site.only_run.body["environmentId"].endswith("/environments/torch/versions/7")


def test_a_command_needs_no_python_and_tensorflow_has_its_servers(site, service, run):
    command = 'echo "$DISTJOB_ROLE-$DISTJOB_INDEX $RANK/$WORLD_SIZE"; [ $RANK != -1 ] || exec sleep 600; sleep 1'
    site.task(
        job={"kind": "tensorflow", "ps_count": 1},
        command=command,
        num_nodes=2,
        envs={"PYTHONHOME": "/nowhere", "PATH": "/bin"},
    )
    outcome = run()
    outcome.value()
    assert [outcome.printed(one) for one in ("rank 0", "rank 1", "ps-0")] == [
        ["worker-0 0/2"],
        ["worker-1 1/2"],
        ["ps-0 -1/2"],
    ]
    assert site.only_run.body["distribution"] == {
        "distributionType": "TensorFlow",
        "workerCount": 2,
        "parameterServerCount": 1,
    }


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("times", [1, pytest.param(4, marks=pytest.mark.extended)], ids=["once", "every time"])
def test_a_lost_reply_makes_one_job(site, service, times):
    service.faults.append(Fault("PUT .*/jobs/", "drop", times))
    site.hook.wait(site.hook.submit(site.described(command="true")))
    assert service.faults[0].times < times
    assert site.only_run.attempts == 1


def test_passing_faults_during_a_submit_are_waited_out(site, service):
    service.faults += [Fault("startPendingUpload", 429), Fault("PUT .*/jobs/", 401)]
    site.hook.submit(site.described(command="true"))
    assert len(service.runs) == 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"azureml": {"compute": "cpus"}}, "compute is 'cpus', but the workspace ws has none"),
        ({"worker_count": 5}, "the cluster gpus has at most 4"),
        ({"azureml": {"environment": "missing:1"}}, "Azure ML refuses the job: No environment exists"),
        ({"azureml": {"environment": "missing@latest"}}, "environment"),
    ],
)
def test_what_the_workspace_lacks_is_named(site, service, options, problem):
    with pytest.raises(InvalidJobError, match=problem):
        site.hook.submit(site.described(command="true", **options))
    assert not service.runs


def test_an_sdk_that_does_not_import_fails_only_a_submit(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.ai.ml", None)
    works, message = site.hook.test_connection()
    assert works
    assert "but not submitted" in message
    with pytest.raises(InvalidJobError, match=r"does not import \(ModuleNotFoundError.*\[azure\]"):
        site.hook.submit(site.described(command="true"))


@pytest.mark.parametrize(
    ("kind", "cluster"), [*((kind, "Kubernetes") for kind in ("mxnet", "et", "spark", "volcano")), ("ray", "Ray")]
)
def test_a_framework_that_azure_cannot_run_is_refused_with_the_alternative(kind, cluster):
    with pytest.raises(InvalidJobError, match=f"Set conn_id to a {cluster}"):
        check_capabilities(AzureMLBackend, resolve({"kind": kind, "image": "a", "command": "true"}))


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"image": None}, "it has no image"),
        ({"kind": "mpi", "command": "mpirun a.out"}, "Give the command of one rank"),
        ({"kind": "deepspeed", "command": "deepspeed a.py"}, "Give the command of one rank"),
        ({"kind": "horovod", "worker_count": 101}, "Azure's MPI takes 100"),
        ({"kind": "tensorflow", "enable_chief": True}, "worker 0 acts as the chief"),
        ({"kind": "tensorflow", "ps_count": 2}, "at most one on each"),
        ({"kind": "tensorflow", "ps_count": 1, "ps_image": "other"}, "different images"),
        ({"datas": {"claim": "/data"}}, "azureml(inputs=...)"),
        ({"secret_envs": {"A": "kubernetes:a/b"}}, "use variable: or conn:"),
        ({"gpu_count": 1}, "Set azureml(instance_type=...)"),
        ({"azureml": {"compute": "local"}}, "leave conn_id out"),
        ({"azureml": {"environment": "example.com/torch:2"}}, "An image goes in image"),
        ({"azureml": {"inputs": {"a": "azureml:images"}}}, "azureml:ASSET:VERSION"),
        ({"azureml": {"instance_count": 2}}, "Set num_nodes on the task"),
        ({"processes_per_node": "auto"}, "Set gpu_count"),
        ({"azureml": {"inputs": {"my_data": 1}}, "command": "ls ${{input.my-data}}"}, "did you mean 'inputs.my_data'"),
        ({"azureml": {"compte": "x"}}, "did you mean 'compute'"),
        ({"azureml": {"inputs": {"a-b": 1}}}, "must be letters, digits and _"),
        ({"azureml": {"inputs": {"a": {"path": "./data"}}}}, "Ship local files with code"),
        ({"azureml": {"outputs": {"a": {"mode": "download"}}}}, "its mode must be one of"),
        ({"azureml": {"inputs": {"data": 1}}, "command": "ls ${{inputs.dta}}"}, "did you mean 'inputs.data'"),
    ],
)
def test_what_azure_cannot_do_is_refused_with_the_alternative(options, problem):
    with pytest.raises(InvalidJobError, match=re.escape(problem)):
        validation.check(resolve({"kind": "pytorch", "image": "a", "command": "true", **options}), None)


def test_a_submit_leaves_no_cloud_in_the_environment(site):
    site.hook.submit(site.described(command="true"))
    assert "AZUREML_CURRENT_CLOUD" not in os.environ


def test_a_submit_that_is_stopped_during_its_upload_creates_no_job(site, service):
    service.faults.append(upload := Fault("startPendingUpload", "slow"))

    async def stop_halfway():
        spec = resolve(site.described(command="sleep 600"))
        submitting = asyncio.create_task(client.submit(spec, site.conn_id, SERVICES))
        while not upload.struck and not submitting.done():
            await asyncio.sleep(0.05)
        assert submitting.cancel()

    asyncio.run(stop_halfway())
    assert not service.runs
