"""What a watcher has seen so far. It is saved as one XCom of bounded size, for the next watcher to go on from."""

from __future__ import annotations

import time
from typing import Any, ClassVar

import pendulum
from pydantic import BaseModel, ConfigDict, Field

from airflow_provider_distjob.lifecycle.watch.blame import Incident
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.spec.base import Stored

MAX_METRICS = 32
MAX_POINTS = 200
MAX_TIMELINE = 100
_MAX_TEXT = 200


class Series(BaseModel):
    """One metric, thinned evenly over the whole run."""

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


class Progress(Stored):
    model_config = ConfigDict(frozen=False)
    described_as: ClassVar[str] = "job's saved progress"

    try_id: str = ""
    submission: str = ""
    cursors: dict[str, str] = {}
    """How far each replica's output has been shown."""
    unread: set[str] = set()
    """The replicas whose output has been opened, and not yet read to its end."""
    marks: dict[str, int] = {}
    """The last of the numbers that each replica puts in its output."""
    open_ended: set[str] = set()
    """The replicas with a long log whose last line has not been seen."""
    result_at: dict[str, str | None] = {}
    """The replica that sent the result, and a cursor just before it."""
    unsaved_result: dict[str, Any] | None = Field(default=None, exclude=True)
    """The result's message, which is saved apart because of its size."""
    size_revision: int = 0
    view: JobTabView | None = None
    triggerers: list[int] = []
    """Those that have written to this try's log, each to a file of its own."""
    incidents: list[Incident] = []
    metrics: dict[str, Series] = {}
    timeline: list[tuple[float, str, str]] = []
    """The time, state and reason of each change."""

    def for_submission(self, try_id: str, submission: str) -> Progress:
        """Another try starts afresh. Another generation keeps the story so far."""
        if (self.try_id, self.submission) == (try_id, submission):
            return self
        story = (
            {name: getattr(self, name) for name in ("metrics", "timeline", "triggerers")}
            if self.try_id == try_id
            else {}
        )
        return Progress(try_id=try_id, submission=submission).model_copy(update=story)

    def add_report(self, rank: int, step: Any, metrics: dict[str, Any]) -> None:
        """Each metric follows the lowest rank that reports it."""
        for name, value in metrics.items():
            series = self.metrics.get(name[:_MAX_TEXT])
            if (series is None and len(self.metrics) < MAX_METRICS) or (series and rank < series.rank):
                series = self.metrics[name[:_MAX_TEXT]] = Series(rank=rank)
            if series and series.rank == rank:
                series.add(step, value)

    def add_event(self, state: str, reason: str, at: pendulum.DateTime | None = None) -> bool:
        """Say whether this is news."""
        event = (state, reason[: 5 * _MAX_TEXT])
        if self.timeline and self.timeline[-1][1:] == event:
            return False
        self.timeline.append((at.timestamp() if at else time.time(), *event))
        if len(self.timeline) > MAX_TIMELINE:
            del self.timeline[MAX_TIMELINE // 4]
        return True
