"""Jobs of several roles, and code sync. They need no framework."""

import json
import os
import subprocess

import pytest

from airflow_provider_distjob.builders import TFJobBuilder
from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.operators import DistributedTrainingOperator
from tests.support.sites import assert_nothing_left
from tests.support.waiting import eventually

pytestmark = pytest.mark.ci_sites("local")

# Azure ML has none of these roles.
with_roles = pytest.mark.parametrize("site", ["local", "kubernetes", "ray"], indirect=True)


@with_roles
def test_roles_start_in_their_sequence_and_know_the_cluster(site, run):
    job = TFJobBuilder(site.job).enable_chief().enable_evaluator().ps_count(1).role_sequence(["e", "PS", "worker"])
    command = 'date +%s.%N; echo "$RANK $WORLD_SIZE"; echo "$TF_CONFIG"; [ $RANK = 0 ] || sleep 600'
    site.task(job=job.build(), command=command)
    outcome = run()
    outcome.value()
    said = [outcome.printed(label) for label in ("evaluator-0", "ps-0", "rank 1", "rank 0")]
    times = [float(lines[0]) for lines in said]
    assert times == sorted(times)
    assert [lines[1] for lines in said] == ["-1 2", "-1 2", "1 2", "0 2"]
    configs = [json.loads(lines[2]) for lines in said]
    assert [config["task"]["type"] for config in configs] == ["evaluator", "ps", "worker", "chief"]
    assert all(config["cluster"] == configs[0]["cluster"] for config in configs)
    assert len({hosts[0] for hosts in configs[0]["cluster"].values()}) == 3
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_server_that_fails_ends_the_job(site, run):
    command = '[ $DISTJOB_ROLE = ps ] && { echo "OSError: no disk"; exit 1; }; sleep 600'
    site.task(job={"kind": "tensorflow", "ps_count": 1}, command=command, deferrable=True)
    message = run().failure(JobFailedError)
    assert " failed: ps-0 " in message
    assert message.splitlines()[1] == "  OSError: no disk"
    assert_nothing_left(site)


@pytest.mark.slow
@with_roles
def test_servers_stop_with_nobody_watching(site):
    # On a cluster the server has no Python that starts, and so is under the shell alone.
    roles = {"worker": {"command": "true"}}
    if image := site.job.get("image"):
        server = {"image": image.replace("host", "other"), "envs": {"PYTHONHOME": "/nowhere"}}
        roles = {"worker": {"command": "sleep 8"}, "server": server}
    ref = site.hook.submit(
        site.described(kind="mxnet", command="exec sleep 600", roles=roles, envs={"DISTJOB_SERVER_LINGER": 10})
    )
    eventually(site.live_jobs, "it starts")
    eventually(lambda: not site.live_jobs(), "the scheduler and the server stop", timeout=150)
    eventually(lambda: site.hook.status(ref).state == "succeeded", "it has succeeded", timeout=20)


@with_roles
def test_the_tuner_decides_a_tuning_job(site, run):
    def replica(script, **environment):
        return {"container": {"command": ["sh", "-c"], "args": [script]}, "environment": environment}

    polyaxons = {
        "kind": "mxjob",
        "mode": "MXTune",
        "tuner": replica('echo "$MX_CONFIG"'),
        "tunerTracker": replica("sleep 600"),
        "tunerServer": {"replicas": 2, **replica("sleep 600", annotations={"tuner-server-key": "2080ti"})},
    }
    DistributedTrainingOperator(
        task_id="job", job={"run": polyaxons}, conn_id=site.conn_id, image=site.job.get("image")
    )
    outcome = run()
    outcome.value()
    config = json.loads(outcome.printed("rank 0")[0])
    assert {role: len(hosts) for role, hosts in config["cluster"].items()} == {
        "tuner": 1,
        "tunertracker": 1,
        "tunerserver": 2,
    }
    assert (config["labels"]["tunerserver"], config["task"]) == ("2080ti", {"type": "tuner", "index": 0})
    assert_nothing_left(site)


@pytest.fixture
def repository(site, tmp_path):
    """Gives the options with which a job can read it."""
    on_cluster = "image" in site.job
    folder = os.path.join(site.cluster.shared_folder, site.namespace, "my.git") if on_cluster else f"{tmp_path}/my.git"
    os.makedirs(folder)
    script = """git init -q -b main && git config user.name A && git config user.email a@example.com
        echo first >note && git add . && git commit -qm 1 && git branch old && echo second >note && git commit -qam 2"""
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    if on_cluster:
        return {"sync_source": f"/mnt/shared/{site.namespace}/my.git", "sync_image": site.cluster.image}
    return {"sync_source": folder}


@pytest.mark.system
@pytest.mark.parametrize("site", ["local", "kubernetes"], indirect=True)
def test_git_sync_fetches_the_ref_that_was_asked_for(site, run, repository):
    job = {**repository, "sync_mode": "git", "envs": {"GIT_SYNC_BRANCH": "old"}}
    missing = site.task("missing", job={**job, "envs": {"GITSYNC_REF": "nowhere"}}, command="true")
    missing >> site.task(job=job, command="cat code/my/note", num_nodes=2, trigger_rule="all_done")
    outcome = run()
    outcome.value()
    assert [outcome.printed(f"rank {rank}")[-1] for rank in (0, 1)] == ["first", "first"]
    assert outcome.logged(r"\(sync\) Fetched commit [0-9a-f]{40} into code/my")
    assert "couldn't find remote ref nowhere" in outcome.failure(JobFailedError, "missing")
