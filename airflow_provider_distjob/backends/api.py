"""What the lifecycle asks of a backend. A backend knows nothing of any framework, or of Airflow's tasks."""

from __future__ import annotations

import abc
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan
from airflow_provider_distjob.sizing.core import Amounts, Node, slots, total_of
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import parse_quantity
from airflow_provider_distjob.spec.job import JobSpec, Role
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState, WorkerResources
from airflow_provider_distjob.spec.status import BackendStatus, Stop

TAIL_BYTES = 256 * 1024
CHUNK_LINES = 100
"""Few enough that logging them does not hold up an event loop."""


SUPERVISED_LIMITS = frozenset({"queue_timeout", "startup_timeout", "run_timeout", "execution_timeout"})
"""What `runtime.gang` enforces."""


class TransientBackendError(BackendError):
    """The same request may well work later."""


class LogStoreError(TransientBackendError):
    """The job can be seen, but the place that holds its logs cannot."""


class OutOfReachError(BackendError):
    """The job cannot be seen from this process, and waiting will not change that."""


@dataclass(frozen=True)
class Submission:
    ref: JobRef
    spec: JobSpec
    checkpoint_key: str
    """The job's checkpoint folder, relative to the root of all of them."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values of those ``secret_envs`` that Airflow holds."""

    @property
    def origin(self) -> dict[str, str]:
        """The DAG, task and run that it belongs to."""
        owner = self.ref.owner.task_key if self.ref.owner else {}
        return {name: str(value) for name, value in owner.items()}

    def at(self, location: dict[str, str]) -> Submission:
        return replace(self, ref=self.ref.model_copy(update={"location": location}))

    def plan(self, python: str, library: str) -> Plan:
        spec = self.spec
        plan = Plan(spec.shapes(python), python, library, {}, spec.wiring, self.ref.nonce, spec.grace_period)
        if not (spec.size and spec.size.leader_replica and (role := spec.scalable_role)):
            return plan
        others, restarts = spec.workers - role.replicas, spec.framework is not Framework.ET
        return replace(
            plan, elastic=ElasticPlan(role.name, others, spec.size.leader_replica, restarts, bool(spec.function))
        )

    @property
    def limits(self) -> dict[str, float]:
        """Seconds, by name, of those that are set."""
        limits = {**self.spec.limits.to_dict(), "active_deadline_seconds": self.spec.options.active_deadline_seconds}
        return {name: seconds for name, seconds in limits.items() if seconds}

    def env(self, role: Role, checkpoint_dir: str) -> dict[str, str]:
        """What every process of a role gets on any backend, secrets apart."""
        # Left alone, every rank would start a thread for each core of the machine. A launcher passes its own on.
        sized = next((one for one in self.spec.roles if one.launched_by == role.name), role)
        cpu = sized.cpu_limit or sized.cpu
        env = {
            "PYTHONUNBUFFERED": "1",
            **({"OMP_NUM_THREADS": str(max(1, int(parse_quantity(cpu)) // sized.processes))} if cpu else {}),
            **role.envs,
            environment.SECRET_NAMES: " ".join(self.spec.options.secret_envs),
            environment.JOB_ID: self.ref.submission,
            environment.NONCE: self.ref.nonce,
            environment.CHECKPOINT_DIR: checkpoint_dir,
        }
        if self.spec.limits.stall_timeout:
            env[environment.STACK_INTERVAL] = str(self.spec.limits.stall_timeout / 4)
        return env


class LogChunk(NamedTuple):
    lines: Sequence[bytes]
    """Whole lines, as ``LineSplitter`` gives them. No lines says that the stream is open."""
    cursor: str | None
    """Where to go on from."""


class Capacity(NamedTuple):
    workers: int
    explanation: str

    @classmethod
    def on(cls, nodes: Sequence[Node], need: WorkerResources) -> Capacity:
        each, beside = Amounts(need.cpus, need.gpus, need.memory), Amounts(*need.beside)
        count, limit = slots(nodes, each, beside)
        free = total_of([node.free for node in nodes])
        text = f"{count} worker(s) of {each} fit, limited by {limit}. Free on {len(nodes)} node(s): {free}."
        return cls(count, text + f" Reserved for the job's other roles: {beside}." * any(beside))


class DryRun(NamedTuple):
    notes: list[str]
    documents: list[dict[str, Any]]


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "note", "failed"]
    detail: str


class ClusterSize(NamedTuple):
    min_nodes: int
    max_nodes: int
    nodes: int
    description: str


def amounts_of(role: Role) -> Amounts:
    cpus, memory = role.cpu or role.cpu_limit, role.memory or role.memory_limit
    return Amounts(float(parse_quantity(cpus or "0")), role.gpu_count or 0, float(parse_quantity(memory or "0")))


class Backend(abc.ABC):
    """Every method is safe to repeat, and none blocks the event loop.

    A request that fails raises ``BackendError``. Not being able to see a job is never reported as a state.
    """

    name: ClassVar[str]
    enforces: ClassVar[frozenset[str]]
    """The time limits that hold even when no task is watching."""
    reports_exits: ClassVar[bool] = True
    """Whether a status says how each replica ended. If not, only the logs do."""

    @abc.abstractmethod
    async def check(self, spec: JobSpec) -> list[str]:
        """Refuse what cannot be honoured here, and give a note on each thing that has no effect here."""

    @abc.abstractmethod
    async def locate(self, spec: JobSpec) -> dict[str, str]:
        """Where the job would go: the ``location`` of its reference, which is saved before it is submitted."""

    async def address(self) -> str | None:
        """Where the connection points now, unless a job's location says where to look for it."""
        return None

    @abc.abstractmethod
    async def submit(self, submission: Submission) -> str:
        """Start the job, or finish a submit that was cut short. Gives its checkpoint folder."""

    @abc.abstractmethod
    async def status(self, ref: JobRef) -> BackendStatus:
        """The job's state now, not from a cache."""

    @abc.abstractmethod
    def watch(self, ref: JobRef) -> AsyncGenerator[BackendStatus]:
        """The job's state now, then whenever it may have changed."""

    @abc.abstractmethod
    def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        """A replica's output from ``cursor``, as it comes, until there will be no more."""

    @abc.abstractmethod
    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        """The lines in about the last ``TAIL_BYTES`` of a replica's output; none if it is gone."""

    @abc.abstractmethod
    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        """Ask a live job to stop, without waiting. It ends in the state, reason and limit of the first request."""

    async def veto_resubmit(self, ref: JobRef, stop: Stop) -> None:  # noqa: B027
        """Store a cancel with a job that has ended, in case it was preempted. Only a backend that preempts needs it."""

    async def resubmit_veto(self, ref: JobRef) -> Stop | None:
        """The cancel that came too late to stop this job, and keeps its task from submitting it again."""
        return None

    async def generations(self, ref: JobRef) -> list[int]:
        """The generations of this job that the backend still has."""
        return [one.generation for one in await self.jobs(ref.name) if one.name == ref.name]

    @abc.abstractmethod
    async def jobs(self, name: str | None) -> list[JobRef]:
        """Every submission, newest first. With a name, it may leave out those that do not answer to it."""

    @abc.abstractmethod
    async def dry_run(self, submission: Submission) -> DryRun:
        """What ``check`` and ``submit`` would make of it, with no request. Its reference has no location yet."""

    async def examine(self) -> list[Finding]:
        """What else is worth knowing of a connection that works."""
        return []

    @abc.abstractmethod
    async def describe(self) -> str:
        """Reach the backend, and say what was reached."""

    @abc.abstractmethod
    async def capacity(self, need: WorkerResources) -> Capacity:
        """How many such workers would be placed now."""

    def need(self, spec: JobSpec) -> WorkerResources:
        """Of one of the job's workers."""
        own = spec.scalable_role or spec.roles[0]
        others = [[role.replicas * part for part in amounts_of(role)] for role in spec.roles if role is not own]
        cpus, gpus, memory = (sum(parts) for parts in zip((0, 0, 0), *others, strict=True))
        return WorkerResources(
            **amounts_of(own)._asdict(), node_selectors=own.node_selectors, beside=(cpus, gpus, memory)
        )

    def why_not_resizable(self, spec: JobSpec | None) -> str | None:
        """Why this elastic job cannot be resized here; or, with no job, why none can."""
        return None

    async def resize(self, ref: JobRef, size: ElasticState) -> None:
        """Store the size if it is the next revision, and do what the stored one asks. Of two at once, one is stored."""
        raise NotImplementedError

    async def cluster(self, name: str) -> ClusterSize:
        raise InvalidJobError(f"compute is {name!r}, which names an Azure ML cluster, but conn_id is not Azure ML's.")

    async def set_cluster(self, name: str, min_nodes: int, max_nodes: int) -> None:
        raise NotImplementedError

    async def release(self, ref: JobRef) -> None:  # noqa: B027
        """The task has read all that it needs from this finished job."""

    async def aclose(self) -> None:  # noqa: B027
        """Let go of connections. Jobs are not touched."""


def whole_lines(data: bytes, *, more_follows: bool, over: bool) -> list[bytes]:
    """The lines at the start of a piece of a log that are sure to be complete."""
    lines = data.splitlines(keepends=True)
    # A lone carriage return ends a line, unless this piece cut a CRLF in two.
    is_whole = data.endswith(b"\n") or (not more_follows and (over or data.endswith(b"\r")))
    return lines if is_whole or (len(lines) == 1 and len(data) >= TAIL_BYTES) else lines[:-1]


def batches(lines: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    for start in range(0, len(lines), CHUNK_LINES):
        yield lines[start : start + CHUNK_LINES]
