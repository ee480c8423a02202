"""Works out a job's status from Azure's record of it and its run details, without making any request."""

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
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState, ReplicaStatus, Stop

STOP_TAG = "distjob_stop"
ENDED = ("Completed", "Failed", "Canceled")
WAITING = {
    "NotStarted": "Azure has not begun on it",
    "Starting": "Azure is taking it in",
    "Provisioning": "its machines are being provisioned",
    "Preparing": "its image is being built",
    "Queued": "it waits for its nodes",
}
_ACTIVE = {"Running": "", "Finalizing": "its work is done, and Azure is saving its outputs"}
_CLOCK_SLACK_SECONDS = 2
_WITHDRAWAL_SECONDS = 10 * 60
"""The longest that a job runs if it starts just as it is being withdrawn."""


@dataclass
class WatchHistory:
    """What one watcher has observed about a job, and Azure's records do not say."""

    waiting_at: float = 0
    """When the job was last seen waiting."""
    running_since: float = 0
    requeued_at: float = 0
    asked: Stop | None = None
    """The stop that this watcher has requested, if any."""


def saved_ref(job: Json) -> JobRef | None:
    properties = job["properties"].get("properties") or {}
    text = "".join(properties[key] for key in sorted(properties) if key.startswith(render.REF_KEY))
    return JobRef.from_dict(json.loads(text)) if text else None


def shape_of(job: Json) -> ProcessLayout:
    """Read the stored layout. A job that the provider did not submit counts as one process."""
    saved = (job["properties"].get("properties") or {}).get(render.SHAPE_KEY)
    if not saved:
        return ProcessLayout.of_one_process()
    return ProcessLayout.from_dict(json.loads(saved))


def stored_stop(job: Json, details: Json) -> Stop | None:
    tags = {**(job["properties"].get("tags") or {}), **(details.get("tags") or {})}
    try:
        return Stop.from_dict(json.loads(tags[STOP_TAG]))
    except (KeyError, ValueError, InvalidJobError):
        # Anyone can edit a tag, so one that cannot be read is ignored.
        return None


def status_of(job: Json, details: Json, history: WatchHistory, now: float) -> BackendStatus:
    """The job's status at the time ``now``. This also updates ``history``."""
    azure_state, reported_start = str(job["properties"].get("status")), _time(details.get("startTimeUtc"))
    if azure_state in WAITING:
        # When a job's spot nodes are reclaimed, Azure queues it again, and its queue time starts anew.
        if history.running_since or (reported_start and not history.waiting_at):
            history.requeued_at = now
        history.waiting_at, history.running_since = now, 0
    elif azure_state in _ACTIVE and not history.running_since:
        history.running_since = now
    has_run = azure_state not in WAITING and bool(
        history.running_since or azure_state == "Completed" or any(map(log_key, details.get("logFiles") or {}))
    )
    started = max(reported_start or history.running_since, history.waiting_at) if has_run else 0
    created, ended = _time(job.get("systemData", {}).get("createdAt")), _time(details.get("endTimeUtc")) or now
    limits: dict[str, float] = json.loads((job["properties"].get("properties") or {}).get(render.LIMITS_KEY, "{}"))
    error = explain((details.get("error") or {}).get("error"))
    warnings = [without_queries(str(one.get("message")))[:1000] for one in details.get("warnings") or []]

    fields: dict[str, Any]
    if azure_state == "Completed":
        fields = {"state": JobState.SUCCEEDED}
    elif azure_state == "Failed":
        # The error of a failed process can quote the job's own output, so the word "preempted" in it proves nothing.
        is_process_error = log_key(error) or "exited with status code" in error
        was_preempted = re.search("pre-?empt", error, re.IGNORECASE) and not is_process_error
        fields = {"state": JobState.PREEMPTED if was_preempted else JobState.FAILED}
        fields["reason"] = error or "\n".join(warnings[-3:])
    elif azure_state == "Canceled":
        lasted = ended - (reported_start or created) if has_run else -math.inf
        asked = history.asked or stored_stop(job, details)
        # A withdrawal's tag is written before its cancel. If that never came, the job was kept, and has run on.
        is_outdated = asked and asked.limit == FAILOVER_LIMIT and lasted > _WITHDRAWAL_SECONDS
        fields = _cancellation(None if is_outdated else asked, limits, lasted)
    elif azure_state == "CancelRequested":
        fields = {"state": JobState.STOPPING, "reason": "Azure is cancelling it"}
    else:
        reason = {**WAITING, **_ACTIVE}.get(azure_state, f"Azure calls it {azure_state}, from which it may come back")
        fields = {"state": JobState.RUNNING if has_run else JobState.QUEUED, "reason": reason}
        fields["is_finalizing"] = azure_state == "Finalizing"
        fields["is_requeued"] = not has_run and bool(history.requeued_at)
        if not has_run and warnings:
            fields["reason"] += f". {warnings[-1]}"
        # Azure's own timeout does not count the time in the queue, so this deadline is checked here.
        is_overdue = created and now - created > limits.get("active_deadline_seconds", float("inf"))
        if is_overdue and azure_state != "Finalizing":
            fields.update(pending_outcome=JobState.TIMED_OUT, limit="active_deadline_seconds")

    studio = ((job["properties"].get("services") or {}).get("Studio") or {}).get("endpoint")
    # A job in an unknown state may have been running for days, so queue_timeout must not apply to it.
    is_known = has_run or azure_state in (*WAITING, *ENDED)
    times = {"submitted_at": is_known and (history.requeued_at or created), "placed_at": started, "started_at": started}
    return BackendStatus(
        **fields,
        **{name: at for name, at in {**times, "finished_at": azure_state in ENDED and ended}.items() if at},
        replicas=_replicas(job, azure_state, has_run, error),
        links={"Azure ML Studio": studio} if studio else {},
    )


def _cancellation(asked: Stop | None, limits: Mapping[str, float], lasted: float) -> dict[str, Any]:
    if asked:
        return asked.status_fields
    if limits and lasted >= min(limits.values()) - _CLOCK_SLACK_SECONDS:
        return {"state": JobState.TIMED_OUT, "limit": min(limits, key=limits.__getitem__)}
    return {"state": JobState.CANCELLED, "reason": "it was cancelled in Azure"}


def _replicas(job: Json, azure_state: str, has_run: bool, error: str) -> tuple[ReplicaStatus, ...]:
    """Azure gives no exit codes, except where its error names a code, and a log if there are several."""
    shape, code = shape_of(job), re.search(r"exited with status code (\d+)", error)
    keys = [key for key, _ in shape.replicas()]
    # A job can have nodes that its layout does not list, as under Ray's distribution, and the code may be theirs.
    is_alone = len(keys) == 1 and (job["properties"].get("resources") or {}).get("instanceCount") in (None, 1)
    blamed = {keys[0] if is_alone else log_key(error): int(code[1])} if code and azure_state == "Failed" else {}
    usual = 0 if azure_state == "Completed" else None
    return tuple(
        replica.model_copy(update={"has_output": has_run, "exit_code": blamed.get(key, usual)})
        for key, replica in shape.replicas()
    )


def _time(text: Any) -> float:
    try:
        return float(pendulum.parse(text).timestamp())  # type: ignore[union-attr]
    except (ValueError, TypeError, AttributeError):
        return 0
