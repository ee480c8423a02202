"""Stops orphans, the jobs whose task will not run again, for the orphan sweeper and for ``gc``."""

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
"""How long to wait for a job to stop. A slower job keeps stopping, and a later sweep cleans it up."""


def use_metadata_database() -> None:
    """Make the task SDK look up connections and Variables in the database, as Airflow's own services do."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"


async def stop_orphan(task: database.OwningTask, services: Services) -> JobState | None:
    """Stop and clean up the job. Returns its final state, or None if there was nothing to do."""
    controller = JobController(task.record, task.store, services)
    await controller.clean_up(task.status)
    if controller.seen and controller.seen.obstacle:
        raise BackendError(controller.seen.problem)
    return controller.seen.state if controller.seen else None


async def _stop_and_report(task: database.OwningTask, services: Services) -> None:
    ref, state = task.record.ref, task.record.outcome
    if task.record.may_be_live:
        async with open_backend_of(ref, services) as backend:
            ref, status = await generations.newest(backend, ref)
        state = status.state
    if not task.store.has_row:
        # A job without a record has usually been replaced and has ended. If not, stop its newest generation.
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
    """Check the task once more, and stop the job. Returns False if this should be tried again later."""
    try:
        async with asyncio.timeout(STOP_SECONDS):
            if task := await asyncio.to_thread(database.find_owning_task, ref, was_seen_here=True):
                await _stop_and_report(task, services)
        return True
    except TimeoutError:
        services.log.warning("%s, which its task left behind, has not been seen to end yet.", ref.submission)
    except DistJobError as error:
        services.log.warning("%s, which its task left behind, is left as it is for now. %s", ref.submission, error)
    except Exception:
        services.log.exception("%s, which its task left behind, could not be stopped.", ref.submission)
    return False
