import json
import time

import pytest

from airflow_provider_distjob.exceptions import JobFailedError, JobPreemptedError
from airflow_provider_distjob.spec import JobState
from tests.support.cluster import evict, item
from tests.support.sites import assert_nothing_left, in_background, script, when_running
from tests.support.waiting import eventually

RESUMES = """
    import os, signal, sys, time
    from airflow_provider_distjob import runtime
    saved = runtime.checkpoint_dir() / str(runtime.rank())
    if saved.exists():
        sys.exit(runtime.set_result([saved.read_text(), os.environ["DISTJOB_JOB_ID"]]))
    def save(*_):
        saved.write_text(os.environ["DISTJOB_JOB_ID"])
        sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print("ready")
    time.sleep(600)
"""


def test_an_eviction_lets_every_rank_checkpoint_and_costs_no_retry(site, run, deferrable):
    site.task(command=script(RESUMES), num_nodes=2, deferrable=deferrable)
    when_running(
        site, lambda name: eventually(lambda: site.all_have_printed(name, "ready"), "ready") and evict(site, name)
    )
    outcome = run()
    first, second = outcome.value()
    assert second == f"{first}-r1"
    assert outcome.tries["job", -1] == 1
    summary = outcome.xcom("job_summary")
    assert summary["preemptions"] == 1
    # The time is that of both submissions, of which the first was kept running for two seconds.
    events = outcome.xcom("job_progress")["timeline"]
    assert sum(summary["time"].values()) == pytest.approx(events[-1][0] - events[0][0], abs=1.5)
    assert summary["time"]["running"] >= summary["run_seconds"] + 1
    assert outcome.logged(r"was preempted: worker-1 was evicted \(EvictionByEvictionAPI\).*again \(1 of 3\)")
    # A reference from before the preemption still finds the job.
    before = {**outcome.xcom("job_ref"), "generation": 0}
    assert site.hook.status(before).state is JobState.SUCCEEDED
    assert site.hook.wait(before) == [first, second]


@pytest.mark.extended
def test_a_higher_priority_pod_preempts_and_the_budget_is_kept(site, run):
    # Something that only one pod at a time can have.
    only_one = {"containers": [{"ports": [{"containerPort": 1, "hostPort": 18555}]}]}

    def preempt(_):
        container = {"name": "urgent", "image": site.cluster.image, **only_one["containers"][0]}
        site.apply(item("scheduling.k8s.io/v1", "PriorityClass", "distjob-test-urgent", value=1000))
        site.apply(
            item("v1", "Pod", "urgent", spec={"priorityClassName": "distjob-test-urgent", "containers": [container]})
        )

    site.task(command="sleep 600", job={"pod_template": {"spec": only_one}}, max_preemptions=0)
    when_running(site, preempt)
    message = run().failure(JobPreemptedError)
    assert "PreemptionByScheduler" in message
    assert "max_preemptions (0)" in message
    assert_nothing_left(site)


def test_an_eviction_is_known_although_nobody_watched(site):
    ref = site.hook.submit(site.described(command="sleep 600", worker_count=2))
    eventually(lambda: site.has_started(ref.name), "it runs")
    evict(site, ref.name)
    eventually(lambda: not site.pods(ref.name), "the Job controller removes its pods")
    assert site.hook.status(ref).state is JobState.PREEMPTED


def test_out_of_memory_is_a_failure_with_its_name(site, run):
    # No kubelet runs this pod, so its status is the test's to write.
    def run_out_of_memory():
        (pod,) = eventually(lambda: site.get("pods"), "the pod exists")
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        ended = {"exitCode": 137, "reason": "OOMKilled", "startedAt": now, "finishedAt": now}
        container = {"name": "main", "state": {"terminated": ended}, "image": "", "imageID": "", "ready": False}
        status = {"status": {"phase": "Failed", "containerStatuses": [{**container, "restartCount": 0}]}}
        site.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps(status))

    in_background(run_out_of_memory)
    site.task(command="true", job={"scheduler_name": "nobody"})
    outcome = run()
    assert "rank 0 (worker-0) failed first, out of memory, killed by SIGKILL" in outcome.failure(JobFailedError)
    assert outcome.xcom("job_summary")["preemptions"] == 0


@pytest.mark.extended
def test_a_node_that_disappears_is_a_preemption(site, run):
    site.task(command="true", job={"pod_template": {"spec": {"nodeName": "scaled-away"}}}, max_preemptions=0)
    message = run().failure(JobPreemptedError)
    assert "DeletionByPodGC" in message
