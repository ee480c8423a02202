"""What a watcher has seen so far. It is saved as one XCom of bounded size, from which the next watcher continues."""

import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import pendulum
from pydantic import BaseModel, ConfigDict, Field

from airflow_provider_distjob.lifecycle.watch.blame import Incident, with_incident
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.spec.base import Stored, Value
from airflow_provider_distjob.spec.size import ElasticState, Resize
from airflow_provider_distjob.spec.status import BackendStatus

MAX_METRICS = 32
MAX_POINTS = 200
MAX_TIMELINE = 100
_MAX_TEXT = 200
_MAX_WARNINGS = 5
_MAX_TRIGGERERS = 50


class Series(BaseModel):
    """The values of one metric, downsampled evenly over the whole run."""

    model_config = ConfigDict(defer_build=True)

    rank: int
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

    def for_submission(self, try_id: str, submission: str) -> Self:
        """A new try starts with empty progress. A new generation keeps only the metrics and the timeline."""
        if (self.try_id, self.submission) == (try_id, submission):
            return self
        kept = ("metrics", "timeline", "triggerers") if self.try_id == try_id else ()
        fresh = type(self)(try_id=try_id, submission=submission, places=self.places)
        return fresh.model_copy(update={name: getattr(self, name) for name in kept})

    def note_run(self) -> None:
        self.has_run = True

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
            self.cursors, self.marks, self.metrics = {}, {}, {}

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
        place = next((n for n in range(len(self.timeline), 0, -1) if self.timeline[n - 1][0] <= at), len(self.timeline))
        self._insert_event(place, (at, kind, text[: 5 * _MAX_TEXT]))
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

    def add_report(self, rank: int, step: Any, metrics: dict[str, Any]) -> None:
        """Record a report. Each metric is taken from the lowest rank that reports it."""
        for name, value in metrics.items():
            series = self.metrics.get(name[:_MAX_TEXT])
            if (series is None and len(self.metrics) < MAX_METRICS) or (series and rank < series.rank):
                series = self.metrics[name[:_MAX_TEXT]] = Series(rank=rank)
            if series and series.rank == rank:
                series.add(step, value)

    def add_event(self, state: str, reason: str, at: pendulum.DateTime | None = None) -> bool:
        """Add a change to the timeline. Returns False if it only repeats the last one."""
        event = (state, reason[: 5 * _MAX_TEXT])
        if self.timeline and self.timeline[-1][1:] == event:
            return False
        self._insert_event(len(self.timeline), (at.timestamp() if at else time.time(), *event))
        return True

    def _insert_event(self, place: int, event: tuple[float, str, str]) -> None:
        self.timeline.insert(place, event)
        if len(self.timeline) > MAX_TIMELINE:
            del self.timeline[MAX_TIMELINE // 4]
