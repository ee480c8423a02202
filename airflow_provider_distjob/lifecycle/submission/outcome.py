"""What a task returns or raises for a job that has finished, and how a success is kept for a later try."""

import json
from typing import Any, NamedTuple

import pendulum

from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.generations import as_vetoed
from airflow_provider_distjob.lifecycle.results import fetch_result
from airflow_provider_distjob.lifecycle.services import Services, TaskKey
from airflow_provider_distjob.lifecycle.submission.failover import Failover, entry_name
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord, TaskStore
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchRequest
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.status import JobState, Stop

_MAX_BYTES_IN_RECORD = 32 * 1024
_RESULT_VERSION = 1


class Outcome(NamedTuple):
    state: JobState | None
    result: Any
    summary: dict[str, Any]

    def raise_if_failed(self) -> None:
        if self.state is not JobState.SUCCEEDED:
            raise Verdict(state=self.state, message=self.summary["message"], summary=self.summary).error()


async def conclude(
    record: TaskRecord, verdict: Verdict, veto: Stop | None, task: TaskKey, services: Services
) -> Outcome:
    result = None
    if verdict.state is JobState.PREEMPTED and veto:
        verdict = as_vetoed(verdict, record.ref, veto)
    elif verdict.state is JobState.PREEMPTED:
        budget = f" That is one more than max_preemptions ({record.ref.max_preemptions}) allows."
        verdict = verdict.model_copy(update={"message": verdict.message + budget})
    elif verdict.state is JobState.SUCCEEDED:
        try:
            result = await fetch_result(verdict, services, task)
        except JobFailedError as error:
            verdict = verdict.model_copy(update={"state": JobState.FAILED, "message": str(error)})
    waited = verdict.summary.get("queue_seconds")
    places, totals = record.place_history(waited), {}
    if failover := record.failover:
        arrived_at = pendulum.now() if record.phase is Phase.SEARCHING else failover.arrived_at
        totals["queue_seconds"] = round((arrived_at - failover.waiting_since).total_seconds() + (waited or 0), 3)
        if verdict.state in (JobState.TIMED_OUT, JobState.FAILED) and not verdict.has_run:
            verdict = verdict.model_copy(update={"message": verdict.message + _last_word_of_each(record, failover)})
    summary = {**verdict.job_summary(record.checkpoint_dir), **totals, "places": places}
    return Outcome(verdict.state, result, summary)


def _last_word_of_each(record: TaskRecord, failover: Failover) -> str:
    reasons = {visit.entry: f"{entry_name(visit.entry, visit.conn_id)}: {visit.reason}" for visit in failover.visits}
    if record.phase is not Phase.SEARCHING:
        reasons[failover.place] = f"{entry_name(failover.place, failover.conn_id)}: it ended there"
    return "".join(f"\n  {line}" for _, line in sorted(reasons.items()))


async def keep_success(record: TaskRecord, outcome: Outcome, store: TaskStore, log: Logger) -> dict[str, Any] | None:
    """Returns a small result, for the record. A large one is saved under its own key, which expires."""
    if outcome.state is not JobState.SUCCEEDED:
        return None
    success = {"result": outcome.result, "summary": outcome.summary}
    if len(json.dumps(success)) <= _MAX_BYTES_IN_RECORD:
        return success
    saved = {"version": _RESULT_VERSION, "submission": record.ref.submission, **success}
    await retry_transient(lambda: store.save_result(saved), log, "save the job's result")
    return None


async def saved_success(record: TaskRecord, request: WatchRequest, store: TaskStore, services: Services) -> Outcome:
    """The outcome of a job whose success is on record. The job is never run again, even if its result is lost."""
    name, success = record.ref.submission, record.success
    if success is None:
        saved = await retry_transient(store.load_result, services.log, "read the job's result")
        if saved and saved["submission"] == name:
            check_version("job's saved result", saved["version"], _RESULT_VERSION)
            success = saved
    if success is not None:
        return Outcome(JobState.SUCCEEDED, success["result"], success["summary"])
    verdict = await follow(request.model_copy(update={"task": None}), services)
    if verdict.state is JobState.SUCCEEDED and request.task:
        return await conclude(record, verdict, None, request.task, services)
    raise JobFailedError(
        f"{name} has succeeded, but its result can no longer be read. Clear this task to run the job again."
    )
