"""What a watcher has seen so far. It is saved as one XCom of bounded size, from which the next watcher continues."""

import bisect
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, computed_field

from airflow_provider_distjob.lifecycle.accounting import Downtime, JobClock, TimeUsed
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.watch.blame import Incident, with_incident
from airflow_provider_distjob.lifecycle.watch.slow_ranks import SlowRank
from airflow_provider_distjob.lifecycle.watch.view import JobTabView, TrackingRun
from airflow_provider_distjob.runtime.protocol.messages import MAX_RUNS
from airflow_provider_distjob.spec.base import Stored, Value
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState, Resize
from airflow_provider_distjob.spec.status import BackendStatus, JobState

MAX_METRICS = 32
MAX_POINTS = 200
MAX_TIMELINE = 100
_MAX_TEXT = 200
_MAX_WARNINGS = 5
_MAX_TRIGGERERS = 50
_STATES = frozenset({"submitted", "withdrawn", *JobState})


class Series(BaseModel):
    """The values of one metric, downsampled evenly over the whole run."""

    model_config = ConfigDict(defer_build=True)

    rank: int
    by_trainer: bool = False
    points: list[tuple[float, float]] = []
    last: int | float | str | None = None
    count: int = 0
    stride: int = 1

    def add(self, step: Any, value: Any) -> None:
        is_number = type(value) in (int, float) and abs(value) < 1e300
        self.last = value if is_number else str(value)[:_MAX_TEXT]
        if is_number and self.count % self.stride == 0:
            self.points.append((step if isinstance(step, (int, float)) else self.count, value))
        self.count += 1
        if len(self.points) > MAX_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride


class MembershipSeen(Value):
    """What the nodes of an elastic job have said of its latest round. Their logs are read in no particular order."""

    began_at: float = 0
    master: str | None = None
    """The node whose result counts."""
    ranks: dict[str, tuple[int, int] | None] = {}
    """The first rank and the number of ranks of each member, if they are known."""
    event_times: list[float] = []
    losses: int = 0
    given_up: str = ""
    """Why the nodes have ended the job, if it was for no rank's own failure."""

    def applied_to(self, status: BackendStatus) -> BackendStatus:
        """The status with the ranks that the nodes have now. A backend knows only those that they began with."""
        if not any(self.ranks.values()):
            return status
        spans = {one.name: self.ranks.get(one.name) or (0, 0) for one in status.replicas}
        replicas = [
            one.model_copy(update={"ranks": tuple(range(spans[one.name][0], sum(spans[one.name])))})
            for one in status.replicas
        ]
        return status.model_copy(update={"replicas": tuple(replicas)})


class Progress(Stored):
    """Other modules read its fields, and change them only through its methods."""

    model_config = ConfigDict(frozen=False)
    described_as: ClassVar[str] = "job's saved progress"

    try_id: str = ""
    submission: str = ""
    cursors: dict[str, str] = {}
    """How far each replica's output has been shown."""
    unread: set[str] = set()
    """The replicas whose output has been opened, and not yet read to its end."""
    marks: dict[str, int] = {}
    """The last of the numbered marks that each replica writes in its log. A gap shows that lines were lost."""
    after_announced_gap: set[str] = set()
    """The replicas whose backend has said that it dropped lines since their last mark."""
    open_ended: set[str] = set()
    """The replicas that have written a mark but no exit message yet, so their logs may have been cut off."""
    result_at: dict[str, str | None] = {}
    """The replica that sent the result, and a cursor just before it."""
    unsaved_result: dict[str, Any] | None = Field(default=None, exclude=True)
    """The result's message, which is saved apart because of its size."""
    size_revision: int = 0
    view: JobTabView | None = None
    triggerers: list[int] = []
    """The triggerers that have written to this try's log. Each writes a file of its own."""
    incidents: list[Incident] = []
    warnings: list[str] = []
    largest_group: int | None = None
    """The size of the largest process group that a rank formed. None unless a rank of a PyTorch job imported torch."""
    metrics: dict[str, Series] = {}
    timeline: list[tuple[float, str, str]] = []
    """The time, state and reason of each change."""
    membership: MembershipSeen = MembershipSeen.model_construct()
    has_run: bool = False
    """A backend may forget this when it takes the job's machines away and queues it again."""
    places: list[dict[str, Any]] = []
    """Where a job with several places has waited. The task's worker writes this, between watches."""
    job_name: str = ""
    job_task: TaskKey | None = None
    """The task that has submitted the job, if that is another. The Job tab shows whichever task knows more."""
    step: int | float | None = None
    clock: JobClock = JobClock.model_construct()
    runs: tuple[TrackingRun, ...] = ()
    """Those of the lowest rank first, and its latest before its others."""
    slow_ranks: list[SlowRank] = []
    stalled_rank: Incident | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def time_used(self) -> TimeUsed:
        """The Job tab counts on from here, so that a job that only runs needs no further saves."""
        return self.clock.total()

    def for_submission(self, try_id: str, submission: str) -> Self:
        """A new try starts with empty progress. A new generation keeps only the metrics, the timeline and the time."""
        if (self.try_id, self.submission) == (try_id, submission):
            return self
        fresh = type(self)(try_id=try_id, submission=submission, places=self.places, job_task=self.job_task)
        if self.try_id != try_id or not self.submission:
            return fresh
        kept = {name: getattr(self, name) for name in ("metrics", "step", "timeline", "triggerers")}
        return fresh.model_copy(update={**kept, "clock": JobClock(earlier=self.time_used)})

    def note_job(self, ref: JobRef, earlier_time: TimeUsed | None, *, is_own: bool) -> None:
        """``earlier_time`` is from the task's record, which also knows the generations before a retry."""
        self.job_name = ref.name
        if ref.owner and not is_own:
            self.job_task = TaskKey.model_validate(ref.owner.task_key)
        if self.view is None:
            self.clock = JobClock(earlier=earlier_time or self.clock.earlier, gpus=ref.gpus)

    def note_status(self, status: BackendStatus) -> bool:
        """Returns whether it has told anything new of the job's time."""
        self.has_run |= status.is_at_work or status.is_requeued
        before, self.clock = self.clock, self.clock.with_status(status)
        return self.clock != before

    def note_downtime(self, downtime: Downtime) -> None:
        self.clock = self.clock.with_downtime(downtime)

    def note_actor_gpu_seconds(self, seconds: float) -> None:
        self.clock = self.clock.model_copy(update={"actor_gpu_seconds": seconds})

    def add_run(self, run: TrackingRun) -> bool:
        """Returns False if it was known. A rank that has started again has no more use for its earlier runs."""
        if any((one.id, one.start) == (run.id, run.start) for one in self.runs):
            self.runs = tuple(run if one.id == run.id and run.is_finished else one for one in self.runs)
            return False
        others = [one for one in self.runs if (one.tool, one.rank) != (run.tool, run.rank) or one.start == run.start]
        self.runs = tuple(sorted([run, *others], key=lambda one: one.rank or 0)[:MAX_RUNS])
        return True

    def set_slow_ranks(self, slow_ranks: list[SlowRank]) -> None:
        self.slow_ranks = slow_ranks

    def set_stalled_rank(self, incident: Incident) -> None:
        self.stalled_rank = incident

    def set_places(self, places: list[dict[str, Any]], *, is_nowhere: bool) -> None:
        self.places = places
        if is_nowhere and self.view:
            self.view = None
            self.add_event("withdrawn", self.submission)

    def add_triggerer(self, triggerer: int) -> None:
        if triggerer not in self.triggerers:
            self.triggerers = [*self.triggerers[-_MAX_TRIGGERERS:], triggerer]

    def rewind_logs(self) -> None:
        """Start reading the logs from the beginning, which also collects the metrics again."""
        if self.cursors:
            self.cursors, self.marks, self.metrics, self.runs = {}, {}, {}, ()

    def open_log(self, replica: str) -> None:
        self.unread.add(replica)

    def advance_log(self, replica: str, cursor: str) -> None:
        self.cursors[replica] = cursor

    def finish_log(self, replica: str) -> None:
        self.unread.discard(replica)

    def add_mark(self, replica: str, number: int) -> bool:
        """Record a numbered mark. Returns False if it shows that part of the log is missing, and nobody has said so."""
        is_expected = number <= self.marks.get(replica, 0) + 1 or replica in self.after_announced_gap
        self.marks[replica] = number
        self.after_announced_gap.discard(replica)
        self.open_ended.add(replica)
        return is_expected

    def note_announced_gap(self, replica: str) -> None:
        self.after_announced_gap.add(replica)

    def note_exit_message(self, replica: str) -> None:
        self.open_ended.discard(replica)

    def set_result(self, position: dict[str, str | None], message: dict[str, Any] | None) -> None:
        self.result_at, self.unsaved_result = position, message

    def note_result_saved(self, message: dict[str, Any]) -> None:
        """Mark the result as saved, unless a newer one has arrived in the meantime."""
        if self.unsaved_result is message:
            self.unsaved_result = None

    def add_incident(self, incident: Incident) -> None:
        self.incidents = with_incident(self.incidents, incident)

    def drop_incidents(self, is_dropped: Callable[[Incident], bool]) -> None:
        self.incidents = [incident for incident in self.incidents if not is_dropped(incident)]

    def note_successful_exit(self, replica: str, rank: int | None) -> None:
        """Keep an exception that ended the rank's Python although its command succeeded, as behind a pipe."""
        own = next((one for one in self.incidents if one.key == (replica, rank)), None)
        self.drop_incidents(lambda one: one is own)
        if own and own.raised and not own.unconfirmed:
            self.add_incident(own.model_copy(update={"exit_code": 0}))

    def add_warning(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MAX_WARNINGS:
            self.warnings.append(text)

    def note_group(self, size: int) -> None:
        self.largest_group = max(self.largest_group or 0, size)

    def note_round(self, replica: str, began_at: float, master: str, ranks: Sequence[int] | None) -> None:
        seen = self.membership
        if began_at < seen.began_at or (began_at == seen.began_at and replica in seen.ranks):
            return
        known = seen.ranks if began_at == seen.began_at else {}
        span = (ranks[0], ranks[1]) if ranks else None
        self.membership = seen.model_copy(
            update={"began_at": began_at, "master": master, "ranks": {**known, replica: span}}
        )
        if self.result_at and master not in self.result_at:
            self.set_result({}, None)

    def add_job_event(self, at: float, kind: str, text: str, losses: int) -> bool:
        """Add an event that the job has reported to the timeline. Returns False if another node has reported it."""
        seen = self.membership
        if at in seen.event_times or (len(seen.event_times) == MAX_TIMELINE and at < seen.event_times[0]):
            return False
        times = sorted([*seen.event_times, at])[-MAX_TIMELINE:]
        given_up = text if kind == "given up" else seen.given_up
        self.membership = seen.model_copy(
            update={"event_times": times, "losses": max(seen.losses, losses), "given_up": given_up}
        )
        self.add_event(kind, text, at)
        return True

    def set_view(self, view: JobTabView) -> bool:
        """Replace the view. Returns whether it has changed."""
        has_changed, self.view = view != self.view, view
        return has_changed

    def take_new_resizes(self, size: ElasticState) -> Sequence[Resize]:
        """The resizes that have ended since the last call. Each takes two revisions: one to begin and one to end."""
        if size.pending or size.revision <= self.size_revision:
            return ()
        count, self.size_revision = (size.revision - self.size_revision) // 2, size.revision
        return size.changes[-count:]

    def add_report(self, rank: int, step: Any, metrics: dict[str, Any], *, by_trainer: bool = False) -> None:
        """Each metric is taken from the lowest rank that reports it, and from the user's code before a trainer."""
        if isinstance(step, (int, float)) and rank <= min((one.rank for one in self.metrics.values()), default=rank):
            self.step = step
        for name, value in metrics.items():
            series = self.metrics.get(name[:_MAX_TEXT])
            # A trainer has a share of its own, so that it never crowds out what the user reports.
            has_room = (
                series is None and sum(one.by_trainer == by_trainer for one in self.metrics.values()) < MAX_METRICS
            )
            if has_room or (series and (by_trainer, rank) < (series.by_trainer, series.rank)):
                series = self.metrics[name[:_MAX_TEXT]] = Series(rank=rank, by_trainer=by_trainer)
            if series and (series.by_trainer, series.rank) == (by_trainer, rank):
                series.add(step, value)

    def add_state(self, state: JobState, reason: str, began_at: float | None) -> bool:
        """Add the job's state to the timeline. Returns False if that and its reason are as before."""
        last_at, *last = next((event for event in reversed(self.timeline) if event[1] in _STATES), (0, "", ""))
        if last == [state.value, reason[: 5 * _MAX_TEXT]]:
            return False
        # A backend's clock may be behind, or count whole seconds, and that must not put the states out of order.
        self.add_event(state.value, reason, max(last_at, time.time() if last[0] == state else began_at or time.time()))
        return True

    def add_event(self, kind: str, text: str, at: float | None = None) -> None:
        event = (at or time.time(), kind, text[: 5 * _MAX_TEXT])
        bisect.insort(self.timeline, event, key=lambda one: one[0])
        if len(self.timeline) > MAX_TIMELINE:
            del self.timeline[MAX_TIMELINE // 4]
