"""Carries out the actions that end a job. The task's own try and the clean-up of orphans share them."""

from dataclasses import replace

from airflow_provider_distjob.backends.api import OutOfReachError, ReleasesJobs
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.connections import OpenBackends
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import Phase, RecordStore, TaskRecord
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, JobState, Stop


class JobController:
    """Each action is safe to repeat, since the process can die between any two of its effects."""

    def __init__(self, record: TaskRecord | None, store: RecordStore, services: Services) -> None:
        self.record = record
        self.seen: states.Observation | None = None
        self._record_store = store
        self._services = services
        self._log = services.log
        self._backends = OpenBackends(services)

    async def clean_up(self, task: states.TaskStatus) -> None:
        """Stop and release the job if its task will not come back for it. Afterwards ``seen`` has any obstacle."""
        async with self._backends:
            while record := self.record:
                match next_action(record, task, self.seen):
                    case states.StopJob(stop):
                        await self._stop(record, stop)
                    case states.SaveOutcome():
                        await self._save_outcome(record)
                    case states.Release():
                        await self._release(record)
                    case _:
                        return

    async def _stop(self, record: TaskRecord, stop: Stop) -> None:
        try:
            backend = await self._backends.of(record.ref)
            self._log.info("Making sure that %s has ended: %s.", record.ref.submission, stop.reason)
            status = await actions.stop_and_wait(backend, record.ref, stop, self._log)
            # The job may have been preempted before the stop arrived, and then the veto is still needed.
            veto = self.seen.veto if self.seen else None
            # The backend's reason can quote the job's output, and no secrets have been looked up to mask it.
            view = JobTabView.of(status.model_copy(update={"reason": ""}))
            self.seen = replace(await self._observation(record, status.state), limit=status.limit, veto=veto, view=view)
        except OutOfReachError as error:
            self.seen = states.Observation(obstacle=states.Obstacle.OUT_OF_REACH, problem=str(error))

    async def _observation(self, record: TaskRecord, state: JobState) -> states.Observation:
        """Raises ``OutOfReachError`` if the job is missing because the connection now points elsewhere."""
        ref = record.ref
        if state is JobState.MISSING:
            now = await actions.address_of(await self._backends.of(ref), self._log)
            if record.address not in (None, now):
                raise OutOfReachError(
                    f"{ref.submission} was submitted to {record.address}, and the connection {ref.conn_id} now points "
                    f"to {now}, which has no such job. Point it back."
                )
        return states.Observation(state=state)

    async def _save_outcome(self, record: TaskRecord, **changes: object) -> None:
        seen = self.seen or states.Observation()
        if record.phase is Phase.SEARCHING:
            # No place has anything to clean up, and the reference may name one that is down.
            outcome = seen.state if seen.verdict else JobState.CANCELLED
            await self._save(record.with_changes(phase=Phase.RELEASED, outcome=outcome))
            return
        if record.failover and _may_have_run(record, seen):
            changes["failover"] = record.failover.with_changes(ran_at=record.failover.place)
        if record.ref.generation and record.phase is not Phase.SUBMITTED:
            await self._release_job(record.ref.previous_generation())
        await self._save(record.with_changes(phase=Phase.FINISHED, outcome=seen.state, last_view=seen.view, **changes))

    async def _release(self, record: TaskRecord) -> None:
        await self._release_job(record.ref)
        await self._save(record.with_changes(phase=Phase.RELEASED))

    async def _release_job(self, ref: JobRef) -> None:
        try:
            if isinstance(backend := await self._backends.of(ref), ReleasesJobs):
                await backend.release(ref)
        except BackendError as error:
            self._log.warning("%s could not be cleaned up, and is left to expire. %s", ref.submission, error)

    async def _save(self, record: TaskRecord) -> None:
        # Update the copy in memory first, because a save that raises may still have been stored.
        self.record = record
        await retry_transient(lambda: self._record_store.save(record), self._log, "save the task's state")


def _may_have_run(record: TaskRecord, seen: states.Observation) -> bool:
    """A backend may forget that a job has run once its pods are gone, so only a clear sign that it has not counts."""
    if seen.has_run:
        return True
    if seen.state is JobState.MISSING and record.phase in (Phase.SUBMITTING, Phase.WITHDRAWING):
        return False
    has_failed_to_start = seen.verdict and seen.state is JobState.FAILED and not seen.verdict.summary.get("run_seconds")
    return not has_failed_to_start and seen.limit not in ("queue_timeout", "startup_timeout", FAILOVER_LIMIT)
