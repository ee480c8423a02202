"""Carries out the state machine's actions for a task's own try, on a worker."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import pendulum

from airflow_provider_distjob.backends import retry
from airflow_provider_distjob.backends.api import OutOfReachError, Submission
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.connections import open_backend, retry_lookup
from airflow_provider_distjob.lifecycle.follow import follow, follow_on_worker
from airflow_provider_distjob.lifecycle.resize.initial_size import with_initial_size, with_previous_size
from airflow_provider_distjob.lifecycle.services import Services, TaskKey
from airflow_provider_distjob.lifecycle.submission import events, states
from airflow_provider_distjob.lifecycle.submission.controller import JobController
from airflow_provider_distjob.lifecycle.submission.machine import ends_with_worker, next_action
from airflow_provider_distjob.lifecycle.submission.outcome import Outcome, conclude, keep_success, saved_success
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord, TaskStore
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, Observation, Obstacle
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem, WatchRequest
from airflow_provider_distjob.lifecycle.watch.progress_store import start_progress
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_REF, JOB_SUMMARY
from airflow_provider_distjob.spec.job import JobSpec, Limits
from airflow_provider_distjob.spec.ref import JobRef, Owner
from airflow_provider_distjob.spec.status import JobState, Stop


@dataclass(frozen=True)
class JobRequest:
    """What a task asks for."""

    task: TaskKey
    started_at: pendulum.DateTime
    make_spec: Callable[[], Awaitable[JobSpec]]
    """Called only when there is something to submit, so that a running job is adopted even if the DAG has changed."""
    limits: Limits = Limits.model_construct()  # noqa: RUF009
    log_ranks: tuple[int, ...] | None = None
    max_preemptions: int = 3
    wait: bool = True


@dataclass(frozen=True)
class Done:
    value: Any


class TaskRunner(JobController):
    def __init__(self, request: JobRequest, current: CurrentTry, store: TaskStore, services: Services) -> None:
        super().__init__(None, store, services)
        self.links: dict[str, str] = {}
        self._request = request
        self._try = current
        self._store = store
        self._spec: JobSpec | None = None
        self._event: Verdict | None = None
        self._outcome: Outcome | None = None

    async def run(self, event: Verdict | None = None) -> Done | WatchRequest:
        """Run until the task has its value, or until there is a job for a trigger to watch."""
        self.record = await retry_transient(self._store.load, self._log, "read the task's state")
        self._event = self._own_event(event)
        async with self._closing:
            return await self._advance()

    async def _advance(self) -> Done | WatchRequest:
        while True:
            record, action = self.record, next_action(self.record, self._try, self.seen)
            if record is None or isinstance(action, states.NameJob):
                await self._name_job(record, keeps_checkpoints=action == states.NameJob(keeps_checkpoints=True))
                continue
            match action:
                case states.Look():
                    await self._look(record)
                case states.Adopt():
                    await self._adopt(record)
                case states.Submit(has_arrived):
                    await self._submit(record, has_arrived=has_arrived)
                case states.Watch(in_trigger=True):
                    return self._watch_request(record)
                case states.Watch():
                    await self._watch(record)
                case states.NameNextGeneration():
                    await self._name_next_generation(record)
                case states.ReleasePreempted(veto):
                    await self._release_preempted(record, veto)
                case states.StopJob(stop):
                    await self._stop(record, stop)
                case states.SaveOutcome():
                    await self._conclude(record)
                case states.Release():
                    await self._release(record)
                case states.Report():
                    return Done(await self._report(record))
                case _:
                    raise self._obstacle_error()

    def _own_event(self, event: Verdict | None) -> Verdict | None:
        """The event, if it comes from this try's trigger for the record's job."""
        if event is None or self.record is None or self.record.try_id != self._try.id:
            return None
        if event.problem is WatchProblem.CRASHED or events.is_about(event, self._try.id, self.record.ref):
            return event
        self._log.warning("The event that resumed this task is about another job or try, so it is ignored.")
        return None

    async def _look(self, record: TaskRecord) -> None:
        ref, is_resumed = record.ref, record.phase is Phase.SUBMITTED and not self._try.is_starting
        try:
            backend = await self._backend_of(ref)
            # A resumed task does not retry here. The watch that follows waits out an outage, within the job's limits.
            with retry.retry_limit(0) if is_resumed else contextlib.nullcontext():
                status = await retry_transient(lambda: backend.status(ref), self._log, f"see {ref.submission}")
            seen = await self._observation(record, status.state)
            if record.phase is Phase.RESUBMITTED:
                seen = replace(seen, veto=await self._veto(ref.previous_generation()))
        except BackendError as error:
            obstacle = Obstacle.OUT_OF_REACH if isinstance(error, OutOfReachError) else Obstacle.NO_ANSWER
            seen = Observation(obstacle=obstacle, problem=str(error))
        self.seen = replace(seen, trigger_has_ended=self._event is not None)
        if self._event and not self._event.problem and events.is_confirmed(self._event, seen.state):
            await self._accept(record, self._event)

    async def _veto(self, preempted: JobRef) -> Stop | None:
        backend = await self._backend_of(preempted)
        return await retry_transient(lambda: actions.resubmit_veto(backend, preempted), self._log, "look for a cancel")

    async def _accept(self, record: TaskRecord, verdict: Verdict) -> None:
        """Take a watch's verdict as the observation."""
        if verdict.state is None:
            obstacle = Obstacle.OUT_OF_REACH if verdict.problem else Obstacle.DEADLINE_PASSED
            self.seen = Observation(obstacle=obstacle, problem=verdict.message)
            return
        veto = await self._veto(record.ref) if verdict.state is JobState.PREEMPTED else None
        self.seen = Observation(state=verdict.state, verdict=verdict, veto=veto)

    async def _watch(self, record: TaskRecord) -> None:
        request, services = self._watch_request(record), self._services
        if self._try.deferrable and ends_with_worker(record, self._try):
            self._log.warning(
                "This task waits on its worker instead of deferring. It runs in %s, which is removed when the task "
                "defers, and a local job would be killed with it. To free the worker, set conn_id to a cluster.",
                self._try.ephemeral_worker,
            )
        verdict = await (follow_on_worker(request, self._event, services) if self._event else follow(request, services))
        try:
            if verdict.state:
                await self._observation(record, verdict.state)
        except OutOfReachError as error:
            verdict = Verdict(job=record.ref, problem=WatchProblem.OUT_OF_REACH, message=str(error))
        await self._accept(record, verdict)

    def _watch_request(self, record: TaskRecord) -> WatchRequest:
        request = self._request
        return WatchRequest(
            job=record.ref,
            task=request.task,
            try_id=self._try.id,
            owns_job=True,
            limits=request.limits,
            deadline=record.deadline,
            log_ranks=request.log_ranks,
        )

    async def _name_job(self, previous: TaskRecord | None, *, keeps_checkpoints: bool) -> None:
        request, current = self._request, self._try
        spec = await request.make_spec()
        jobs_named = previous.jobs_named + 1 if previous else 1
        seed = f"{current.id} {jobs_named}"
        kept_key = previous.checkpoint_key if previous and keeps_checkpoints else None
        timeout = request.limits.execution_timeout if request.wait else None
        backend = await self._closing.enter_async_context(open_backend(current.conn_id, self._services))
        self._backends[current.conn_id] = backend
        spec = await with_initial_size(backend, spec, self._log)
        ref = await actions.check_and_make_ref(
            backend,
            spec,
            seed,
            self._log,
            conn_id=current.conn_id,
            owner=Owner(**request.task.to_dict(), try_id=current.id, max_tries=current.max_tries),
            detached=not request.wait,
            max_generation=request.max_preemptions if request.wait else 0,
        )
        if not request.wait and backend.runs_on_worker and current.ephemeral_worker:
            raise InvalidJobError(
                f"wait_for_completion is False, but this task runs in {current.ephemeral_worker}, which is removed "
                "when the task ends, and a local job would be killed with it. "
                "Set wait_for_completion=True, or set conn_id to a cluster."
            )
        unenforced = [name for name, seconds in request.limits if seconds and name not in backend.enforces]
        if unenforced and not request.wait:
            self._log.warning("No effect here with wait_for_completion=False: %s.", ", ".join(unenforced))
        address = await actions.address_of(backend, self._log)
        left_behind = previous.ref if previous and previous.phase is not Phase.RELEASED else None
        if left_behind and self.seen:
            name, problem = left_behind.submission, self.seen.problem
            self._log.warning("%s cannot be stopped from here; if it still runs, stop it. %s", name, problem)
        record = TaskRecord(
            ref=ref,
            phase=Phase.SUBMITTING,
            try_id=current.id,
            max_tries=current.max_tries,
            address=address,
            runs_on_worker=backend.runs_on_worker,
            jobs_named=jobs_named,
            workers=spec.workers,
            size=spec.size,
            left_behind=left_behind,
            checkpoint_key=kept_key or actions.checkpoint_key(request.task, seed),
            deadline=request.started_at + pendulum.duration(seconds=timeout) if timeout else None,
        )
        self._spec, self._event, self.seen = spec, None, Observation(state=JobState.MISSING)
        await self._claim(record)

    async def _adopt(self, record: TaskRecord) -> None:
        name, state = record.ref.submission, self.seen and self.seen.state
        if record.has_finished:
            self._log.info("%s, which an earlier try submitted, has succeeded.", name)
        elif state is not JobState.MISSING:
            self._log.info("Reattaching to %s, which an earlier try submitted (%s).", name, state or "not seen yet")
        await self._claim(record)
        if record.phase is not Phase.SUBMITTING:
            await self._push(JOB_REF, record.ref.to_dict())

    async def _claim(self, record: TaskRecord) -> None:
        await self._save(record.with_changes(try_id=self._try.id, clear_mark=self._try.clear_mark))
        self._try = replace(self._try, is_starting=False)
        if not record.ref.detached and not record.has_finished:
            await start_progress(self._request.task, self._services)

    async def _name_next_generation(self, record: TaskRecord) -> None:
        ref, verdict = record.ref.next_generation(), (self.seen and self.seen.verdict) or Verdict()
        self._log.warning("%s Submitting it again (%d of %d).", verdict.message, ref.generation, ref.max_generation)
        self._services.record_ending(self._request.task, verdict.summary)
        size = verdict.size.after_preemption() if verdict.size else record.size
        self._spec, self._event, self.seen = None, None, Observation(state=JobState.MISSING)
        await self._save(record.with_changes(ref=ref, phase=Phase.SUBMITTING, checkpoint_dir=None, size=size))

    async def _release_preempted(self, record: TaskRecord, veto: Stop | None) -> None:
        if veto:
            # Copy the veto first, since the release can delete the earlier generation, which holds the only copy.
            backend = await self._backend_of(record.ref)
            await retry_transient(lambda: actions.veto_resubmit(backend, record.ref, veto), self._log, "cancel the job")
        await self._release_job(record.ref.previous_generation())
        await self._save(record.with_changes(phase=Phase.SUBMITTED))

    async def _submit(self, record: TaskRecord, *, has_arrived: bool) -> None:
        checkpoint_dir = None
        if not has_arrived:
            try:
                checkpoint_dir = await self._send(record)
            except InvalidJobError:
                if self.seen and self.seen.state is JobState.MISSING:
                    # The job was refused, so there is nothing to stop or to clean up later.
                    await self._save_outcome(record)
                    await self._save(record.with_changes(phase=Phase.RELEASED, outcome=JobState.FAILED))
                raise
            self.seen = Observation(state=JobState.QUEUED)
        if record.ref.generation:
            # A cancel leaves its veto and then looks for this generation. Looking for the veto only after the submit
            # means that one of the two sees the other.
            self.seen = None
        phase = Phase.RESUBMITTED if record.ref.generation else Phase.SUBMITTED
        await self._save(record.with_changes(phase=phase, checkpoint_dir=checkpoint_dir))
        await self._push(JOB_REF, record.ref.to_dict())

    async def _send(self, record: TaskRecord) -> str:
        ref, services, backend = record.ref, self._services, await self._backend_of(record.ref)
        spec = self._spec or with_previous_size(backend, await self._request.make_spec(), record.workers, record.size)
        time_left = max(1, (record.deadline - pendulum.now()).total_seconds()) if record.deadline else None
        limited = spec.model_copy(update={"limits": spec.limits.model_copy(update={"execution_timeout": time_left})})

        def look_up() -> Awaitable[dict[str, str]]:
            return services.resolve_secrets(spec.options.secret_envs)

        secrets = await (retry_lookup(look_up) if ref.generation else look_up())
        submission = Submission(ref, limited, record.checkpoint_key, secrets)
        checkpoint_dir = await actions.render_and_submit(backend, submission, services)
        shape = ", ".join(f"{role.replicas} x {role.name} with {role.processes} process(es)" for role in spec.roles)
        shape = shape or f"a {spec.options.manifest['kind']} as written"
        self._log.info("Submitted %s (%s): %s. Checkpoints: %s", ref.submission, ref.backend, shape, checkpoint_dir)
        return checkpoint_dir

    async def _conclude(self, record: TaskRecord) -> None:
        seen = self.seen or Observation()
        if seen.verdict is None:
            if seen.state:
                self._log.info("Replacing %s, which an earlier try submitted (%s).", record.ref.submission, seen.state)
            await self._save_outcome(record)
            return
        self._services.record_ending(self._request.task, seen.verdict.summary)
        self._outcome = outcome = await conclude(record, seen.verdict, seen.veto, self._request.task, self._services)
        self.seen = replace(seen, state=outcome.state)
        await self._save_outcome(record, success=await keep_success(record, outcome, self._store, self._log))

    async def _report(self, record: TaskRecord) -> Any:
        if record.ref.detached and not record.has_finished:
            with contextlib.suppress(BackendError):
                self.links = (await (await self._backend_of(record.ref)).status(record.ref)).links
            return record.ref.to_dict()
        if self._outcome is None and record.outcome is not JobState.SUCCEEDED:
            ending = f"{record.ref.submission} has ended ({record.outcome})."
            raise Verdict(state=record.outcome, message=ending).error()
        outcome = self._outcome or await saved_success(record, self._watch_request(record), self._store, self._services)
        self.links = outcome.summary.get("links", {})
        await self._push(JOB_SUMMARY, outcome.summary)
        outcome.raise_if_failed()
        if message := outcome.summary.get("message"):
            self._log.info("%s", message)
        return outcome.result

    def _obstacle_error(self) -> Exception:
        seen = self.seen or Observation()
        if seen.obstacle is Obstacle.DEADLINE_PASSED:
            return JobTimeoutError(
                f"The task reached its execution_timeout while the backend did not answer. {seen.problem} "
                "The backend has the same limit, and ends the job itself."
            )
        if seen.obstacle is Obstacle.OUT_OF_REACH:
            return BackendError(f"{seen.problem} To start anew here, stop the job there and clear this task.")
        return BackendError(seen.problem)

    async def _push(self, key: str, value: Any) -> None:
        task = self._request.task
        await retry_transient(lambda: self._services.push_xcom(task, key, value), self._log, f"save the XCom {key}")
