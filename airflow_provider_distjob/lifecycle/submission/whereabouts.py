"""What a task says of its job that may move: through Airflow's API inside a task, and else in its record."""

from airflow_provider_distjob.lifecycle.services import ENDED_TASK_STATES, Services, TaskKey, TryEndedError, Whereabouts
from airflow_provider_distjob.lifecycle.submission.machine import is_abandoned
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import TaskStatus
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_REF, JOB_SUMMARY
from airflow_provider_distjob.spec.ref import JobRef


async def read_whereabouts(ref: JobRef, services: Services) -> Whereabouts:
    if ref.owner is None:
        return Whereabouts()
    task = TaskKey.model_validate(ref.owner.task_key)
    try:
        # The state comes first, so that the reference of a task that has ended is its last.
        state = await services.task_state(task, if_absent="removed")
        saved = await services.pull_xcom(task, JOB_REF)
        has_verdict = state == "up_for_retry" and await services.pull_xcom(task, JOB_SUMMARY)
    except TryEndedError:
        return Whereabouts()
    job = JobRef.from_dict(saved) if saved else None
    if job and job.name != ref.name:
        return Whereabouts()
    return Whereabouts(job, may_be_resubmitted=state not in ENDED_TASK_STATES and not has_verdict)


def whereabouts_in(record: TaskRecord, task: TaskStatus, ref: JobRef) -> Whereabouts:
    if record.ref.name != ref.name:
        return Whereabouts()
    is_sent = record.phase not in (Phase.SEARCHING, Phase.SUBMITTING)
    return Whereabouts(
        job=record.ref if is_sent else None,
        may_be_resubmitted=not record.has_finished and not is_abandoned(record, task),
        is_leaving=record.phase is Phase.WITHDRAWING or not is_sent,
    )
