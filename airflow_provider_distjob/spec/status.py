"""What a backend says about a job."""

import enum
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pendulum
from pydantic import Field

from airflow_provider_distjob.spec.base import Stored, Timestamp, Value
from airflow_provider_distjob.spec.size import ElasticStatus

FAILOVER_LIMIT = "failover_after"
"""The limit that is stored with a job which its task has withdrawn, in order to try another place."""


class JobState(enum.StrEnum):
    QUEUED = "queued"
    """Waiting for machines."""
    STARTING = "starting"
    """Placed, and not yet running on every node."""
    RUNNING = "running"
    STOPPING = "stopping"
    """Will not succeed, and still has processes."""
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    MISSING = "missing"
    """The backend answers, and has no such job."""

    @property
    def is_finished(self) -> bool:
        """Whether nothing of the job runs, or ever will."""
        return self not in (JobState.QUEUED, JobState.STARTING, JobState.RUNNING, JobState.STOPPING)


class StopOrigin(enum.StrEnum):
    TASK = "task"
    """The job's own task has ended or was cleared."""
    OUTSIDE = "outside"


def _with_origin(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """The first release saved no origin. It began the reason with these words when a task stopped its own job."""
    if saved.get("origin"):
        return saved
    is_by_task = str(saved.get("reason", "")).startswith("its task ")
    return {**saved, "origin": StopOrigin.TASK if is_by_task else StopOrigin.OUTSIDE}


class Stop(Stored):
    """Why a job is to end. A request to stop it is kept with the job, so that every watcher gives the same verdict."""

    described_as: ClassVar[str] = "request to stop a job"

    ending: JobState = JobState.CANCELLED
    reason: str = ""
    limit: str | None = None
    origin: StopOrigin = StopOrigin.OUTSIDE

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return super().from_dict(_with_origin(data))

    @property
    def status_fields(self) -> dict[str, Any]:
        """The status fields of a job that has ended because of this request."""
        return {"state": self.ending, "reason": self.reason, "limit": self.limit, "origin": self.origin}


class ReplicaStatus(Value):
    """One node of a job; or one process, named as in ``worker-0.1``, where each has a log of its own."""

    name: str
    ranks: tuple[int, ...] = ()
    """Empty if a launcher assigns the ranks."""
    decides: bool = True
    """False for a node that only serves the others, and is stopped when they have finished."""
    host: str | None = None
    has_output: bool = False
    """Whether it has started, so that there is a log to read."""
    exit_code: int | None = None
    """Negative for a signal."""
    finished_at: Timestamp | None = None
    stopped: bool = False
    """Whether it ended because it was told to."""
    reason: str = ""
    """What the backend knows of why it ended, such as running out of memory."""


class JobStatus(Value):
    """A job at one moment."""

    state: JobState
    reason: str = ""
    """What it waits for, or why it ended."""
    limit: str | None = None
    """The name of the time limit that ended it."""
    submitted_at: Timestamp | None = None
    placed_at: Timestamp | None = None
    started_at: Timestamp | None = None
    finished_at: Timestamp | None = None
    replicas: tuple[ReplicaStatus, ...] = ()
    links: dict[str, str] = {}
    """The addresses of what is served beside the job, such as TensorBoard."""

    @property
    def nodes(self) -> int:
        """The current number of nodes in all roles. For an elastic job, the number of workers."""
        return len({one.name.partition(".")[0] for one in self.replicas})


class BackendStatus(JobStatus):
    """The status that a backend returns. The fields added here are for the lifecycle only."""

    pending_outcome: JobState | None = Field(default=None, exclude=True)
    """Set if the job is certain to end in this state but will not stop by itself. Its task then stops it."""
    stopping_at: Timestamp | None = Field(default=None, exclude=True)
    """When the job's work ended and its nodes were told to stop, if the backend keeps that."""
    is_finalizing: bool = Field(default=False, exclude=True)
    """True if the job's processes have ended and the backend is still saving their outputs."""
    elastic: ElasticStatus | None = Field(default=None, exclude=True)
    """Set if the job can be resized."""
    origin: StopOrigin = Field(default=StopOrigin.OUTSIDE, exclude=True)
    """Who stopped the job, if it was cancelled."""
    is_requeued: bool = Field(default=False, exclude=True)
    """True if the job waits for machines again, and may have run before. ``submitted_at`` is then when it lost them."""
    is_idle: bool = Field(default=False, exclude=True)
    """True while only a job's driver runs, as in a pool that has no actors yet."""
    lacks_room_since: Timestamp | None = Field(default=None, exclude=True)
    """Set if that is because the cluster is full."""

    @classmethod
    def from_status_file(cls, saved: Mapping[str, Any]) -> Self:
        """Read what a job's supervisor has written."""
        return cls.model_validate(_with_origin(saved))

    @property
    def waiting_since(self) -> pendulum.DateTime | None:
        """When its present wait began. A job that gets its machines begins another: that for its nodes to start."""
        return {JobState.QUEUED: self.submitted_at, JobState.STARTING: self.placed_at}.get(
            self.state, self.lacks_room_since
        )

    @property
    def is_waiting(self) -> bool:
        """True until every node has begun its work, even if that is only to install packages."""
        if self.state is JobState.RUNNING:
            return self.lacks_room_since is not None
        has_idle_node = any(replica.decides and not replica.has_output for replica in self.replicas)
        return self.state is JobState.QUEUED or (self.state is JobState.STARTING and has_idle_node)

    @property
    def is_hopeless(self) -> bool:
        """True if the job will never start, as when its image does not exist."""
        return self.is_waiting and self.pending_outcome is JobState.FAILED

    @property
    def is_at_work(self) -> bool:
        return self.state is JobState.RUNNING and not self.is_idle

    def stopped_by(self, stop: Stop) -> Self:
        return self.model_copy(update=stop.status_fields)

    @property
    def nodes(self) -> int:
        size = self.elastic and self.elastic.size
        return (size and not size.is_pool and size.workers) or super().nodes
