"""What a backend says about a job."""

from __future__ import annotations

import enum
from typing import ClassVar

from pydantic import Field

from airflow_provider_distjob.spec.base import Moment, Stored, Value
from airflow_provider_distjob.spec.size import Elastic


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


class Stop(Stored):
    """Why a job is to end. A request to stop it is kept with the job, so that every watcher gives the same verdict."""

    described_as: ClassVar[str] = "request to stop a job"

    ending: JobState = JobState.CANCELLED
    reason: str = ""
    limit: str | None = None


class ReplicaStatus(Value):
    """One node of a job; or one process, named as in ``worker-0.1``, where each has a log of its own."""

    name: str
    ranks: tuple[int, ...] = ()
    """Empty where a launcher settles the ranks itself."""
    decides: bool = True
    """False for one that only serves the others, and is stopped when they have finished."""
    host: str | None = None
    has_output: bool = False
    """Whether it has started, so that there is a log to read."""
    exit_code: int | None = None
    """Negative for a signal."""
    finished_at: Moment | None = None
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
    submitted_at: Moment | None = None
    placed_at: Moment | None = None
    started_at: Moment | None = None
    finished_at: Moment | None = None
    replicas: tuple[ReplicaStatus, ...] = ()
    links: dict[str, str] = {}
    """The addresses of what is served beside the job, such as TensorBoard."""

    @property
    def nodes(self) -> int:
        """How many it has now, in all roles; for an elastic job, how many workers."""
        return len({one.name.partition(".")[0] for one in self.replicas})


class BackendStatus(JobStatus):
    """With what only the lifecycle needs, which is not public."""

    bound_to: JobState | None = Field(default=None, exclude=True)
    """How it must end, if that is certain and yet it will not end by itself. Its task then stops it."""
    is_winding_up: bool = Field(default=False, exclude=True)
    """Its processes have ended, and the backend is saving what they wrote."""
    elastic: Elastic | None = Field(default=None, exclude=True)
    """Set if it can be resized."""

    @property
    def nodes(self) -> int:
        size = self.elastic and self.elastic.size
        return (size and not size.is_pool and size.workers) or super().nodes
