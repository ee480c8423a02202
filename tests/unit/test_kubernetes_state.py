"""States that a one-node cluster cannot be brought into, and the reading of logs."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.backends.kubernetes.client.logs import ROTATED, LogPosition, PodLogParser
from airflow_provider_distjob.backends.kubernetes.status.job_status import status_of
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, JobRecord, JobView
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from tests.support.pod_views import META, deleted, disrupted, ended, pod

RECORD = JobRecord(
    ref=JobRef(name="job", backend="kubernetes", nonce="00"), roles=[{"name": "worker", "replicas": 2, "ranks_each": 1}]
)
FAILING = {"FailureTarget": Condition("BackoffLimitExceeded", "", 101)}


def job(**changes):
    meta = {**META, "annotations": {"distjob/record": json.dumps(RECORD.to_dict())}}
    return dataclasses.replace(JobView.of({"metadata": meta, "spec": {"completions": 2}}), **changes)


def resource(roles=(("worker", 2),), record=None, **changes):
    roles = [{"name": name, "replicas": count} for name, count in roles]
    text = json.dumps({**RECORD.to_dict(), "roles": roles, "crashes_allowed": 0, **(record or {})})
    return job(controller="a controller", record_text=text, **changes)


AS_WRITTEN = {"controller_decides": True, "crashes_allowed": None}
COMPLETE = {"Complete": Condition("", "", 101)}
CHIEF_AND_WORKER = (("chief", 1), ("worker", 1))
CHIEF_IS_DONE = pod(9, replica="chief-0", **ended(0))
CRASHED = {"last_crash": (1, Condition("Error", "", 50)), "restarts": 1}

CASES = {
    "a queue readmits a resource before its controller notices": (
        resource(conditions={"Suspended": Condition("", "", 50)}),
        [pod(index, **deleted(50), **ended(143, 51), gone=True) for index in (0, 1)],
        500,
        "queued",
        None,
    ),
    "a manifest's pod was restarted once, and then succeeded": (
        resource(record=AS_WRITTEN),
        [pod(0), pod(1, **CRASHED, **ended(0, phase="Running"))],
        200,
        "running",
        None,
    ),
    "a manifest's failed pod may be replaced": (
        resource(record=AS_WRITTEN),
        [pod(0), pod(1, **ended(137))],
        200,
        "running",
        None,
    ),
    "a manifest's pod crashes for ever": (
        resource(record={**AS_WRITTEN, "crashes_allowed": 1}),
        [pod(0), pod(1, **CRASHED, is_down=True)],
        200,
        "stopping",
        "failed",
    ),
    "a manifest's worker is still crashing when its master succeeds": (
        resource(CHIEF_AND_WORKER, AS_WRITTEN, conditions=COMPLETE),
        [CHIEF_IS_DONE, pod(0, **CRASHED, is_down=True)],
        110,
        "stopping",
        "failed",
    ),
    "a worker saves long after its chief": (
        resource(CHIEF_AND_WORKER, conditions=COMPLETE),
        [CHIEF_IS_DONE, pod(0)],
        9000,
        "running",
        None,
    ),
    "a worker is killed after its chief": (
        resource(CHIEF_AND_WORKER, conditions=COMPLETE),
        [CHIEF_IS_DONE, pod(0, **deleted(102), **ended(143, 103))],
        110,
        "cancelled",
        None,
    ),
    "a runtime made more nodes than were recorded": (
        resource((("worker", 1),), AS_WRITTEN),
        [pod(0, **ended(0)), pod(1)],
        200,
        "running",
        None,
    ),
    "no pods yet": (job(), [], 10, "queued", None),
    "a finished pod was collected": (job(completed="0"), [pod(1)], 10, "running", None),
    "a disruption that was never carried out": (job(), [pod(0), pod(1, **disrupted(50))], 100, "running", None),
    "an eviction has begun": (job(), [pod(0), pod(1, **disrupted(99), **deleted(99))], 100, "stopping", "preempted"),
    "a peer exits before the evicted pod": (
        job(conditions=FAILING),
        [pod(0, **ended(1)), pod(1, **disrupted(95), **deleted(95), **ended(143, 105))],
        110,
        "preempted",
        None,
    ),
    "an eviction after the failure": (
        job(conditions=FAILING),
        [pod(0, **ended(1)), pod(1, **disrupted(103), **deleted(101), **ended(143, 105))],
        110,
        "failed",
        None,
    ),
    "a node may only be slow": (
        job(conditions=FAILING),
        [pod(0, **ended(1)), pod(1, **deleted(101))],
        150,
        "stopping",
        None,
    ),
    "a node is silent": (job(conditions=FAILING), [pod(0, **ended(1)), pod(1, **deleted(101))], 200, "preempted", None),
    "a node is silent and its peers hang": (
        job(),
        [pod(0), pod(1, **disrupted(100, "DeletionByTaintManager"), **deleted(100))],
        101,
        "stopping",
        "preempted",
    ),
    "a node shut down": (
        job(conditions=FAILING),
        [pod(0, phase="Failed", reason="Terminated")],
        110,
        "preempted",
        None,
    ),
    "evicted for its own disk use": (
        job(conditions=FAILING),
        [pod(0, **ended(137), reason="Evicted")],
        110,
        "failed",
        None,
    ),
    "a sidecar outlives a failure": (job(), [pod(0), pod(1, **ended(1, phase="Running"))], 140, "stopping", "failed"),
    "a sidecar outlives success": (
        job(),
        [pod(index, **ended(0, phase="Running")) for index in (0, 1)],
        140,
        "succeeded",
        None,
    ),
    "its pods cannot reach each other": (
        job(),
        [pod(0, has_met_peers=False), pod(1, has_met_peers=False)],
        10,
        "starting",
        None,
    ),
    "a node restarted": (job(conditions=FAILING), [pod(0, **ended(255, reason="Unknown"))], 110, "preempted", None),
    "a stopped pod is slow to go": (
        job(conditions=FAILING),
        [pod(0, **ended(1)), pod(1, **deleted(101), **ended(143, 105, phase="Running"))],
        200,
        "failed",
        None,
    ),
    "one node cannot pull what another has": (
        job(),
        [pod(0), pod(1, started_at=None, waiting=Condition("ErrImagePull", "unauthorized", 0))],
        10,
        "starting",
        None,
    ),
    "a mount fails for a moment": (
        job(),
        [
            pod(0),
            pod(1, started_at=None, waiting=Condition("CreateContainerConfigError", "failed to prepare subPath", 0)),
        ],
        10,
        "starting",
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_state(case):
    the_job, pods, now, state, pending_outcome = CASES[case]
    status = status_of([the_job], pods, None, now)
    assert (status.state, status.pending_outcome) == (state, pending_outcome)


def served(records, since=""):
    return b"".join(
        b"2026-01-01T00:00:0%d.5Z %s\n" % (second, text) for second, text in records if f"0{second}" >= since
    )


NEW = {"is_replacement": True, "created_at": 200, "scheduled_at": 201, "started_at": 202}
WAITING = {**NEW, "has_met_peers": False}


@pytest.mark.parametrize(
    ("pods", "outcome"),
    [
        ([pod(0, **ended(137, reason="OOMKilled")), pod(1)], "running"),
        ([pod(0, **ended(255, reason="Unknown")), pod(1)], "running"),
        ([pod(0, **deleted(50), **disrupted(50, "DeletionByTaintManager")), pod(1)], "running"),
        ([pod(0, **NEW), pod(1)], "running"),
        ([pod(0, **NEW, **ended(1)), pod(1)], "running"),
        ([pod(0, **NEW, **ended(1)), pod(1, **ended(113))], "failed"),
        ([pod(0, **ended(1)), pod(1)], "failed"),
        ([pod(0, **ended(137)), pod(1, **ended(0))], "succeeded"),
        ([pod(0, **ended(137)), pod(1, **ended(114))], "preempted"),
        ([pod(0, **ended(137)), pod(1, **ended(115))], "failed"),
        ([pod(0, **WAITING), pod(1, **WAITING)], "preempted"),
        ([pod(0, **WAITING), pod(1, has_met_peers=False)], "starting"),
        ([pod(0, **WAITING, **ended(116)), pod(1, has_met_peers=False)], "preempted"),
    ],
)
def test_an_elastic_job_ends_only_when_its_agents_say_so_or_none_is_left(pods, outcome):
    record = json.dumps({**RECORD.to_dict(), "growing": "worker", "heals": True})
    size = json.dumps(ElasticState.of(2, 1, 4, leader_replica="worker-0").to_dict())
    status = status_of([job(record_text=record, size_text=size)], pods, None, 500)
    assert (status.pending_outcome or status.state).value == outcome
    assert status.state.value != "running" or status.started_at.timestamp() == 3


def read(reader, data, size):
    return [chunk for start in range(0, len(data), size) for chunk in reader.feed(data[start : start + size])]


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from([b"", b"same", "é漢".encode(), b"a\rb\rc", b"x" * 30_000]))),
    st.floats(0, 1),
    st.sampled_from([7, 1000, 16384]),
)
def test_a_log_that_is_cut_anywhere_resumes_with_no_byte_lost_or_repeated(records, cut, size):
    records = sorted(records[:8], key=lambda record: record[0])
    size = max(size, len(served(records)) // 300)
    first = read(PodLogParser(LogPosition("pod")), served(records)[: int(cut * len(served(records)))], size)
    place = LogPosition.parse(first[-1].cursor) if first else LogPosition("pod")
    second = read(PodLogParser(place), served(records, since=place.time[17:19]), size)
    shown = b"".join(line for chunk in first + second for line in chunk.lines)
    expected = b"".join(text + b"\n" for _, text in records)
    # A long line gains newlines where it is cut.
    assert shown.replace(b"x\n", b"x").replace(b"\n", b"") == expected.replace(b"\n", b"")
    assert b"x" in expected or shown == expected


def test_a_log_that_no_longer_has_the_last_line_read_is_said_to_have_a_gap():
    place = LogPosition.parse(read(PodLogParser(LogPosition("pod")), served([(1, b"old")]), 100)[-1].cursor)
    assert read(PodLogParser(place), served([(2, b"new")]), 100)[0].lines == [ROTATED, b"new\n"]


def test_the_wait_for_a_pod_that_a_controller_replaces_counts_from_then():
    waiting = {"phase": "Pending", "scheduled_at": None, "started_at": None, "has_met_peers": False, "node": None}
    status = status_of([resource(record=AS_WRITTEN)], [pod(0), pod(1, created_at=90_000, **waiting)], None, 90_005)
    assert (status.state, status.submitted_at.timestamp()) == ("queued", 90_000)
