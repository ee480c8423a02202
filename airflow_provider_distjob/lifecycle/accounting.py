"""Works out where a job's time has gone. It does no I/O, and needs no watcher to have been there at the time."""

import time
from collections.abc import Mapping
from typing import Any, Self

import pendulum

from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.ref import GpuRequest
from airflow_provider_distjob.spec.status import BackendStatus, JobState

PHASES = ("queued", "starting", "running", "paused", "stopping")
_MAX_DOWNTIMES = 50
_CLOCK_SKEW_SECONDS = 60


class TimeUsed(Value):
    seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)
    gpu_seconds: float | None = 0
    """None if it is not known how many GPUs the job has."""
    until: float | None = None
    current_phase: str | None = None
    """The phase that went on at that time. None if the job had ended."""
    current_gpus: int = 0

    def queued_until(self, moment: float) -> Self:
        """Between two submissions, a job is waiting for machines as much as in any queue."""
        waited = max(0, moment - (self.until or moment))
        seconds = {**self.seconds, "queued": self.seconds["queued"] + waited}
        return self.model_copy(update={"seconds": seconds, "until": moment})

    @property
    def summary_fields(self) -> dict[str, Any]:
        return {
            "time": {phase: round(self.seconds[phase], 3) for phase in PHASES},
            "gpu_hours": None if self.gpu_seconds is None else round(self.gpu_seconds / 3600, 6),
        }


def describe_time(summary: Mapping[str, Any]) -> str:
    """The line with which a task's log ends. It is empty for a summary from a release that kept no time."""
    if not (seconds := summary.get("time")):
        return ""
    phases = ", ".join(f"{phase} {duration(round(seconds[phase], 1))}" for phase in PHASES)
    hours = summary["gpu_hours"]
    gpus = f"; {hours:{',.1f' if hours >= 10 else '.2g'}} GPU hours" if hours else ""
    return f"{summary['name']} took {duration(round(sum(seconds.values()), 1))}: {phases}{gpus}."


class Downtime(Value):
    """What the nodes of an elastic job say of its pauses and lost nodes. ``Membership`` explains the fields."""

    first_began_at: float
    began_at: float
    paused_seconds: float
    paused_at: float
    missing_node_seconds: float
    missing_nodes: int

    @property
    def recency(self) -> tuple[float, ...]:
        """Every node repeats these totals, and their logs are read in no particular order."""
        return self.began_at, self.paused_seconds, self.paused_at

    def seconds_paused(self, end: float) -> float:
        return self.paused_seconds + max(0, end - (self.paused_at or end))

    def node_seconds_missing(self, end: float) -> float:
        return self.missing_node_seconds + self.missing_nodes * max(0, end - self.began_at)


class Milestones(Value):
    """When each phase of one submission began, in seconds since the epoch."""

    submitted_at: float | None = None
    placed_at: float | None = None
    started_at: float | None = None
    stopping_at: float | None = None
    finished_at: float | None = None

    def with_status(self, status: BackendStatus) -> Self:
        """What was seen first is kept, since a backend loses these times with the pods that held them."""
        now = pendulum.now()
        seen = {
            "submitted_at": status.submitted_at,
            "placed_at": status.placed_at,
            "started_at": status.started_at,
            "stopping_at": _stopping_at(status, now),
            "finished_at": (status.finished_at or now) if status.state.is_finished else None,
        }
        new = {name: at.timestamp() for name, at in seen.items() if at and getattr(self, name) is None}
        if status.state is JobState.RUNNING and not status.is_finalizing and self.stopping_at:
            return self.model_copy(update={**new, "stopping_at": None})
        return self.model_copy(update=new) if new else self

    def boundaries(self) -> list[float]:
        """All five times, in order. A phase that was never reached takes no time."""
        times = [self.finished_at or time.time()]
        for at in (self.stopping_at, self.started_at, self.placed_at, self.submitted_at):
            times.insert(0, min(at or times[0], times[0]))
        return times


def _stopping_at(status: BackendStatus, now: pendulum.DateTime) -> pendulum.DateTime | None:
    is_stopping = status.state is JobState.STOPPING or status.is_finalizing
    if status.stopping_at or not (is_stopping or status.state.is_finished):
        return status.stopping_at
    # An elastic job may have gone on for hours after a node failed.
    ends = [one.finished_at for one in status.replicas if one.decides and one.exit_code and one.finished_at]
    return min(() if status.elastic else ends, default=now if is_stopping else None)


class JobClock(Value):
    """All that is known of a job's time: the totals of its earlier submissions, and the facts of the present one."""

    earlier: TimeUsed = TimeUsed.model_construct()
    milestones: Milestones = Milestones.model_construct()
    downtimes: tuple[Downtime, ...] = ()
    """Oldest first. There are several if all nodes were lost together, and their totals with them."""
    gpus: GpuRequest | None = None
    workers: int = 0
    resizes: tuple[tuple[float, int], ...] = ()
    """When each resize was complete, and how many workers it added."""
    actor_gpu_seconds: float = 0
    """What a pool says its actors have used. It counts only if the job's nodes hold no GPUs of their own."""

    @property
    def is_paused(self) -> bool:
        return bool(self.downtimes and self.downtimes[-1].paused_at)

    def with_status(self, status: BackendStatus) -> Self:
        clock, placed_at = self, self.milestones.placed_at
        if placed_at and status.submitted_at and (requeued_at := status.submitted_at.timestamp()) > placed_at:
            # The backend has taken the job's machines away, and counts from there.
            ended = self.milestones.model_copy(update={"finished_at": requeued_at})
            clock = type(self)(earlier=self.model_copy(update={"milestones": ended}).total(), gpus=self.gpus)
        changes: dict[str, Any] = {"milestones": clock.milestones.with_status(status)}
        if (size := status.elastic and status.elastic.size) and not size.is_pool:
            done = [(one.ended_at, one.after - one.before) for one in size.changes if one.state == "done"]
            changes["workers"] = size.pending.before if size.pending else size.workers or 0
            changes["resizes"] = tuple((at, added) for at, added in done if at)
        return clock.model_copy(update=changes)

    def with_downtime(self, downtime: Downtime) -> Self:
        known = {one.first_began_at: one for one in self.downtimes}
        is_from_before = downtime.first_began_at < (self.milestones.submitted_at or 0) - _CLOCK_SKEW_SECONDS
        if is_from_before or ((last := known.get(downtime.first_began_at)) and last.recency >= downtime.recency):
            return self
        known[downtime.first_began_at] = downtime
        return self.model_copy(update={"downtimes": tuple(known[at] for at in sorted(known)[-_MAX_DOWNTIMES:])})

    def total(self) -> TimeUsed:
        submitted, placed, started, stopping, end = self.milestones.boundaries()
        ends = [*(one.first_began_at for one in self.downtimes[1:]), stopping]
        downtimes = list(zip(self.downtimes, ends, strict=False))
        paused = min(stopping - started, sum(one.seconds_paused(until) for one, until in downtimes))
        own = (placed - submitted, started - placed, stopping - started - paused, paused, end - stopping)
        earlier = self.earlier.queued_until(submitted)
        gpu_seconds = None
        if self.gpus and earlier.gpu_seconds is not None:
            worker_seconds = self.workers * (end - placed)
            worker_seconds -= sum(added * (min(at, end) - placed) for at, added in self.resizes if at > placed)
            worker_seconds -= sum(one.node_seconds_missing(until) for one, until in downtimes)
            of_nodes = self.gpus.fixed * (end - placed) + self.gpus.per_worker * worker_seconds
            gpu_seconds = earlier.gpu_seconds + (max(0, of_nodes) or self.actor_gpu_seconds)
        seconds = {phase: earlier.seconds[phase] + more for phase, more in zip(PHASES, own, strict=True)}
        return TimeUsed(
            seconds=seconds, gpu_seconds=gpu_seconds, until=end, current_phase=self._phase, current_gpus=self._gpus_held
        )

    @property
    def _gpus_held(self) -> int:
        if not self.gpus or self._phase in (None, "queued"):
            return 0
        missing = self.downtimes[-1].missing_nodes if self.downtimes else 0
        return self.gpus.fixed + self.gpus.per_worker * (self.workers - missing)

    @property
    def _phase(self) -> str | None:
        times = self.milestones
        if times.finished_at or times.stopping_at:
            return None if times.finished_at else "stopping"
        if times.started_at:
            return "paused" if self.is_paused else "running"
        return "starting" if times.placed_at else "queued"
