"""The request for a watch and its answer. They are stored as a trigger's arguments and as its event."""

import enum
import math
import time
from typing import Any, ClassVar, Literal

from pydantic import computed_field, model_validator

from airflow_provider_distjob import exceptions
from airflow_provider_distjob.lifecycle.accounting import TimeUsed
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.spec.base import Stored, Timestamp, Value
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import BackendStatus, JobState

SUMMARY_VERSION = 1
_ERRORS: dict[JobState | None, type[exceptions.DistJobError]] = {
    JobState.TIMED_OUT: exceptions.JobTimeoutError,
    JobState.CANCELLED: exceptions.JobCancelledError,
    JobState.MISSING: exceptions.JobCancelledError,
    JobState.PREEMPTED: exceptions.JobPreemptedError,
}


class FailoverTimer(Value):
    """The clocks of a job that has other places to go to."""

    seconds: float | None
    """The job's ``failover_after``. None if it cannot leave this place."""
    not_before: Timestamp | None = None
    waiting_since: Timestamp
    """When the job began to look for room, perhaps at another place."""

    def seconds_left(self, status: BackendStatus) -> float:
        since = status.waiting_since
        if not (self.seconds and since and status.is_waiting):
            return math.inf
        due = 0 if status.is_hopeless else since.timestamp() + self.seconds
        return max(due, self.not_before.timestamp() if self.not_before else 0) - time.time()


class WatchRequest(Stored):
    described_as: ClassVar[str] = "job trigger"

    job: JobRef | None = None
    job_task: TaskKey | None = None
    """The task whose job to follow, in place of ``job``."""
    until: Literal["running", "finished"] = "finished"
    task: TaskKey | None = None
    """The task that is waiting, in whose XCom progress is saved."""
    try_id: str = ""
    owns_job: bool = False
    """Whether to enforce the limits, and to stop the job when the task is stopped."""
    limits: Limits = Limits.model_construct()
    deadline: Timestamp | None = None
    """For the job's owner this is ``execution_timeout``, which stops the job. Anyone else only stops waiting."""
    log_ranks: tuple[int, ...] | None = None
    failover: FailoverTimer | None = None
    pause_until: Timestamp | None = None
    """Set if there is nothing to watch, because no place has taken the job."""
    earlier_time: TimeUsed | None = None
    """What the generations before this one have used."""

    @property
    def is_overdue(self) -> bool:
        return self.deadline is not None and self.deadline.is_past()


class WatchProblem(enum.StrEnum):
    """Why a watch has left work to a worker."""

    OUT_OF_REACH = "out_of_reach"
    """The job cannot be seen from the process that watched."""
    LOG_UNFINISHED = "log_unfinished"
    """The job has ended, and its log is too long for a triggerer to show."""
    CRASHED = "crashed"
    NO_ROOM = "no_room"
    """It is time to try another place. Only a worker can save that the job is being withdrawn."""


class Verdict(Stored):
    described_as: ClassVar[str] = "job verdict"

    job: JobRef | None = None
    """The job, in the generation that this verdict is about."""
    try_id: str = ""
    """The try whose trigger gave this verdict."""
    state: JobState | None = None
    """None if the watch ended without the answer that it waited for."""
    message: str = ""
    problem: WatchProblem | None = None
    result_at: dict[str, str | None] = {}
    """The replicas whose output may hold the result, each with a cursor to search from."""
    has_result: bool = False
    """Whether a result was seen. If not, there may still be one in what has not been read."""
    result_task: TaskKey | None = None
    """The task that has already returned the result."""
    summary: dict[str, Any] = {}
    size: ElasticState | None = None
    """The last size of an elastic job that was preempted. Its backend may no longer have it."""
    has_run: bool = False
    waits_for: str = ""
    """Why the job has not started. Only a watcher reads the events in which a cluster says so."""
    is_hopeless: bool = False
    """True if it never will at its place."""
    time_used: TimeUsed | None = None
    run_tokens: tuple[str, ...] = ()
    """What the next job needs to continue this one's MLflow and W&B runs."""

    @model_validator(mode="before")
    @classmethod
    def _add_problem(cls, data: Any) -> Any:
        """The first release's events had one flag for all problems, which was also set for a missing job."""
        if not isinstance(data, dict) or "problem" in data or not data.get("out_of_reach"):
            return data
        by_state = {None: WatchProblem.OUT_OF_REACH, JobState.MISSING.value: None}
        return {**data, "problem": by_state.get(data.get("state"), WatchProblem.LOG_UNFINISHED)}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def out_of_reach(self) -> bool:
        """This is written but never read here. A worker that has not been upgraded yet needs it."""
        return self.problem is not None or self.state is JobState.MISSING

    @property
    def has_finished(self) -> bool:
        return self.state is not None and self.state.is_finished

    @property
    def limit(self) -> str | None:
        """The name of the limit that ended the job."""
        return self.summary.get("limit")

    def job_summary(self, checkpoint_dir: str | None) -> dict[str, Any]:
        """The XCom of that name."""
        own = {"state": str(self.state), "message": self.message}
        return {"version": SUMMARY_VERSION, "checkpoint_dir": checkpoint_dir, "places": [], **self.summary, **own}

    def error(self) -> exceptions.DistJobError:
        if self.limit == "max_preemptions":
            return exceptions.JobPreemptedError(self.message)
        return _ERRORS.get(self.state, exceptions.JobFailedError)(self.message)
