"""The interface between the lifecycle and a place where jobs run. Other packages may implement it.

A backend subclasses ``Backend``, and adds the methods of whichever optional protocols it supports. It knows nothing of
Airflow's tasks, and of a framework only what that framework declares.
"""

import abc
import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, runtime_checkable

from typing_extensions import TypeVar

from airflow_provider_distjob.backends.bundle import library_files
from airflow_provider_distjob.backends.capacity import Capacity
from airflow_provider_distjob.backends.code import code_files
from airflow_provider_distjob.backends.log_chunks import LogChunk
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.backends.submission import Submission
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState, WorkerResources
from airflow_provider_distjob.spec.status import BackendStatus, Stop

__all__ = [
    "Backend",
    "BackendStatus",
    "Capability",
    "Capacity",
    "ElasticState",
    "HasQuota",
    "JobSpec",
    "LogChunk",
    "OutOfReachError",
    "Placement",
    "Preemptible",
    "ReleasesJobs",
    "ReportsCapacity",
    "Request",
    "Resizable",
    "Stop",
    "Submission",
    "TransientBackendError",
    "WorkerResources",
    "code_files",
    "library_files",
]

_TAIL_LINES = 2000
_TAIL_READ_SECONDS = 2


class TransientBackendError(BackendError):
    """The same request may work later, so the lifecycle retries it."""


class LogStoreError(TransientBackendError):
    """The job can be seen, but the storage that holds its logs cannot be read."""


class OutOfReachError(BackendError):
    """The job cannot be seen from this process, and waiting will not change that."""


class NeedsStagingError(Exception):
    """The job's code is too large for the request. The lifecycle uploads it to ``staging_root``, and renders again."""

    def __init__(self, staging_root: str) -> None:
        super().__init__(staging_root)
        self.staging_root = staging_root


class Placement(NamedTuple):
    location: dict[str, str]
    """Where the job will go, such as a namespace. It is saved in the job's reference before the job is submitted."""
    notes: Sequence[str] = ()
    """Warnings for the task's log, such as which options have no effect on this backend."""


@dataclass(frozen=True, repr=False)
class Request:
    """Everything that submitting a job sends. A backend subclasses it to carry files that are uploaded too."""

    submission: Submission
    documents: list[dict[str, Any]]
    """The request as plain data, which is what a dry run prints."""
    checkpoint_dir: str


_RequestT = TypeVar("_RequestT", bound=Request, default=Any)


class Backend(abc.ABC, Generic[_RequestT]):
    """Every method is safe to repeat, and none blocks the event loop.

    A request that fails raises ``BackendError``. Being unable to see a job is an error, never a state of the job.
    """

    name: ClassVar[str]
    """Stored in each job's reference."""
    title: ClassVar[str]
    """What messages call it, as in "The job, on Kubernetes"."""
    capabilities: ClassVar[frozenset[Capability]]
    """A job is refused if its framework needs one that is not here."""
    enforces: ClassVar[frozenset[str]] = frozenset()
    """The names of the time limits that hold even when no task is watching."""
    reports_exits: ClassVar[bool] = True
    """Whether a status says how each replica ended. If not, the logs are searched for that."""
    sets_up_nodes: ClassVar[bool] = False
    """Whether each node runs this package's agent, which installs requirements and moves checkpoints."""
    runs_command_jobs: ClassVar[bool] = False
    """Whether it takes a job in Azure ML's own format."""
    runs_on_worker: ClassVar[bool] = False
    """Whether its jobs run on the Airflow worker that submits them, and so end when that worker is removed."""
    ignore_files: ClassVar[tuple[str, ...]] = ()
    """The names of files that exclude parts of a job's code on this backend, as ``.distjobignore`` does."""
    polling: ClassVar[Polling] = Polling(shortest=0.5, longest=5, share_of_age=1 / 60)

    @abc.abstractmethod
    async def check(self, spec: JobSpec, *, offline: bool = False) -> Placement:
        """Raise ``InvalidJobError`` if the job cannot run here. With ``offline``, make no request."""

    @abc.abstractmethod
    async def render(self, submission: Submission) -> _RequestT:
        """Build what ``submit`` sends, without making any request."""

    @abc.abstractmethod
    async def submit(self, request: _RequestT) -> None:
        """Start the job. If it exists already, finish a submit that was interrupted, and never start a second job."""

    @abc.abstractmethod
    async def status(self, ref: JobRef) -> BackendStatus:
        """The job's state now, not from a cache. The state is ``MISSING`` if the backend has no such job."""

    @abc.abstractmethod
    def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        """Stream a replica's output from ``cursor``, or from its start, until there will be no more."""

    @abc.abstractmethod
    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        """Ask a live job to stop, without waiting. Its final status is the one that the first ``stop`` describes."""

    @abc.abstractmethod
    async def list_jobs(self, name: str | None = None, location: Mapping[str, str] | None = None) -> list[JobRef]:
        """Every submission, newest first. ``name`` may be used to narrow the search; ``location`` is where to look."""

    async def watch(self, ref: JobRef) -> AsyncGenerator[BackendStatus]:
        """Give the job's state now, then whenever it may have changed. By default it polls ``status``."""
        began = time.monotonic()
        with self.polling.watching():
            while True:
                yield await self.status(ref)
                await asyncio.sleep(self.polling.pause(began))

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        """The last lines of a replica's output. By default it reads ``logs`` for up to two seconds."""
        lines: collections.deque[bytes] = collections.deque(maxlen=_TAIL_LINES)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_TAIL_READ_SECONDS), contextlib.aclosing(self.logs(ref, replica, None)) as log:
                async for chunk in log:
                    lines += chunk.lines
        return list(lines)

    async def describe(self) -> str:
        """Make a request that proves that the connection works, and say what it reached."""
        return f"{self.title}, which has {len(await self.list_jobs())} job(s)"

    async def aclose(self) -> None:
        """Close connections. Jobs are not touched."""


def check_capabilities(backend: Backend, spec: JobSpec) -> None:
    """Refuse a job whose framework needs what the backend lacks. A manifest's needs are its controller's concern."""
    if spec.command_job and not backend.runs_command_jobs:
        raise InvalidJobError(
            f"The job, on {backend.title}: it is an Azure ML command job, whose environment, data and compute are a "
            "workspace's. Set conn_id to an Azure ML connection, or give its command, code and image to the task."
        )
    if spec.installs_packages and not backend.sets_up_nodes:
        raise InvalidJobError(
            f"The job, on {backend.title}: requirements cannot be installed here. Put the packages in the image."
        )
    if not spec.options.manifest and (missing := spec.definition.needs - backend.capabilities):
        cluster = "Ray or Kubernetes" if Capability.RAY_CLUSTER in missing else "Kubernetes"
        raise InvalidJobError(
            f"The job, on {backend.title}: this {spec.framework} job cannot run here, since it needs "
            f"{' and '.join(sorted(one.value for one in missing))}. "
            f"Set conn_id to a {cluster} cluster, or leave it out."
        )


@runtime_checkable
class Resizable(Protocol):
    """A backend that can add nodes to a running job, and remove them."""

    def why_not_resizable(self, spec: JobSpec) -> str | None:
        """Why this elastic job must keep its size here, or None if it can be resized."""

    async def resize(self, ref: JobRef, size: ElasticState) -> None:
        """Store ``size`` if it is the next revision, then apply the stored one. Of two racing calls, one is stored."""


@runtime_checkable
class ReportsCapacity(Protocol):
    """A backend on which ``num_nodes="auto"`` and the capacity sensor work."""

    def worker_resources(self, spec: JobSpec) -> WorkerResources:
        """What one of the job's workers takes here."""

    async def capacity(self, need: WorkerResources) -> Capacity:
        """How many such workers would be placed now."""


@runtime_checkable
class HasQuota(Protocol):
    """A backend that can tell before a submit that a job would only wait. A task with other places then goes on."""

    async def lacking_quota(self, spec: JobSpec) -> str | None:
        """Which quota has too little left for the job. None if none has, or if that is not known."""


@runtime_checkable
class Preemptible(Protocol):
    """A backend whose jobs can end as ``PREEMPTED``. A task submits such a job again, unless it has been vetoed."""

    async def veto_resubmit(self, ref: JobRef, stop: Stop) -> None:
        """Store a cancel with a job that has already ended."""

    async def resubmit_veto(self, ref: JobRef) -> Stop | None:
        """The cancel that is stored with the job, if any."""


@runtime_checkable
class ReleasesJobs(Protocol):
    async def release(self, ref: JobRef) -> None:
        """Clean up after a finished job. Its task has read everything that it needs."""


@runtime_checkable
class StartsClusters(Protocol):
    def with_cluster_nodes(self, spec: JobSpec, definition: FrameworkDefinition) -> JobSpec:
        """Give a job whose framework runs on a cluster of its own kind, as Ray does, the roles of that cluster."""


@runtime_checkable
class SharesGpus(Protocol):
    async def has_unrequested_gpus(self, spec: JobSpec) -> bool:
        """Whether this job, which asks for no GPUs, may still get some, so that its GPU hours are not known."""


@runtime_checkable
class HasAddress(Protocol):
    async def address(self) -> str:
        """Where the connection points now. If that has changed, a missing job may still be running elsewhere."""


@runtime_checkable
class LimitsNames(Protocol):
    def longest_name(self, spec: JobSpec) -> int | None:
        """How many characters this job's name can have, if that may be fewer than usual."""


class ClusterSize(NamedTuple):
    min_nodes: int
    max_nodes: int
    nodes: int
    description: str


@runtime_checkable
class ScalesClusters(Protocol):
    """A backend with named clusters whose range of nodes can be set."""

    async def cluster_size(self, name: str) -> ClusterSize: ...

    async def set_cluster_size(self, name: str, min_nodes: int, max_nodes: int) -> None: ...


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "note", "failed"]
    detail: str
    only_to_submit: bool = False
    """It is about a package that only submitting needs, which an API server may well lack."""


@runtime_checkable
class RunsDiagnostics(Protocol):
    async def diagnose(self) -> list[Finding]:
        """Further checks for ``airflow distjob doctor`` and the Test button, on a connection that answers."""
