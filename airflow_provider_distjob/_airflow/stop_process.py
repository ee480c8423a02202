"""The process in which the orphan sweeper stops jobs.

Its imports take seconds of CPU time, and minutes on a starved machine. So it is started at the first need, and serves
every request for a while. A request is the file ``N.jobs``, with the jobs' references. The answer is ``N.ended``, with
the names of those that need nothing more. A pipe would not do: a worker that the executor forks would inherit it, and
keep it open.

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

_LIFE_SECONDS = 5 * 60
"""After this it is ended as soon as it has nothing to do."""
_STUCK_SECONDS = 5 * 60
"""Each stop has a far shorter limit of its own, so this is reached only if the whole process is stuck."""
_POLL_SECONDS = 0.5
_THREADS = 32
"""A backend that hangs can keep a thread after its stop has been given up."""


class Attempt:
    """A request to stop some jobs. Nothing waits for it, so a backend that hangs holds up no other job's stop."""

    def __init__(self, process: subprocess.Popen[bytes], answer: Path) -> None:
        self._process = process
        self._answer = answer
        self._deadline = time.monotonic() + _STUCK_SECONDS

    def poll(self) -> Collection[str] | None:
        """None while it is under way. After that, once, the names of the jobs that need nothing more."""
        if answer := read_json(self._answer):
            self._answer.unlink()
            return set(answer["ended"])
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

    def request(self, refs: Sequence[JobRef]) -> Attempt:
        if not (self._process and self._process.poll() is None and self._folder and self._folder.is_dir()):
            self.close()
            self._folder, self._started_at = Path(tempfile.mkdtemp(prefix="distjob-orphans-")), time.monotonic()
            # With close_fds=False this is a posix_spawn, which is safe in a thread.
            command = [sys.executable, "-m", __name__, str(self._folder), str(os.getpid())]
            self._process = subprocess.Popen(command, close_fds=False)
        request = self._folder / f"{next(self._numbers)}.jobs"
        write_json(request, {"jobs": [ref.to_dict() for ref in refs]})
        return Attempt(self._process, request.with_suffix(".ended"))

    def close_if_old(self) -> None:
        if time.monotonic() - self._started_at > _LIFE_SECONDS:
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
        refs = [JobRef.from_dict(one) for one in (read_json(request) or {})["jobs"]]
        request.unlink()
        yield refs, request.with_suffix(".ended")


async def _answer(refs: list[JobRef], answer: Path) -> None:
    services = AirflowServices(log)
    results = await asyncio.gather(*(stop_if_still_orphan(ref, services) for ref in refs))
    write_json(answer, {"ended": [ref.name for ref, has_ended in zip(refs, results, strict=True) if has_ended]})


async def _serve(folder: Path, parent: int) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    async with asyncio.TaskGroup() as answering:
        while os.getppid() == parent:
            for refs, answer in _take_requests(folder):
                answering.create_task(_answer(refs, answer))
            await asyncio.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    # A usual exit would wait for threads that hang, and nobody is left to kill this process.
    os._exit(0)


if __name__ == "__main__":
    use_metadata_database()
    # Airflow imports its models at the first query, and two threads that both do so can deadlock.
    configure_mappers()
    asyncio.run(_serve(Path(sys.argv[1]), int(sys.argv[2])))
