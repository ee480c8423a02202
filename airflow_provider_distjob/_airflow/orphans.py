"""Stops the jobs that were left behind, for the orphan sweeper and for ``gc``.

Usage: ``python -m airflow_provider_distjob._airflow.orphans JOBS ENDED``. It reads a JSON list of job references from
the first file, and writes to the second the names of those that need nothing more.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
from pathlib import Path

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.submission.controller import JobController
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState

STOP_SECONDS = 30
"""A job that takes longer to stop has been told to, and is cleaned up after a later sweep."""


def use_metadata_database() -> None:
    """Otherwise connections and Variables are not looked up in the database."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"


async def stop_orphan(task: database.TaskOfJob, services: Services) -> JobState | None:
    """Gives the state in which the job has ended, if there was anything left to do."""
    controller = JobController(task.record, task.store, services)
    await controller.clean_up(task.status)
    if controller.seen and controller.seen.obstacle:
        raise BackendError(controller.seen.problem)
    return controller.seen.state if controller.seen else None


async def stop_if_still_orphan(ref: JobRef, services: Services) -> bool:
    """False if it is worth trying again."""
    try:
        if task := await asyncio.to_thread(database.task_of_job, ref, was_seen_here=True):
            state = await asyncio.wait_for(stop_orphan(task, services), STOP_SECONDS)
            services.log.info("%s, which its task left behind, has ended (%s).", ref.submission, state or "earlier")
        return True
    except TimeoutError:
        services.log.warning("%s, which its task left behind, has not been seen to end yet.", ref.submission)
    except DistJobError as error:
        services.log.warning("%s, which its task left behind, is left as it is for now. %s", ref.submission, error)
    except Exception:
        services.log.exception("%s, which its task left behind, could not be stopped.", ref.submission)
    return False


async def _stop_all(refs: list[JobRef]) -> list[str]:
    services = AirflowServices(logging.getLogger("airflow_provider_distjob.orphans"))
    outcomes = await asyncio.gather(*(stop_if_still_orphan(ref, services) for ref in refs))
    return [ref.name for ref, is_done in zip(refs, outcomes, strict=True) if is_done]


def main(jobs_file: Path, ended_file: Path) -> None:
    use_metadata_database()
    refs = [JobRef.from_dict(one) for one in json.loads(jobs_file.read_text())]
    with asyncio.Runner() as runner:
        # Written before the loop is closed, which waits for any thread that hangs in a login.
        ended_file.write_text(json.dumps(runner.run(_stop_all(refs))))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
