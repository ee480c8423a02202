import asyncio
import itertools
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.backends import retry
from airflow_provider_distjob.backends.azureml import backend as azureml
from airflow_provider_distjob.backends.azureml import state
from airflow_provider_distjob.backends.azureml.client import explain
from airflow_provider_distjob.backends.azureml.cluster import ComputeCluster
from airflow_provider_distjob.exceptions import BackendError, JobFailedError, JobTimeoutError
from airflow_provider_distjob.lifecycle.logs import streams
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.watch.limits import next_limit
from airflow_provider_distjob.spec import JobState
from airflow_provider_distjob.spec.status import Stop
from tests.support.azure.runs import Run
from tests.support.azure.service import Fault
from tests.support.sites import in_background, script, when_running
from tests.support.waiting import eventually


@pytest.mark.extended
def test_the_wait_is_explained_and_limited(site, service, run):
    service.hold = "Preparing"
    service.cluster_errors = [{"error": {"code": "ClusterCoreQuotaReached", "message": "No cores are left."}}]

    def move_on():
        eventually(lambda: service.count("/details") > 1 or service.count("GET .*/jobs/") > 3, "it is seen building")
        service.hold = "Queued"

    in_background(move_on)
    site.task(command="true", queue_timeout=6, deferrable=True)
    outcome = run()
    assert outcome.logged("is queued: its image is being built")
    message = outcome.failure(JobTimeoutError)
    assert "reached its queue_timeout of 6 s" in message
    assert "gpus has 0 idle and 0 busy of at most 4: No cores are left. (ClusterCoreQuotaReached)" in message
    assert (site.only_run.status, site.only_run.attempts) == ("Canceled", 0)


def test_a_failed_image_build_shows_its_last_lines(site):
    with pytest.raises(JobFailedError, match=r"(?s)Image build failed.*No such package: torhc"):
        site.hook.wait(site.hook.submit(site.described(command="true", image="example.com/broken")))


@pytest.mark.usefixtures("either_way")
def test_a_failure_has_the_first_rank_and_azures_reason(site, run):
    command = '[ $RANK = 3 ] && { sleep 1; echo "OSError: bad disk"; exit 1; }; sleep 600'
    site.task(command=command, num_nodes=2, processes_per_node=2, log_ranks=[])
    outcome = run()
    head, cause, *_, last = outcome.failure(JobFailedError).splitlines()
    assert "rank 3 (worker-1.1) failed first, exit code 1" in head
    assert (cause, last) == ("  OSError: bad disk", "  The backend says: Execution failed.")
    assert outcome.xcom("job_summary")["nodes"] == 2


def test_ranks_that_the_runs_details_leave_out_are_found_among_its_artifacts(site, service, run):
    service.answers.details_list_every_rank = False
    site.task(command="echo from $RANK", num_nodes=3)
    outcome = run()
    assert [outcome.printed(f"rank {rank}") for rank in range(3)] == [["from 0"], ["from 1"], ["from 2"]]


def test_with_no_python_the_rank_that_azure_names_is_blamed(site, service):
    service.failure_text = "Process exited with status code {failed.returncode}. See 'user_logs/{failed.log_name}'."
    job = site.described(command="[ $RANK = 0 ] && sleep 60; echo why; exit 9", worker_count=2)
    with pytest.raises(JobFailedError, match=r"(?s)rank 1 .* exit code 9.*why"):
        site.hook.wait(site.hook.submit({**job, "envs": {"PATH": "/bin"}}))


@pytest.mark.extended
@pytest.mark.usefixtures("either_way")
def test_a_preempted_job_goes_on_from_its_checkpoint(site, service, run):
    @task.distributed_job(**site.arguments(deferrable=True, queue_timeout=5))
    def job():
        if (runtime.checkpoint_dir() / "step").exists():
            return "resumed"
        (runtime.checkpoint_dir() / "step").touch()
        print("before")
        return time.sleep(600)

    def preempt(name):
        time.sleep(3)
        service.hold, service.runs[name].preempted = "Queued", True
        time.sleep(2)
        service.hold = None

    job()
    when_running(site, preempt)
    outcome = run()
    assert (outcome.value(), outcome.tries["job", -1]) == ("resumed", 1)
    assert len(service.runs) == (1 if service.answers.preemption_requeues else 2)


@pytest.mark.parametrize("apart", [pytest.param(False, marks=pytest.mark.extended), True], ids=["replaced", "apart"])
def test_a_log_that_starts_anew_is_read_from_its_start(site, service, run, apart):
    service.answers.preemption_requeues, service.answers.reruns_log_apart = True, apart
    source = """
        import time
        from airflow_provider_distjob import runtime
        again = (runtime.checkpoint_dir() / "x").exists()
        (runtime.checkpoint_dir() / "x").touch()
        print("a much longer second line" if again else "first")
        time.sleep(0 if again else 600)
    """
    site.task(command=script(source))
    when_running(site, lambda name: setattr(service.runs[name], "preempted", True))
    first, note, second = run().printed("rank 0")
    assert (first, second) == ("first", "a much longer second line")
    assert "started this log anew" in note


@pytest.mark.extended
def test_late_logs_are_no_stall_and_still_give_the_result(site, service, run):
    service.answers = service.answers.other_way()
    source = "import time; from airflow_provider_distjob import runtime; time.sleep(7); runtime.set_result(5)"
    site.task(command=script(source), stall_timeout=2)
    assert run().value() == 5


@pytest.mark.usefixtures("either_way")
def test_a_cancel_tolerates_a_job_that_is_finishing(site, service):
    service.hold = "Finalizing"
    ref = site.hook.submit(site.described(command="true"))
    eventually(lambda: site.only_run.status == "Finalizing", "its work ends")
    cancelling = in_background(lambda: site.hook.cancel(ref))
    eventually(lambda: service.count("POST .*/cancel"), "the cancel is refused")
    service.hold = None
    assert cancelling.result().state is JobState.SUCCEEDED


@pytest.mark.extended
def test_a_job_outlasts_expiring_tokens_and_links_and_outages_and_none_is_shown(site, service, run):
    service.token_seconds = service.signature_seconds = 3
    site.task(
        command="seq 1 100000; for n in 1 2 3 4 5 6 7; do echo tick $n; sleep 1; done", log_ranks=[0], deferrable=True
    )
    faults = [
        Fault("GET .*/jobs/", 500, 2),
        Fault("/details", 503),
        Fault("GET /logs", "drop", 2),
        Fault("GET /logs", 403),
    ]
    when_running(site, lambda _: (service.faults.extend(faults), service.tokens.clear()))
    outcome = run()
    outcome.value()
    assert outcome.printed("rank 0") == [*map(str, range(1, 100001)), *(f"tick {n}" for n in range(1, 8))]
    assert not any(fault.times for fault in faults)
    sent = sum(int(line.split()[1]) for _, line in service.requests if line.startswith("sent"))
    assert sent < 1.5 * (site.only_run.folder / "user_logs/std_log.txt").stat().st_size
    everything = repr(outcome)
    assert not [one for one in [service.secret, *service.tokens, *service.signatures] if one[:-3] in everything]


@pytest.mark.extended
@pytest.mark.parametrize("answer", [403, 404])
def test_storage_that_cannot_be_read_fails_no_command_and_repeats_no_function(site, service, run, monkeypatch, answer):
    monkeypatch.setattr(retry, "RETRY_SECONDS", 1)
    monkeypatch.setattr(streams, "DRAIN_TIMEOUT_SECONDS", 1)
    service.faults.append(Fault("GET /logs", answer, math.inf))
    site.task("command", command="true")
    task.distributed_job(task_id="job", **site.arguments(retries=1))(os_name)()
    outcome = run()
    assert outcome.value("command") is None
    assert "succeeded, and a retry will only fetch its result" in outcome.failure(BackendError)
    assert len(service.runs) == 2


def os_name():
    return os.name


@pytest.mark.usefixtures("either_way")
def test_jobs_are_found_across_pages(site, service):
    service.hold = "Queued"
    refs = [site.hook.submit(site.described(name="twin", command="true")) for _ in range(3)]
    for ref in refs:
        site.hook.cancel(ref)
    assert site.hook.find("twin") == refs[-1]
    assert [site.hook.find(ref.name) for ref in refs] == refs


def test_a_thousand_watches_share_a_token_and_stay_within_the_read_limit(site, service):
    service.hold = "Queued"
    ref = site.hook.submit(site.described(command="true"))
    body = site.only_run.body
    for number in range(1000):
        service.runs[f"job-{number}"] = Run(service, f"job-{number}", body)
    service.requests.clear()
    service.connections.clear()

    async def watch(number):
        backend = azureml.create("c", {**site.connection, **site.connection["extra"]})
        try:
            async for _ in backend.watch(ref.model_copy(update={"name": f"job-{number}"})):
                pass
        finally:
            await backend.aclose()

    async def watch_all():
        watches = [asyncio.create_task(watch(number)) for number in range(1000)]
        await asyncio.sleep(4)
        await asyncio.wait_for(asyncio.to_thread(site.hook.cancel, ref), 60)
        for one in watches:
            one.cancel()
        return await asyncio.gather(*watches, return_exceptions=True)

    began = time.monotonic()
    assert {type(one) for one in asyncio.run(watch_all())} == {asyncio.CancelledError}
    reads = [at for at, line in service.requests if line.startswith("GET /subscriptions")]
    assert 30 < len(reads) < 40 + 12 * (reads[-1] - began)
    assert (service.throttled, len(service.logins), service.runs[ref.name].status) == (0, 1, "Canceled")
    # A busy machine makes the reads bunch, and each of a bunch needs a connection.
    assert len(service.connections) < len(reads)


@pytest.mark.extended
def test_retry_after_holds_every_request_back(site, service):
    ref = site.hook.submit(site.described(command="sleep 2"))
    service.requests.clear()
    service.faults.append(Fault("GET .*/jobs/", 429, retry_after=3))
    site.hook.wait(ref)
    refused, following = itertools.islice((at for at, line in service.requests if " /subscriptions" in line), 2)
    assert following - refused >= 3


@pytest.mark.extended
def test_a_trigger_does_not_import_the_sdk(site, database):
    ref = site.hook.submit(site.described(command="echo hello"))
    source = f"""
        import asyncio, sys
        from airflow_provider_distjob.triggers import JobTrigger
        async def main():
            states = [event.payload["state"] async for event in JobTrigger({ref.to_dict()!r}).run()]
            print(states, "azure.ai.ml" in sys.modules)
        asyncio.run(main())
    """
    done = subprocess.run([sys.executable, *script(source)[1:]], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "['succeeded'] False"


@pytest.mark.parametrize("word", ["NotResponding", "Paused", "Unknown", "SomethingNew"])
def test_a_doubtful_status_is_waited_out(word):
    seen = state.WatchHistory(running_since=1)
    status = state.status_of({"properties": {"status": word}}, {}, seen, 2)
    assert (status.state, word in status.reason) == (JobState.RUNNING, True)


def status_of(word, error="", limits=None):
    own = {"status": word, "properties": {"distjob_limits": json.dumps(limits or {})}}
    job = {"properties": own, "systemData": {"createdAt": "2020-01-01T00:00:00Z"}}
    return state.status_of(job, {"error": {"error": {"message": error}}}, state.WatchHistory(), time.time())


def test_no_limit_is_held_against_a_job_in_doubt_or_winding_up():
    assignment = WatchRequest(limits={"queue_timeout": 1, "run_timeout": 1, "stall_timeout": 1})
    left = {
        word: next_limit(assignment, status_of(word), 0).seconds_left for word in ("Queued", "Paused", "Finalizing")
    }
    assert (left.pop("Queued") < 0, set(left.values())) == (True, {math.inf})


def test_endings_are_not_mistaken():
    assert status_of("Failed", "Process exited with status code 1. KeyError: preempt").state is JobState.FAILED
    assert status_of("Canceled", limits={"run_timeout": 60}).state is JobState.CANCELLED


@pytest.mark.parametrize(
    ("ended", "expected"),
    [("00:00:30", (JobState.TIMED_OUT, "failover_after")), ("05:00:00", (JobState.CANCELLED, None))],
    ids=["withdrawn as it started", "kept, and cancelled hours later"],
)
def test_the_tag_of_an_abandoned_withdrawal_hides_no_later_cancel(ended, expected):
    withdrawal = Stop(ending=JobState.TIMED_OUT, limit="failover_after")
    job = {"properties": {"status": "Canceled", "tags": {state.STOP_TAG: json.dumps(withdrawal.to_dict())}}}
    details = {"startTimeUtc": "2020-01-01T00:00:00Z", "endTimeUtc": f"2020-01-01T{ended}Z"}
    status = state.status_of(job, details, state.WatchHistory(running_since=1), time.time())
    assert (status.state, status.limit) == expected


def test_a_passing_404_is_no_lost_job(site, service):
    service.hold = "Queued"
    ref = site.hook.submit(site.described(command="true"))
    service.faults.append(Fault("GET .*/jobs/", 404))
    with pytest.raises(BackendError, match="its run history says that it is alive"):
        site.hook.status(ref)
    assert site.hook.status(ref).state is JobState.QUEUED


def test_a_secret_in_azures_reason_is_masked(site, service, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "hunter2-hunter2")
    service.failure_text = "Bad key hunter2-hunter2."
    with pytest.raises(JobFailedError, match=r"Bad key \*\*\*"):
        site.hook.wait(site.hook.submit(site.described(command="false", secret_envs={"KEY": "variable:key"})))


@pytest.fixture
def recorded():
    if not (folder := os.environ.get("DISTJOB_TEST_AZUREML")):
        pytest.skip("Azure's recorded replies are not part of this repository: set DISTJOB_TEST_AZUREML")
    return lambda name: [
        one["response"]["body"] for one in json.loads(Path(folder, "recorded", f"{name}.json").read_text())
    ]


@pytest.mark.system
def test_recorded_jobs_are_understood(recorded):
    seen, jobs = (
        state.WatchHistory(),
        [body for body in recorded("ray-job-lifecycle") if "status" in body["properties"]],
    )
    statuses = [state.status_of(job, {}, seen, time.time()) for job in jobs]
    assert [state for state, _ in itertools.groupby(one.state for one in statuses)] == [
        "queued",
        "running",
        "succeeded",
    ]
    created = state.status_of(recorded("mpi-job-created")[0], {}, state.WatchHistory(), time.time())
    assert created.submitted_at.isoformat().startswith("2022-09-29T23:51:56")
    assert created.links["Azure ML Studio"].startswith("https://studio.invalid/runs/mpi_job?wsid=")


@pytest.mark.system
def test_recorded_errors_and_clusters_are_understood(recorded):
    assert explain(recorded("cancel-finished-job-400")[0]["error"]).endswith(
        "canceled. (CancelPipelineRunInTerminalStatus)"
    )
    resizing = "the cluster cpu-cluster has 1 idle and 2 busy of at most 6, and is resizing"
    assert str(ComputeCluster.of(recorded("compute-get")[1])) == resizing
    assert ComputeCluster.of(recorded("compute-update")[0])[2:5] == (0, 0, False)


def test_a_cancel_does_not_wait_for_its_reason_to_be_stored(site, service, monkeypatch):
    ref = site.hook.submit(site.described(command="sleep 600"))
    monkeypatch.setattr(azureml, "_REASON_SECONDS", 0.5)
    monkeypatch.setattr(azureml.AzureMLBackend, "_store_reason_if_live", lambda *_: asyncio.Event().wait())
    site.hook.cancel(ref)
    assert site.only_run.status == "Canceled"
