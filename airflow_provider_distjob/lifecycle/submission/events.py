"""How much a trigger's event is believed. It is a hint to look, since Airflow can deliver it to the wrong task.

Airflow matches an event to a task by the trigger's id alone, and a database may give a deleted trigger's id to a new
one. A task that is cleared as it resumes also keeps its event for the next try.
"""

from typing import ClassVar

from airflow_provider_distjob.lifecycle.services import AirflowUnavailableError, Services, TaskKey, TryEndedError
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_TRY
from airflow_provider_distjob.spec.base import Stored, Timestamp
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState


class DeferredTry(Stored):
    """The XCom ``job_try``: the try that deferred last. Only workers write it, so triggers can trust it."""

    described_as: ClassVar[str] = "deferred try"

    try_id: str
    started_at: Timestamp


async def has_moved_on(task: TaskKey, try_id: str, services: Services) -> bool:
    """True if the task no longer waits for this try's trigger, so that its event could only reach the wrong task."""
    try:
        if await services.task_state(task) != "deferred":
            return True
        deferred = await services.pull_xcom(task, JOB_TRY)
    except (TryEndedError, AirflowUnavailableError):
        # In doubt, hold the event back. That costs only a short delay.
        return True
    return bool(deferred) and deferred.get("try_id") != try_id


def is_about(event: Verdict, try_id: str, ref: JobRef) -> bool:
    """True if the event is for this try and job. The first release's events name no try, but job names are unique."""
    return event.try_id in ("", try_id) and event.job is not None and event.job.submission == ref.submission


def is_confirmed(event: Verdict, state: JobState | None) -> bool:
    """True if the backend's present state agrees with an event of this try about this job.

    A backend forgets how a job failed once its pods are gone, and some jobs can be stopped only by deleting them. So
    the trigger, which saw it happen, may say how the job ended, but never that it ended or succeeded when it did not.
    """
    if state is None or event.state in (None, JobState.MISSING) or not state.is_finished:
        return False
    if state is JobState.MISSING:
        return True
    return event.has_finished and (state is JobState.SUCCEEDED) == (event.state is JobState.SUCCEEDED)
