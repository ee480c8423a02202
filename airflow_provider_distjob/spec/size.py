"""The size of an elastic job and its resizes. This is stored with the job, and replaced one revision at a time."""

import time
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from airflow_provider_distjob.spec.base import Stored, Value

_MAX_CHANGES = 100


class WorkerResources(Value):
    """The resources that one worker needs, and the constraints on where it can run."""

    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    """In bytes."""
    node_selectors: dict[str, str] = {}
    place: dict[str, Any] = {}
    """Constraints that only the backend understands, such as tolerations or the name of a compute cluster."""
    beside: tuple[float, float, float] = (0, 0, 0)
    """The CPUs, GPUs and memory that the job's other roles need in total."""


class HostChangeScript(Value):
    """A script that runs on the launcher whenever hosts are added or removed."""

    script: str
    envs: dict[str, str] = {}


class Resize(Value):
    asker: str
    """Identifies the scale task. It is the same for each of that task's tries."""
    attempt: str
    before: int
    after: int
    deadline: float
    state: Literal["pending", "done", "undone"] = "pending"
    reason: str = ""
    """Why the resize was undone, if it was."""
    notice: HostChangeScript | None = None
    undoes_to: int | None = None
    ended_at: float | None = None


class ElasticState(Stored):
    described_as: ClassVar[str] = "job's size"

    revision: int = 0
    workers: int | None
    """The number of workers that the job should run on. None for a pool that sizes itself."""
    nodes: int | None
    """The number of worker nodes that should exist. A node that is leaving stays until the ranks have left it."""
    settled: int | None
    """The number of workers that are neither joining nor leaving. Only their failure fails the job."""
    min_nodes: int = Field(alias="least")
    max_nodes: int = Field(alias="most")
    leader_replica: str | None = Field(default=None, alias="speaker")
    """The job's first node. If None, the job does not report its actual size, and only the backend knows that."""
    is_pool: bool = False
    """True if the workers are a pool's actors, which the backend cannot count."""
    accepts_script: bool = Field(default=False, alias="takes_notice")
    need: WorkerResources | None = None
    changes: tuple[Resize, ...] = ()

    @classmethod
    def of(cls, workers: int | None, min_nodes: int, max_nodes: int, **rest: Any) -> Self:
        min_nodes, max_nodes = min(min_nodes, workers or min_nodes), max(max_nodes, workers or max_nodes)
        return cls(workers=workers, nodes=workers, settled=workers, min_nodes=min_nodes, max_nodes=max_nodes, **rest)

    @property
    def pending(self) -> Resize | None:
        return self.changes[-1] if self.changes and self.changes[-1].state == "pending" else None

    def with_resize_begun(self, change: Resize) -> Self:
        changes = (*self.changes[1 - _MAX_CHANGES :], change.model_copy(update={"undoes_to": self.workers}))
        ends = (change.before, change.after)
        nodes = max(ends) if self.leader_replica else change.after
        return self._next(workers=change.after, nodes=nodes, settled=min(ends), changes=changes)

    def with_resize_ended(self, undone_because: str | None = None) -> Self:
        change = self.changes[-1]
        state, workers = ("done", change.after) if undone_because is None else ("undone", change.undoes_to)
        reason = (undone_because or "")[:2000]
        ended = change.model_copy(update={"state": state, "reason": reason, "notice": None, "ended_at": time.time()})
        earlier = (one.model_copy(update={"reason": one.reason[:200]}) for one in self.changes[:-1])
        return self._next(workers=workers, nodes=workers, settled=workers, changes=(*earlier, ended))

    def after_preemption(self) -> Self:
        """The state for the next generation. A resize that was under way is dropped, and its task asks for it again."""
        size = self.with_resize_ended("").model_copy(update={"changes": self.changes[:-1]}) if self.pending else self
        return size.model_copy(update={"revision": 0})

    def _next(self, **changes: Any) -> Self:
        return self.model_copy(update={**changes, "revision": self.revision + 1})


Size = ElasticState  # The first release's compatibility tests import it under this name.


class ElasticStatus(Value):
    """What a backend says of an elastic job."""

    size: ElasticState
    running: int | None = None
    """The number of workers that have started and are not leaving."""
    present: int | None = None
    """The number of workers that exist, in any state."""
    reason: str = ""
    """What the new workers are waiting for."""
    hopeless: bool = False
    reporter: str | None = None
    """A node that is running, in whose log the job reports its actual size. None stands for the leader."""
