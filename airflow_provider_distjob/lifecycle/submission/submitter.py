"""Carries out the actions that name a task's job, find it a place and send it there."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pendulum

from airflow_provider_distjob.backends.api import Submission, TransientBackendError
from airflow_provider_distjob.backends.logger import SilentLogger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.accounting import TimeUsed
from airflow_provider_distjob.lifecycle.connections import retry_lookup
from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.resize.initial_size import with_previous_size, with_size_from_last_place
from airflow_provider_distjob.lifecycle.services import Services, TaskKey
from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.controller import JobController
from airflow_provider_distjob.lifecycle.submission.failover import Departure, Failover, Visit, place_name
from airflow_provider_distjob.lifecycle.submission.places import (
    CheckedJob,
    Place,
    PlaceChecker,
    PlaceUnavailableError,
    naming_entry,
)
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord, TaskStore
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, Observation
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.lifecycle.watch.progress_store import save_places, start_progress
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_REF
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import Owner
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, JobState


@dataclass(frozen=True)
class JobRequest:
    """What a task asks for."""

    task: TaskKey
    started_at: pendulum.DateTime
    places: Sequence[Place]
    log_ranks: tuple[int, ...] | None = None
    max_preemptions: int = 3
    wait: bool = True


class JobSubmitter(JobController):
    def __init__(self, request: JobRequest, current: CurrentTry, store: TaskStore, services: Services) -> None:
        super().__init__(None, store, services)
        self._request = request
        self._try = current
        self._checker = PlaceChecker(request.places, self._backends, services)
        self._spec: JobSpec | None = None
        self._event: Verdict | None = None

    def _place_of(self, record: TaskRecord) -> Place:
        """The entry of ``conn_id`` that the job is at. If an edit of the DAG has removed it, the first stands in."""
        places = self._request.places
        if record.failover and record.failover.conn_ids == self._try.conn_ids:
            return places[record.failover.place]
        return next((place for place in places if place.conn_id == record.ref.conn_id), places[0])

    async def _name_job(self, previous: TaskRecord | None, action: states.NameJob) -> None:
        request, current = self._request, self._try
        jobs_named = previous.jobs_named + 1 if previous else 1
        seed, kept = f"{current.id} {jobs_named}", previous if action.keeps_checkpoints else None
        timeout = request.places[0].limits.execution_timeout if request.wait else None
        ref_fields: dict[str, Any] = {
            "owner": Owner(**request.task.to_dict(), try_id=current.id, max_tries=current.max_tries),
            "detached": not request.wait,
            "max_generation": request.max_preemptions if request.wait else 0,
        }
        if len(request.places) == 1:
            jobs, failover = [await self._checker.check(0, seed, self._log, **ref_fields)], None
        else:
            self._log.info("Checking the places to try, in order: %s.", ", ".join(map(place_name, current.conn_ids)))
            jobs = await self._checker.check_all(seed, may_move=request.wait, **ref_fields)
            failover = await self._new_failover(kept, jobs, is_retry=action.is_retry)
        if not request.wait:
            self._check_detached(jobs)
        left_behind = previous.ref if previous and previous.phase is not Phase.RELEASED else None
        if left_behind and self.seen:
            name, problem = left_behind.submission, self.seen.problem
            self._log.warning("%s cannot be stopped from here; if it still runs, stop it. %s", name, problem)
        job = jobs[0]
        record = TaskRecord(
            # The job keeps its name wherever it goes, so the name must be short enough for every place.
            ref=job.ref.model_copy(update={"name": min((one.ref.name for one in jobs), key=len)}),
            phase=Phase.SEARCHING if failover else Phase.SUBMITTING,
            try_id=current.id,
            max_tries=current.max_tries,
            address=job.address,
            runs_on_worker=job.backend.runs_on_worker,
            jobs_named=jobs_named,
            workers=job.spec.workers,
            size=None if failover else job.spec.size,
            left_behind=left_behind,
            checkpoint_key=kept.checkpoint_key if kept else actions.checkpoint_key(request.task, seed),
            deadline=request.started_at + pendulum.duration(seconds=timeout) if timeout else None,
            failover=failover,
            earlier_time=TimeUsed(until=failover.waiting_since.timestamp()) if failover else None,
            run_tokens=kept.runs_to_continue if kept else (),
        )
        self._spec, self._event, self.seen = job.spec, None, Observation(state=JobState.MISSING)
        await self._claim(record)

    def _check_detached(self, jobs: Sequence[CheckedJob]) -> None:
        places, worker = self._request.places, self._try.ephemeral_worker
        if worker and any(job.backend.runs_on_worker for job in jobs):
            raise InvalidJobError(
                f"wait_for_completion is False, but this task runs in {worker}, which is removed "
                "when the task ends, and a local job would be killed with it. "
                "Set wait_for_completion=True, or set conn_id to a cluster."
            )
        unenforced = dict.fromkeys(
            name
            for place, job in zip(places, jobs, strict=True)
            for name, seconds in [*place.limits, (FAILOVER_LIMIT, place.failover_after)]
            if seconds and name not in job.backend.enforces
        )
        if unenforced:
            self._log.warning("No effect here with wait_for_completion=False: %s.", ", ".join(unenforced))

    async def _new_failover(self, kept: TaskRecord | None, jobs: Sequence[CheckedJob], *, is_retry: bool) -> Failover:
        """``kept`` is the record of the job whose checkpoints this one takes over."""
        places, now = await self._checker.records(), pendulum.now()
        failover = Failover(places=tuple(places), waiting_since=now, arrived_at=now)
        ran_at = kept.failover.with_places(places).ran_at if kept and kept.failover else None
        if kept and not kept.failover and kept.ref.conn_id in failover.conn_ids:
            ran_at = failover.conn_ids.index(kept.ref.conn_id)  # The task had only that connection then.
        if ran_at is None:
            return failover
        resumed = failover.with_changes(place=ran_at, ran_at=ran_at)
        if is_retry:
            self._log.info("The last job ran at %s, so this one begins there.", resumed.here)
            self._explain_checkpoint(resumed)
            return resumed
        if resumed.can_resume_at(0):
            return failover
        if not (jobs[ran_at].spec.checkpoint_root or jobs[ran_at].spec.pool):
            self._log.info("With no checkpoint_root, anything that was saved at %s stays there.", resumed.here)
            return failover
        self._log.warning(
            "This job begins at %s, since any checkpoint from before the clear is there. It may move on without that.",
            resumed.here,
        )
        return resumed.with_changes(ran_at=None)

    def _explain_checkpoint(self, failover: Failover) -> None:
        """Name the places to which the job can no longer go."""
        numbers = range(len(failover.places))
        if not (others := [failover.name_of(number) for number in numbers if not failover.can_resume_at(number)]):
            return
        self._log.warning(
            "The job %s, because its checkpoint cannot follow it to %s. For that, checkpoint_root, or a pool's "
            "output_path, must be the same URL in an object store at each place.",
            "can go only to some places" if failover.other_places else f"stays at {failover.here}",
            " or ".join(others),
        )

    async def _claim(self, record: TaskRecord) -> None:
        await self._save(record.with_changes(try_id=self._try.id, clear_mark=self._try.clear_mark))
        self._try = replace(self._try, is_starting=False)
        if not record.ref.detached and not record.has_finished:
            await start_progress(self._request.task, self._services, record.place_history())

    async def _save_with_places(self, record: TaskRecord) -> None:
        """Save a record whose places have changed, and tell the Job tab."""
        await self._save(record)
        if record.failover and not record.ref.detached:
            is_nowhere = record.phase is Phase.SEARCHING
            await save_places(self._request.task, self._services, record.place_history(), is_nowhere=is_nowhere)

    async def _try_place(self, record: TaskRecord, failover: Failover) -> None:
        if failover.conn_ids != self._try.conn_ids:
            failover = failover.with_places(await self._checker.records())
        failover, self._event = failover.with_changes(arrived_at=pendulum.now()), None
        try:
            job = await self._checker.probe(failover.place, record.ref, self._log)
        except (PlaceUnavailableError, InvalidJobError) as error:
            if isinstance(error, InvalidJobError) and not _outlasts_a_broken_place(record):
                raise
            self._log.warning("%s is passed over: %s", failover.here, error)
            departure = Departure(
                reason=str(error),
                destination=failover.next_place,
                was_refused=True,
                is_final=isinstance(error, InvalidJobError),
            )
            self.seen = None
            await self._save_with_places(
                record.with_changes(failover=failover.after_turn(departure, None, pendulum.now()))
            )
            return
        self._spec = with_size_from_last_place(job.spec, record.workers, record.size)
        self.seen = Observation(state=JobState.MISSING)
        await self._save_with_places(
            record.with_changes(
                ref=job.ref,
                phase=Phase.SUBMITTING,
                address=job.address,
                runs_on_worker=job.backend.runs_on_worker,
                workers=job.spec.workers,
                size=self._spec.size,
                failover=failover,
            )
        )

    async def _find_other_place(self, record: TaskRecord, failover: Failover, *, has_run: bool) -> int | None:
        """A job gives up its place in a queue only if another place may take it. Returns that place."""
        here, destination = failover.here, None
        patience = pendulum.duration(seconds=self._place_of(record).failover_after or 0)
        if has_run:
            # The backend has queued it again by itself. Unless it was kept waiting since, that was one wait ago.
            since = pendulum.now() - patience
            if not failover.stays_until or failover.stays_until < since:
                failover = failover.with_changes(waiting_since=since, arrived_at=since)
            failover = failover.with_changes(ran_at=failover.place)
            self._explain_checkpoint(failover)
        for number in failover.other_places:
            if failover.conn_ids != self._try.conn_ids:
                destination = number  # The numbers are of an earlier list, and the search sorts that out.
                break
            conn_id, began = failover.conn_ids[number], pendulum.now()
            try:
                # At the same connection, the quota may be taken by this job's own nodes.
                await self._checker.probe(number, record.ref, SilentLogger(), counts_quota=conn_id != failover.conn_id)
            except (PlaceUnavailableError, InvalidJobError) as error:
                self._log.warning("%s is passed over: %s", failover.name_of(number), error)
                failover = failover.with_visit(Visit(entry=number, conn_id=conn_id, since=began, reason=str(error)))
            else:
                destination = number
                break
        if destination is None and failover.other_places:
            more = duration(patience.total_seconds())
            self._log.info("%s goes on waiting at %s, for another %s.", record.ref.submission, here, more)
            failover = failover.with_changes(stays_until=pendulum.now() + patience)
        await self._save_with_places(record.with_changes(failover=failover))
        return destination

    async def _withdraw(self, record: TaskRecord, failover: Failover, departure: Departure) -> None:
        if departure.was_refused:
            self.seen = None
        await self._save(
            record.with_changes(phase=Phase.WITHDRAWING, failover=failover.with_changes(departure=departure))
        )

    async def _move_on(self, record: TaskRecord, failover: Failover, departure: Departure) -> None:
        ref, now = record.ref, pendulum.now()
        # If the refused submit was to replace a preempted job, that one has not been released yet.
        for ended in [ref.previous_generation(), ref] if departure.was_refused and ref.generation else [ref]:
            await self._release_job(ended)
        here, waited = failover.here, (now - failover.arrived_at).total_seconds()
        if departure.was_refused:
            self._log.warning("%s is passed over: %s", here, departure.reason)
        else:
            there = failover.name_of(departure.destination)
            self._log.warning(
                "%s waited at %s for %s, and moves on to %s: %s",
                *(ref.submission, here, duration(waited), there, departure.reason),
            )
            ending = {"backend": ref.backend, "queue_seconds": waited, "limit": FAILOVER_LIMIT}
            self._services.record_ending(self._request.task, ending)
        self._spec = self._event = self.seen = None
        failover = failover.after_turn(departure, ref.submission, now)
        await self._save_with_places(
            record.with_changes(ref=ref.after_move(), phase=Phase.SEARCHING, checkpoint_dir=None, failover=failover)
        )

    async def _name_next_generation(self, record: TaskRecord) -> None:
        ref, verdict = record.ref.next_generation(), (self.seen and self.seen.verdict) or Verdict()
        self._log.warning("%s Submitting it again (%d of %d).", verdict.message, ref.preemptions, ref.max_preemptions)
        self._services.record_ending(self._request.task, verdict.summary)
        size = verdict.size.after_preemption() if verdict.size else record.size
        if failover := record.failover:
            waited = verdict.summary.get("queue_seconds")
            failover = failover.after_preemption(record.ref.submission, waited, verdict.message, pendulum.now())
            self._explain_checkpoint(failover)
        self._spec, self._event, self.seen = None, None, Observation(state=JobState.MISSING)
        record = record.with_changes(
            earlier_time=verdict.time_used or record.earlier_time, run_tokens=verdict.run_tokens or record.run_tokens
        )
        await self._save_with_places(
            record.with_changes(ref=ref, phase=Phase.SUBMITTING, checkpoint_dir=None, size=size, failover=failover)
        )

    async def _submit(self, record: TaskRecord) -> None:
        number = record.failover.place if record.failover else 0
        try:
            with naming_entry(number, record.ref.conn_id, is_one_of_several=record.failover is not None):
                checkpoint_dir = await self._send(record)
        except InvalidJobError as error:
            if _outlasts_a_broken_place(record):
                self.seen = Observation(refusal=str(error), is_hopeless=True)
                return
            if self.seen and self.seen.state is JobState.MISSING:
                # The job was refused, so there is nothing to stop or to clean up later.
                await self._save_outcome(record)
                await self._save(record.with_changes(phase=Phase.RELEASED, outcome=JobState.FAILED))
            raise
        except BackendError as error:
            # With no answer, the request may still arrive. Only a later submit to the same place can settle that.
            if isinstance(error, TransientBackendError) or not record.failover:
                raise
            self.seen = Observation(refusal=str(error))
            return
        self.seen = Observation(state=JobState.QUEUED)
        await self._mark_submitted(record.with_changes(checkpoint_dir=checkpoint_dir))

    async def _mark_submitted(self, record: TaskRecord) -> None:
        if record.phase is Phase.WITHDRAWING:
            self._log.info("%s is kept after all, since it is no longer waiting.", record.ref.submission)
        if record.ref.generation:
            # A cancel leaves its veto and then looks for this generation. Looking for the veto only after the submit
            # means that one of the two sees the other.
            self.seen = None
        phase = Phase.RESUBMITTED if record.ref.generation else Phase.SUBMITTED
        failover = record.failover and record.failover.with_changes(departure=None)
        # A queue that admits a job may start its clock anew, and the wait before that must still count.
        earlier_time = record.earlier_time or TimeUsed(until=pendulum.now().timestamp())
        await self._save(record.with_changes(phase=phase, failover=failover, earlier_time=earlier_time))
        await self._push(JOB_REF, record.ref.to_dict())

    async def _send(self, record: TaskRecord) -> str:
        ref, services, place = record.ref, self._services, self._place_of(record)
        backend, failover = await self._backends.of(ref), record.failover
        spec = self._spec or with_previous_size(backend, await place.make_spec(), record.workers, record.size)
        time_left = max(1, (record.deadline - pendulum.now()).total_seconds()) if record.deadline else None
        may_leave = ref.may_move and failover and failover.with_changes(ran_at=failover.place).other_places
        limits = spec.limits.model_copy(update={"execution_timeout": time_left})
        limited = spec.model_copy(
            update={"limits": limits, "failover_after": place.failover_after if may_leave else None}
        )

        def look_up() -> Awaitable[dict[str, str]]:
            return services.resolve_secrets(spec.options.secret_envs)

        secrets = await (retry_lookup(look_up) if ref.generation else look_up())
        submission = Submission(ref, limited, record.checkpoint_key, secrets, earlier_runs=record.run_tokens)
        checkpoint_dir = await actions.render_and_submit(backend, submission, services)
        shape = ", ".join(f"{role.replicas} x {role.name} with {role.processes} process(es)" for role in spec.roles)
        shape = shape or f"a {spec.options.manifest['kind']} as written"
        where = f"to {failover.here} ({ref.backend})" if failover else f"({ref.backend})"
        self._log.info("Submitted %s %s: %s. Checkpoints: %s", ref.submission, where, shape, checkpoint_dir)
        return checkpoint_dir

    async def _push(self, key: str, value: Any) -> None:
        task = self._request.task
        await retry_transient(lambda: self._services.push_xcom(task, key, value), self._log, f"save the XCom {key}")


def _outlasts_a_broken_place(record: TaskRecord) -> bool:
    """Once a job is on its way, perhaps for days, a place that can never run it is only ruled out."""
    return bool(record.ref.generation and record.failover and record.failover.other_places)
