"""The process in which the orphan sweeper stops jobs.

Importing the backends takes seconds of CPU time, and minutes on an overloaded machine, so the process is started on
demand and reused for a while. A request is the file ``N.jobs``, with job references. The response is ``N.ended``, with
the names of the jobs that are done. Files are used because a forked executor worker would inherit a pipe and keep it
open.

Usage: ``python -m airflow_provider_distjob._airflow.stop_process FOLDER PARENT_PID``
"""

import asyncio
import itertools
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy.orm import configure_mappers

from airflow_provider_distjob._airflow.orphans import stop_if_still_orphan, use_metadata_database
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.runtime.protocol.job_folder import read_json, write_json
from airflow_provider_distjob.spec.ref import JobRef

log = logging.getLogger("airflow_provider_distjob.orphans")

_MAX_AGE_SECONDS = 5 * 60
"""After this long, the process is ended as soon as it is idle."""
_STUCK_SECONDS = 5 * 60
"""Each stop has a much shorter timeout, so this is reached only if the whole process is stuck."""
_POLL_SECONDS = 0.5
_THREADS = 32
"""The pool is large because a hung backend can hold a thread even after its stop has timed out."""


class StopAttempt:
    """A request in flight. The sweeper polls instead of waiting, so that a hung backend delays no other request."""

    def __init__(self, process: subprocess.Popen[bytes], response: Path) -> None:
        self._process = process
        self._response = response
        self._deadline = time.monotonic() + _STUCK_SECONDS

    def poll(self) -> Collection[str] | None:
        """The names of the jobs that are done, or None while in flight. The result can be read only once."""
        if response := read_json(self._response):
            self._response.unlink()
            return set(response["ended"])
        if self._process.poll() is None:
            if time.monotonic() < self._deadline:
                return None
            self._process.kill()
            self._process.wait()
        log.warning("The process that stops orphans has died or was stuck. Its jobs will be tried again.")
        return ()


class StopProcess:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._folder: Path | None = None
        self._started_at = 0.0
        self._numbers = itertools.count()

    def request(self, refs: Sequence[JobRef]) -> StopAttempt:
        if not (self._process and self._process.poll() is None and self._folder and self._folder.is_dir()):
            self.close()
            self._folder, self._started_at = Path(tempfile.mkdtemp(prefix="distjob-orphans-")), time.monotonic()
            # With close_fds=False this is a posix_spawn, which is safe in a thread.
            command = [sys.executable, "-m", __name__, str(self._folder), str(os.getpid())]
            self._process = subprocess.Popen(command, close_fds=False)
        request = self._folder / f"{next(self._numbers)}.jobs"
        write_json(request, {"jobs": [ref.to_dict() for ref in refs]})
        return StopAttempt(self._process, request.with_suffix(".ended"))

    def close_if_old(self) -> None:
        if time.monotonic() - self._started_at > _MAX_AGE_SECONDS:
            self.close()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process = self._folder = None


def _take_requests(folder: Path) -> Iterator[tuple[list[JobRef], Path]]:
    for request in folder.glob("*.jobs"):
        refs = [JobRef.from_dict(job) for job in (read_json(request) or {})["jobs"]]
        request.unlink()
        yield refs, request.with_suffix(".ended")


async def _respond(refs: list[JobRef], response: Path) -> None:
    services = AirflowServices(log)
    results = await asyncio.gather(*(stop_if_still_orphan(ref, services) for ref in refs))
    write_json(response, {"ended": [ref.name for ref, has_ended in zip(refs, results, strict=True) if has_ended]})


async def _serve(folder: Path, parent: int) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    async with asyncio.TaskGroup() as handlers:
        while os.getppid() == parent:
            for refs, response in _take_requests(folder):
                handlers.create_task(_respond(refs, response))
            await asyncio.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    # A normal exit would wait for hung threads, and the parent that would kill this process is gone.
    os._exit(0)


if __name__ == "__main__":
    use_metadata_database()
    # Airflow imports its models at the first query, and two threads that both do so can deadlock.
    configure_mappers()
    asyncio.run(_serve(Path(sys.argv[1]), int(sys.argv[2])))
