"""Stops the jobs that were left behind, for the orphan sweeper and for ``gc``."""

import asyncio
import os

from airflow_provider_distjob._airflow import database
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
