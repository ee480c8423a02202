"""Stops the jobs that were left behind, for the orphan sweeper and for ``gc``.

Usage: ``python -m airflow_provider_distjob._airflow.orphans JOBS ENDED``. It reads a JSON list of job references from
the first file, and adds a line to the second with the name of each that needs nothing more.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TextIO

from sqlalchemy.orm import configure_mappers

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle import generations
from airflow_provider_distjob.lifecycle.connections import open_backend_of
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.submission.controller import JobController
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState

STOP_SECONDS = 30
"""A job that takes longer to stop has been told to, and is cleaned up after a later sweep."""


def use_metadata_database() -> None:
    """Otherwise connections and Variables are not looked up in the database."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"


class StopProcess:
    """Runs this module for some jobs. Nothing waits for it, so a backend that hangs holds up no other job's stop."""

    def __init__(self, refs: Sequence[JobRef]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="distjob-orphans-"))
        jobs, self._ended = self._folder / "jobs.json", self._folder / "ended.txt"
        jobs.write_text(json.dumps([ref.to_dict() for ref in refs]))
        self._ended.touch()
        self._deadline = time.monotonic() + 2 * STOP_SECONDS
        # With no pipe and close_fds=False this is a posix_spawn. A worker that the executor forks at the same moment
        # would inherit a pipe, and keep it open.
        self._process = subprocess.Popen([sys.executable, "-m", __name__, jobs, self._ended], close_fds=False)

    def poll(self) -> Collection[str] | None:
        """None while it runs. After that, once, the names of the jobs that need nothing more."""
        if self._process.poll() is None:
            if time.monotonic() < self._deadline:
                return None
            self._process.kill()
            self._process.wait()
        try:
            return set(self._ended.read_text().split())
        except OSError:
            return ()
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


async def stop_orphan(task: database.TaskOfJob, services: Services) -> JobState | None:
    """Gives the state in which the job has ended, if there was anything left to do."""
    controller = JobController(task.record, task.store, services)
    await controller.clean_up(task.status)
    if controller.seen and controller.seen.obstacle:
        raise BackendError(controller.seen.problem)
    return controller.seen.state if controller.seen else None


async def _stop_and_report(task: database.TaskOfJob, services: Services) -> None:
    ref, state = task.record.ref, task.record.outcome
    if not task.record.has_finished:
        async with open_backend_of(ref, services) as backend:
            ref, status = await generations.newest(backend, ref)
        state = status.state
    if not task.store.has_row:
        # Most jobs with no record any more have been replaced in good order, and one may have a later generation.
        if state is None or state.is_finished:
            return
        task = task._replace(record=task.record.with_changes(ref=ref))
    if (ended := await stop_orphan(task, services)) is None:
        return
    if state and (state.is_finished or state is JobState.STOPPING):
        services.log.info("%s needed only to be cleaned up (%s).", ref.submission, ended)
    else:
        services.log.info("%s, which its task left behind, has ended (%s).", ref.submission, ended)


async def stop_if_still_orphan(ref: JobRef, services: Services) -> bool:
    """False if it is worth trying again."""
    try:
        async with asyncio.timeout(STOP_SECONDS):
            if task := await asyncio.to_thread(database.task_of_job, ref, was_seen_here=True):
                await _stop_and_report(task, services)
        return True
    except TimeoutError:
        services.log.warning("%s, which its task left behind, has not been seen to end yet.", ref.submission)
    except DistJobError as error:
        services.log.warning("%s, which its task left behind, is left as it is for now. %s", ref.submission, error)
    except Exception:
        services.log.exception("%s, which its task left behind, could not be stopped.", ref.submission)
    return False


async def _stop_all(refs: list[JobRef], ended: TextIO) -> None:
    async def stop(ref: JobRef) -> None:
        if await stop_if_still_orphan(ref, services):
            print(ref.name, file=ended, flush=True)

    services = AirflowServices(logging.getLogger("airflow_provider_distjob.orphans"))
    await asyncio.gather(*map(stop, refs))


def main(jobs_file: Path, ended_file: Path) -> None:
    use_metadata_database()
    # Airflow imports its models at the first query, and two threads that both do so can deadlock.
    configure_mappers()
    refs = [JobRef.from_dict(one) for one in json.loads(jobs_file.read_text())]
    with ended_file.open("a") as ended:
        asyncio.run(_stop_all(refs, ended))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
