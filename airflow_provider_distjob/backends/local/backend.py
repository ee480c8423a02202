"""The local backend. All that it knows of a job is in the job's folder, so any process can pick it up."""

import asyncio
import contextlib
import errno
import os
import socket
import sys
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from airflow.sdk import conf

from airflow_provider_distjob.backends.api import Backend, Capacity, Finding, OutOfReachError, Placement, Submission
from airflow_provider_distjob.backends.capacity import requested_resources
from airflow_provider_distjob.backends.local import capacity, diagnostics, validation
from airflow_provider_distjob.backends.local.gpus import allocate_gpus, visible_gpus
from airflow_provider_distjob.backends.local.launch import LocalRequest, launch, render
from airflow_provider_distjob.backends.local.root_folder import RootFolder
from airflow_provider_distjob.backends.log_chunks import TAIL_BYTES, LogChunk, batches, whole_lines
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree, owner_mark
from airflow_provider_distjob.runtime.protocol import job_folder
from airflow_provider_distjob.runtime.protocol.job_folder import JobFolder, read_json, write_json
from airflow_provider_distjob.runtime.supervisor.base import SUPERVISED_LIMITS
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, readable_refs
from airflow_provider_distjob.spec.size import ElasticState, WorkerResources
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

_T = TypeVar("_T")
_DAY = 24 * 60 * 60


def create(conn_id: str | None, extras: Mapping[str, Any]) -> Backend:
    airflow_home = os.environ.get("AIRFLOW_HOME", "~/airflow")
    root = extras.get("root") or conf.get("distjob", "local_root", fallback="") or f"{airflow_home}/distjob"
    return LocalBackend(Path(root).expanduser().absolute(), extras.get("python") or sys.executable)


def _retention() -> float:
    """This is read only on a submit, so that a bad value never keeps a job from being watched or stopped."""
    days = conf.get("distjob", "local_retention_days", fallback="7")
    with contextlib.suppress(ValueError):
        if float(days) >= 0:
            return float(days) * _DAY
    raise InvalidJobError(
        f"[distjob] local_retention_days is {days!r}. Give a number of days from 0 up, or inf to keep every job."
    )


class LocalBackend(Backend[LocalRequest]):
    name = "local"
    title = "this machine"
    capabilities = frozenset(Capability)
    sets_up_nodes = True
    runs_on_worker = True
    enforces = SUPERVISED_LIMITS
    polling = Polling(shortest=0.02, longest=0.5, share_of_age=1 / 100, polls_per_second=100)

    def __init__(self, root: Path, python: str) -> None:
        self._root = root
        self._python = python

    async def check(self, spec: JobSpec, *, offline: bool = False) -> Placement:
        notes = await _off_loop(validation.check, spec, self._interpreter(spec))
        return Placement({"host": socket.gethostname(), "root": str(self._root)}, notes)

    async def render(self, submission: Submission) -> LocalRequest:
        return await _off_loop(render, _root_of(submission.ref), submission, self._interpreter(submission.spec))

    async def submit(self, request: LocalRequest) -> None:
        root = _root_of(request.submission.ref)
        await _off_loop(root.prune, _retention())
        await _off_loop(launch, root, request)

    async def status(self, ref: JobRef) -> BackendStatus:
        return await _off_loop(_read_status, ref)

    async def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        folder, offset, began = _folder(ref), int(cursor or 0), time.monotonic()
        yield LogChunk([], cursor)
        while True:
            lines, has_ended = await _off_loop(_read_lines, folder, replica, offset)
            for batch in batches(lines):
                offset += sum(map(len, batch))
                yield LogChunk(batch, str(offset))
            if not lines:
                if has_ended:
                    return
                await asyncio.sleep(self.polling.pause(began))

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        return await _off_loop(_read_tail, _folder(ref).log(replica))

    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        if not (await self.status(ref)).state.is_finished:
            await _off_loop(_request_stop, _folder(ref), stop.to_dict())

    async def capacity(self, need: WorkerResources) -> Capacity:
        machine = await _off_loop(capacity.this_machine, RootFolder(self._root))
        return Capacity.on([machine], need)

    def worker_resources(self, spec: JobSpec) -> WorkerResources:
        cpus = capacity.cpus_of(spec.worker_role)
        return requested_resources(spec).model_copy(update={"cpus": cpus, "node_selectors": {}})

    def why_not_resizable(self, spec: JobSpec) -> str | None:
        if spec.uses_ssh and spec.master_role.gpu_count:
            return "on this machine its launcher holds all of its GPUs from the start"
        return None

    async def resize(self, ref: JobRef, size: ElasticState) -> None:
        path = _folder(ref).size_revision(size.revision)
        if not await _off_loop(path.exists):
            await _off_loop(lambda: write_json(path, size.to_dict(), only_if_new=True))

    async def list_jobs(self, name: str | None = None, location: Mapping[str, str] | None = None) -> list[JobRef]:
        return await _off_loop(_jobs, RootFolder(self._root))

    async def describe(self) -> str:
        await _off_loop(RootFolder(self._root).create)
        gpus = await _off_loop(visible_gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))
        return f"{socket.gethostname()}, with {os.cpu_count()} CPUs and {len(gpus)} GPUs; jobs are kept in {self._root}"

    async def has_unrequested_gpus(self, spec: JobSpec) -> bool:
        return bool((await _off_loop(allocate_gpus, spec)).devices)

    async def diagnose(self) -> list[Finding]:
        return [await asyncio.to_thread(diagnostics.interpreter, self._python)]

    def _interpreter(self, spec: JobSpec) -> str:
        python = os.path.expanduser(spec.python or self._python)
        return str(spec.base_folder / python) if os.sep in python else python


async def _off_loop(action: Callable[..., _T], *args: Any) -> _T:
    try:
        return await asyncio.to_thread(action, *args)
    except PermissionError as error:
        raise OutOfReachError(f"This account may not use the job's files: {error}") from None
    except OSError as error:
        raise BackendError(f"The job's files on this machine cannot be used: {error}") from None


def _root_of(ref: JobRef) -> RootFolder:
    return RootFolder(Path(ref.location["root"]))


def _folder(ref: JobRef) -> JobFolder:
    return _root_of(ref).job(ref.submission)


def _read_status(ref: JobRef) -> BackendStatus:
    folder = _folder(ref)
    # Check the lock before the status, because a supervisor writes its final status before it releases the lock.
    alive, saved = folder.is_alive(), read_json(folder.status)
    if saved:
        check_version("local job folder", saved["version"], job_folder.VERSION)
        # The supervisor may not have seen the newest revision of the size yet.
        size = (saved.get("elastic") or {}).get("size")
        while size and (size := read_json(folder.size_revision(size["revision"] + 1))):
            saved["elastic"] = {"size": size}
    status = BackendStatus.from_status_file(saved) if saved else BackendStatus(state=JobState.QUEUED)
    if alive or status.state.is_finished:
        return status
    # The host name is checked last, because a laptop's name changes with its network and containers share folders.
    if ref.location["host"] != socket.gethostname():
        raise OutOfReachError(
            f"{ref.submission} was started on the host {ref.location['host']}, and this is {socket.gethostname()}. "
            "A local job can be followed and stopped only where it runs: keep the task's worker and the triggerer "
            "on one machine, or set conn_id to a cluster."
        )
    if not saved or not folder.exists():
        return BackendStatus(state=JobState.MISSING)
    ProcessTree(owner_mark(ref.nonce)).kill()
    reason = (
        f"its supervisor (process {saved['pid']}) died, so its ranks were ended. "
        f"It was killed or the machine restarted; anything that it said is in {folder.supervisor_log}"
    )
    return status.model_copy(update={"state": JobState.FAILED, "reason": reason})


def _read_lines(folder: JobFolder, replica: str, offset: int) -> tuple[list[bytes], bool]:
    """The whole lines at ``offset``, and whether the job had ended before they were read."""
    has_ended = not folder.is_alive()
    try:
        with folder.log(replica).open("rb") as file:
            file.seek(offset)
            data = file.read(TAIL_BYTES)
    except FileNotFoundError:
        return [], has_ended
    return whole_lines(data, more_follows=len(data) == TAIL_BYTES, has_ended=has_ended), has_ended


def _read_tail(path: Path) -> list[bytes]:
    try:
        with path.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
            return file.read(TAIL_BYTES).splitlines(keepends=True)[1 if start else 0 :]
    except FileNotFoundError:
        return []


def _request_stop(folder: JobFolder, request: dict[str, Any]) -> None:
    try:
        if not folder.stop_request.exists():
            write_json(folder.stop_request, request)
    except OSError as error:
        # A full disk must not keep a job alive, and an empty file needs no space.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        folder.stop_request.touch()


def _jobs(root: RootFolder) -> list[JobRef]:
    found = []
    for folder in root.jobs():
        saved, status = read_json(folder.ref), read_json(folder.status)
        if saved and status:
            found.append((status["submitted_at"], saved["ref"]))
    return readable_refs(sorted(found, key=lambda pair: -pair[0]), lambda pair: JobRef.from_dict(pair[1]))
