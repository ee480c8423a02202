"""The size of an elastic job and its changes. It is kept with the job, and replaced one revision at a time."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field

from airflow_provider_distjob.spec.base import Stored, Value

_MOST_CHANGES = 100


class WorkerResources(Value):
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


class HostChangeScript(Value):
    """A program on the launcher that is told of a change."""

    script: str
    envs: dict[str, str] = {}


class Resize(Value):
    asker: str
    """The same for every try of a task."""
    attempt: str
    before: int
    after: int
    deadline: float
    state: Literal["pending", "done", "undone"] = "pending"
    reason: str = ""
    """Why it was undone."""
    notice: HostChangeScript | None = None
    undoes_to: int | None = None


class ElasticState(Stored):
    described_as: ClassVar[str] = "job's size"

    revision: int = 0
    workers: int | None
    """How many the job is to run on. None for a pool that sizes itself."""
    nodes: int | None
    """How many are to exist. Those that leave stay until the job has let go of them."""
    settled: int | None
    """How many are neither joining nor leaving. Only their failure is the job's."""
    min_nodes: int = Field(alias="least")
    max_nodes: int = Field(alias="most")
    leader_replica: str | None = Field(default=None, alias="speaker")
    """The replica in whose output the job says what size it has. With none, only the backend tells."""
    is_pool: bool = False
    """Its workers are actors, which only the pool itself can count."""
    accepts_script: bool = Field(default=False, alias="takes_notice")
    need: WorkerResources | None = None
    changes: tuple[Resize, ...] = ()

    @classmethod
    def of(cls, workers: int | None, min_nodes: int, max_nodes: int, **rest: Any) -> ElasticState:
        min_nodes, max_nodes = min(min_nodes, workers or min_nodes), max(max_nodes, workers or max_nodes)
        return cls(workers=workers, nodes=workers, settled=workers, min_nodes=min_nodes, max_nodes=max_nodes, **rest)

    @property
    def pending(self) -> Resize | None:
        return self.changes[-1] if self.changes and self.changes[-1].state == "pending" else None

    def beginning(self, change: Resize) -> ElasticState:
        changes = (*self.changes[1 - _MOST_CHANGES :], change.model_copy(update={"undoes_to": self.workers}))
        ends = (change.before, change.after)
        nodes = max(ends) if self.leader_replica else change.after
        return self._next(workers=change.after, nodes=nodes, settled=min(ends), changes=changes)

    def ending(self, undone_because: str | None = None) -> ElasticState:
        change = self.changes[-1]
        state, workers = ("done", change.after) if undone_because is None else ("undone", change.undoes_to)
        ended = change.model_copy(update={"state": state, "reason": (undone_because or "")[:2000], "notice": None})
        earlier = (one.model_copy(update={"reason": one.reason[:200]}) for one in self.changes[:-1])
        return self._next(workers=workers, nodes=workers, settled=workers, changes=(*earlier, ended))

    def after_preemption(self) -> ElasticState:
        """For the next generation. Whoever asked for a change that was under way asks again."""
        size = self.ending("").model_copy(update={"changes": self.changes[:-1]}) if self.pending else self
        return size.model_copy(update={"revision": 0})

    def _next(self, **changes: Any) -> ElasticState:
        return self.model_copy(update={**changes, "revision": self.revision + 1})


Size = ElasticState
"""The name under which the compatibility tests of the first release read this format."""


class ElasticStatus(Value):
    """What a backend says of an elastic job."""

    size: ElasticState
    running: int | None = None
    """Its workers that have started, and are to stay."""
    present: int | None = None
    """Those that exist in any state."""
    reason: str = ""
    """What new ones wait for."""
    hopeless: bool = False
