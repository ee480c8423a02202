"""Works out a job's status from Azure's record of it and its run details. Pure."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pendulum

from airflow_provider_distjob.backends.azureml import render
from airflow_provider_distjob.backends.azureml.client import Json, explain
from airflow_provider_distjob.backends.azureml.process_layout import ProcessLayout, log_key
from airflow_provider_distjob.backends.http import without_queries
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState, ReplicaStatus, Stop

STOP_TAG = "distjob_stop"
ENDED = ("Completed", "Failed", "Canceled")
WAITING = {
    "NotStarted": "Azure has not begun on it",
    "Starting": "Azure is taking it in",
    "Provisioning": "its machines are being provisioned",
    "Preparing": "its image is being built",
    "Queued": "it waits for its nodes",
}
_GOING = {"Running": "", "Finalizing": "its work is done, and Azure is saving its outputs"}
_CLOCK_SLACK_SECONDS = 2


@dataclass
class WatchHistory:
    """What one watcher knows of a job that Azure does not say."""

    waiting_at: float = 0
    """When it was last seen waiting."""
    running_since: float = 0
    requeued_at: float = 0
    asked: Stop | None = None
    """Its own request to stop."""


def saved_ref(job: Json) -> JobRef | None:
    own = job["properties"].get("properties") or {}
    text = "".join(own[key] for key in sorted(own) if key.startswith(render.REF_KEY))
    return JobRef.from_dict(json.loads(text)) if text else None


def shape_of(job: Json) -> ProcessLayout:
    """A job that is not ours counts as one process."""
    saved = (job["properties"].get("properties") or {}).get(render.SHAPE_KEY)
    return (
        ProcessLayout.from_dict(json.loads(saved))
        if saved
        else ProcessLayout(distribution="pytorch", roles={"worker": 1})
    )


def request_to_stop(job: Json, details: Json) -> Stop | None:
    tags = {**(job["properties"].get("tags") or {}), **(details.get("tags") or {})}
    try:
        return Stop.from_dict(json.loads(tags[STOP_TAG]))
    except (KeyError, ValueError, InvalidJobError):
        # Anyone can edit a tag.
        return None


def status_of(job: Json, details: Json, seen: WatchHistory, now: float) -> BackendStatus:
    """It adds to ``seen``."""
    word, azures_start = str(job["properties"].get("status")), _time(details.get("startTimeUtc"))
    if word in WAITING:
        # Azure puts a job whose spot nodes were taken back in the queue, and its wait starts anew.
        if seen.running_since or (azures_start and not seen.waiting_at):
            seen.requeued_at = now
        seen.waiting_at, seen.running_since = now, 0
    elif word in _GOING and not seen.running_since:
        seen.running_since = now
    has_run = word not in WAITING and bool(
        seen.running_since or word == "Completed" or any(map(log_key, details.get("logFiles") or {}))
    )
    started = max(azures_start or seen.running_since, seen.waiting_at) if has_run else 0
    created, ended = _time(job.get("systemData", {}).get("createdAt")), _time(details.get("endTimeUtc")) or now
    limits: dict[str, float] = json.loads((job["properties"].get("properties") or {}).get(render.LIMITS_KEY, "{}"))
    error = explain((details.get("error") or {}).get("error"))
    warnings = [without_queries(str(one.get("message")))[:1000] for one in details.get("warnings") or []]

    facts: dict[str, Any]
    if word == "Completed":
        facts = {"state": JobState.SUCCEEDED}
    elif word == "Failed":
        # The message of a process that failed can quote the job's own output.
        is_the_jobs = log_key(error) or "exited with status code" in error
        was_preempted = re.search("pre-?empt", error, re.IGNORECASE) and not is_the_jobs
        facts = {"state": JobState.PREEMPTED if was_preempted else JobState.FAILED}
        facts["reason"] = error or "\n".join(warnings[-3:])
    elif word == "Canceled":
        lasted = ended - (azures_start or created) if has_run else -math.inf
        facts = _cancellation(seen.asked or request_to_stop(job, details), limits, lasted)
    elif word == "CancelRequested":
        facts = {"state": JobState.STOPPING, "reason": "Azure is cancelling it"}
    else:
        reason = {**WAITING, **_GOING}.get(word, f"Azure calls it {word}, from which it may come back")
        facts = {"state": JobState.RUNNING if has_run else JobState.QUEUED, "reason": reason}
        facts["is_finalizing"] = word == "Finalizing"
        if not has_run and warnings:
            facts["reason"] += f". {warnings[-1]}"
        # Azure's own timeout leaves out the wait.
        if word != "Finalizing" and created and now - created > limits.get("active_deadline_seconds", float("inf")):
            facts.update(pending_outcome=JobState.TIMED_OUT, limit="active_deadline_seconds")

    studio = ((job["properties"].get("services") or {}).get("Studio") or {}).get("endpoint")
    # In a doubtful state it may have run for days, which no queue_timeout is to end.
    is_known = has_run or word in (*WAITING, *ENDED)
    times = {"submitted_at": is_known and (seen.requeued_at or created), "placed_at": started, "started_at": started}
    return BackendStatus(
        **facts,
        **{name: at for name, at in {**times, "finished_at": word in ENDED and ended}.items() if at},
        replicas=_replicas(shape_of(job), word, has_run, error),
        links={"Azure ML Studio": studio} if studio else {},
    )


def _cancellation(asked: Stop | None, limits: Mapping[str, float], lasted: float) -> dict[str, Any]:
    if asked:
        return asked.status_fields
    if limits and lasted >= min(limits.values()) - _CLOCK_SLACK_SECONDS:
        return {"state": JobState.TIMED_OUT, "limit": min(limits, key=limits.__getitem__)}
    return {"state": JobState.CANCELLED, "reason": "it was cancelled in Azure"}


def _replicas(shape: ProcessLayout, word: str, has_run: bool, error: str) -> tuple[ReplicaStatus, ...]:
    """Azure gives no exit codes, unless its error names a log and a code."""
    code = re.search(r"exited with status code (\d+)", error)
    blamed = {log_key(error): int(code[1])} if code and word == "Failed" else {}
    usual = 0 if word == "Completed" else None
    return tuple(
        replica.model_copy(update={"has_output": has_run, "exit_code": blamed.get(key, usual)})
        for key, replica in shape.replicas()
    )


def _time(text: Any) -> float:
    try:
        return float(pendulum.parse(text).timestamp())  # type: ignore[union-attr]
    except (ValueError, TypeError, AttributeError):
        return 0
