"""The size of an elastic job and its changes. It is kept with the job, and replaced one revision at a time."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from airflow_provider_distjob.spec.base import Stored, Value

_MOST_CHANGES = 100


class Need(Value):
    """What one worker takes, and where it may go."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    """Bytes."""
    node_selectors: dict[str, str] = {}
    place: dict[str, Any] = {}
    """What only its backend reads, such as tolerations or a compute's name."""
    beside: tuple[float, float, float] = (0, 0, 0)
    """What the job's other roles take."""


class Notice(Value):
    """A program on the launcher that is told of a change."""

    script: str
    envs: dict[str, str] = {}


class Change(Value):
    asker: str
    """The same for every try of a task."""
    attempt: str
    before: int
    after: int
    deadline: float
    state: Literal["pending", "done", "undone"] = "pending"
    reason: str = ""
    """Why it was undone."""
    notice: Notice | None = None
    undoes_to: int | None = None


class Size(Stored):
    described_as: ClassVar[str] = "job's size"

    revision: int = 0
    workers: int | None
    """How many the job is to run on. None for a pool that sizes itself."""
    nodes: int | None
    """How many are to exist. Those that leave stay until the job has let go of them."""
    settled: int | None
    """How many are neither joining nor leaving. Only their failure is the job's."""
    least: int
    most: int
    speaker: str | None = None
    """The replica in whose output the job says what size it has. With none, only the backend tells."""
    is_pool: bool = False
    """Its workers are actors, which only the pool itself can count."""
    takes_notice: bool = False
    need: Need | None = None
    changes: tuple[Change, ...] = ()

    @classmethod
    def of(cls, workers: int | None, least: int, most: int, **rest: Any) -> Size:
        least, most = min(least, workers or least), max(most, workers or most)
        return cls(workers=workers, nodes=workers, settled=workers, least=least, most=most, **rest)

    @property
    def pending(self) -> Change | None:
        return self.changes[-1] if self.changes and self.changes[-1].state == "pending" else None

    def beginning(self, change: Change) -> Size:
        changes = (*self.changes[1 - _MOST_CHANGES :], change.model_copy(update={"undoes_to": self.workers}))
        ends = (change.before, change.after)
        nodes = max(ends) if self.speaker else change.after
        return self._next(workers=change.after, nodes=nodes, settled=min(ends), changes=changes)

    def ending(self, undone_because: str | None = None) -> Size:
        change = self.changes[-1]
        state, workers = ("done", change.after) if undone_because is None else ("undone", change.undoes_to)
        ended = change.model_copy(update={"state": state, "reason": (undone_because or "")[:2000], "notice": None})
        earlier = (one.model_copy(update={"reason": one.reason[:200]}) for one in self.changes[:-1])
        return self._next(workers=workers, nodes=workers, settled=workers, changes=(*earlier, ended))

    def after_preemption(self) -> Size:
        """For the next generation. Whoever asked for a change that was under way asks again."""
        size = self.ending("").model_copy(update={"changes": self.changes[:-1]}) if self.pending else self
        return size.model_copy(update={"revision": 0})

    def _next(self, **changes: Any) -> Size:
        return self.model_copy(update={**changes, "revision": self.revision + 1})


class Elastic(Value):
    """What a backend says of an elastic job."""

    size: Size
    running: int | None = None
    """Its workers that have started, and are to stay."""
    present: int | None = None
    """Those that exist in any state."""
    reason: str = ""
    """What new ones wait for."""
    hopeless: bool = False
