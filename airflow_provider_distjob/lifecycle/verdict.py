"""What a watch is asked to do, and what it answers. These are a trigger's arguments and its event."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from airflow_provider_distjob.exceptions import (
    DistJobError,
    JobCancelledError,
    JobFailedError,
    JobPreemptedError,
    JobTimeoutError,
)
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.spec.base import Moment, Stored
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import Size
from airflow_provider_distjob.spec.status import JobState

SUMMARY_VERSION = 1
_ERRORS: dict[JobState | None, type[DistJobError]] = {
    JobState.TIMED_OUT: JobTimeoutError,
    JobState.CANCELLED: JobCancelledError,
    JobState.MISSING: JobCancelledError,
    JobState.PREEMPTED: JobPreemptedError,
}


class Assignment(Stored):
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
    deadline: Moment | None = None
    """An owner's execution_timeout; anyone else just stops waiting."""
    log_ranks: tuple[int, ...] | None = None


class Verdict(Stored):
    described_as: ClassVar[str] = "job verdict"

    job: JobRef | None = None
    state: JobState | None = None
    """None if the watch ended without the answer that it waited for."""
    message: str = ""
    out_of_reach: bool = False
    """A worker should take over: to see the job or, if there is a state, to show the rest of its log."""
    result_at: dict[str, str | None] = {}
    """The replicas whose output may hold the result, each with a cursor to search from."""
    has_result: bool = False
    """Whether a result was seen. If not, there may still be one in what has not been read."""
    result_task: TaskKey | None = None
    """The task that has already returned the result."""
    summary: dict[str, Any] = {}
    size: Size | None = None
    """The last of an elastic job that was preempted, which its backend may no longer have."""

    def error(self) -> DistJobError:
        return _ERRORS.get(self.state, JobFailedError)(self.message)
