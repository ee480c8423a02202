"""What a task saves about its job. It is kept in the task state store, which outlasts retries and clears."""

import datetime
import enum
from typing import Any, ClassVar, Protocol, Self

from pydantic import model_validator

from airflow_provider_distjob.lifecycle.accounting import TimeUsed
from airflow_provider_distjob.lifecycle.submission.failover import Failover
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.spec.base import Stored, Timestamp, Value
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import JobState

RECORD_KEY = "distjob"
RESULT_KEY = "distjob_result"
OPEN_RECORD_RETENTION = datetime.timedelta(days=1000)
"""Open records, whose job may still be live, expire in the far future. Closed records never expire.

The expiry is the only indexed column of the task state store that a task can set, so it lets the orphan sweeper find
the open records without scanning the rest. It must stay before 2038, the last year that MySQL can store.
"""


class Phase(enum.StrEnum):
    SEARCHING = "searching"
    """The job has several places, and none of them has it. The record's reference has never been sent."""
    SUBMITTING = "submitting"
    """The job's name is saved. The backend may have all of the job, part of it, or none."""
    RESUBMITTED = "resubmitted"
    """The backend has a new generation, and still has the one that was preempted."""
    SUBMITTED = "submitted"
    WITHDRAWING = "withdrawing"
    """The job is to leave its place, which may still have it. A job that is missing now was not deleted by a person."""
    FINISHED = "finished"
    """The outcome is saved, and the backend has yet to clean up."""
    RELEASED = "released"


class ClearMark(Value):
    """Two values that both change when this task is cleared together with its run's state, and at no other time.

    ``max_tries`` is not enough: Airflow leaves it as it was if the scheduler dies while it restarts a cleared task.
    """

    trace: str
    """The task instance's trace context, which Airflow renews on a clear even when tracing is off."""
    clears_of_run: int
    """Clearing any other task of the run changes this too."""

    @classmethod
    def of(cls, context_carrier: dict[str, Any] | None, clear_number: int | None) -> Self | None:
        trace = (context_carrier or {}).get("traceparent")
        return cls(trace=trace, clears_of_run=clear_number or 0) if trace else None

    def shows_a_clear_since(self, earlier: Self) -> bool:
        return self.trace != earlier.trace and self.clears_of_run != earlier.clears_of_run


class TaskRecord(Stored):
    described_as: ClassVar[str] = "task state"

    ref: JobRef
    phase: Phase
    try_id: str
    """The try that submitted the job, or has adopted it since."""
    max_tries: int
    clear_mark: ClearMark | None = None
    address: str | None = None
    """Where the job's connection pointed when the job was submitted."""
    runs_on_worker: bool = False
    """What the job's backend declares, for decisions that are made without opening the backend."""
    jobs_named: int = 1
    checkpoint_key: str
    checkpoint_dir: str | None = None
    deadline: Timestamp | None = None
    workers: int | None = None
    size: ElasticState | None = None
    """The size with which this generation was submitted."""
    outcome: JobState | None = None
    success: dict[str, Any] | None = None
    """The result and its summary, if they are small. Larger ones are saved under ``RESULT_KEY``."""
    left_behind: JobRef | None = None
    """The job before this one, if it was out of reach when a clear replaced it. The orphan sweeper keeps trying."""
    failover: Failover | None = None
    """Set if the job has several places."""
    earlier_time: TimeUsed | None = None
    """What the generations before this one have used."""
    run_tokens: tuple[str, ...] = ()
    """The MLflow and W&B runs that go with the checkpoint."""
    has_verdict: bool = False
    """Whether a try has seen the job end, and so has learned of its runs."""
    last_view: JobTabView | None = None
    """For the Job tab, how a job ended that was stopped after its task had stopped watching."""

    @model_validator(mode="before")
    @classmethod
    def _add_phase(cls, data: Any) -> Any:
        """Work out the phase of a record from the first release, which saved none."""
        if not isinstance(data, dict) or "phase" in data:
            return data
        if data.get("outcome"):
            phase = Phase.FINISHED if data["outcome"] == JobState.SUCCEEDED else Phase.RELEASED
        else:
            phase = Phase.SUBMITTING if data.get("checkpoint_dir") is None else Phase.SUBMITTED
        return {**data, "phase": phase}

    @classmethod
    def for_job(cls, ref: JobRef) -> Self:
        """Build a record from the reference alone, for a caller that cannot read the task's real one."""
        try_id, max_tries = (ref.owner.try_id, ref.owner.max_tries) if ref.owner else ("", 0)
        return cls(ref=ref, phase=Phase.SUBMITTED, try_id=try_id, max_tries=max_tries, checkpoint_key="")

    @property
    def has_finished(self) -> bool:
        return self.phase in (Phase.FINISHED, Phase.RELEASED)

    @property
    def runs_to_continue(self) -> tuple[str, ...]:
        """None are known if the job ran unwatched, since it may have started others than those that it was given."""
        return self.run_tokens if self.has_verdict or self.checkpoint_dir is None else ()

    @property
    def may_be_live(self) -> bool:
        return not self.has_finished and self.phase is not Phase.SEARCHING

    @property
    def is_open(self) -> bool:
        """True while the job would be left behind if its task ended now."""
        return self.phase is not Phase.RELEASED and not self.ref.detached

    def place_history(self, waited_seconds: float | None = None) -> list[dict[str, Any]]:
        submission = None if self.phase is Phase.SEARCHING else self.ref.submission
        return self.failover.history(submission, waited_seconds) if self.failover else []

    def with_changes(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class RecordStore(Protocol):
    async def save(self, record: TaskRecord) -> None: ...


class TaskStore(RecordStore, Protocol):
    """The task state store, as the task's own try sees it."""

    async def load(self) -> TaskRecord | None: ...

    async def load_result(self) -> dict[str, Any] | None: ...

    async def save_result(self, result: dict[str, Any]) -> None: ...
