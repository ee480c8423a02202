"""Carries out the state machine's actions for a task's own try, on a worker."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import pendulum

from airflow_provider_distjob.backends import retry
from airflow_provider_distjob.backends.api import OutOfReachError
from airflow_provider_distjob.backends.logger import SilentLogger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.accounting import describe_time
from airflow_provider_distjob.lifecycle.connections import redactor_for
from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.follow import follow, follow_on_worker
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.submission import events, states
from airflow_provider_distjob.lifecycle.submission.failover import Failover
from airflow_provider_distjob.lifecycle.submission.machine import ends_with_worker, next_action
from airflow_provider_distjob.lifecycle.submission.outcome import Outcome, conclude, keep_success, saved_success
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord, TaskStore
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, Observation, Obstacle
from airflow_provider_distjob.lifecycle.submission.submitter import JobRequest, JobSubmitter
from airflow_provider_distjob.lifecycle.verdict import FailoverTimer, Verdict, WatchProblem, WatchRequest
from airflow_provider_distjob.lifecycle.watch.judge import verdict_without_a_job
from airflow_provider_distjob.lifecycle.watch.limits import EXECUTION
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.lifecycle.watch.recorder import StatusRecorder
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_CHECKPOINT, JOB_REF, JOB_SUMMARY
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

_SHORTEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class Done:
    value: Any


class TaskRunner(JobSubmitter):
    def __init__(self, request: JobRequest, current: CurrentTry, store: TaskStore, services: Services) -> None:
        super().__init__(request, current, store, services)
        self.summary: dict[str, Any] = {}
        """Set once the task has its outcome. For a job that it does not wait for, there is little in it."""
        self._store = store
        self._outcome: Outcome | None = None
        self._overdue: Verdict | None = None
        """That of a watch which has ended for ``failover_after``. Only a watcher may know that the job has run."""

    async def run(self, event: Verdict | None = None) -> Done | WatchRequest:
        """Run until the task has its value, or until there is a job for a trigger to watch."""
        self.record = await retry_transient(self._store.load, self._log, "read the task's state")
        self._event = self._own_event(event)
        async with self._backends:
            return await self._advance()

    async def _advance(self) -> Done | WatchRequest:
        while True:
            record, action = self.record, next_action(self.record, self._try, self.seen)
            if record is None or isinstance(action, states.NameJob):
                await self._name_job(record, action if isinstance(action, states.NameJob) else states.NameJob(False))
                continue
            match action:
                case states.Look():
                    await self._look(record)
                case states.Adopt():
                    await self._adopt(record)
                case states.TryPlace(failover):
                    await self._try_place(record, failover)
                case states.Pause(failover, in_trigger=True):
                    return await self._pause(record, failover)
                case states.Pause(failover):
                    await follow(await self._pause(record, failover), self._services)
                case states.Submit(has_arrived=False):
                    await self._submit(record)
                case states.Submit() | states.Keep():
                    await self._mark_submitted(record)
                case states.FindOtherPlace(failover):
                    await self._look_elsewhere(record, failover)
                case states.Withdraw(failover, departure):
                    await self._withdraw(record, failover, departure)
                case states.MoveOn(failover, departure):
                    await self._move_on(self._with_time_of_wait(record), failover, departure)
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
        if event.problem is WatchProblem.NO_ROOM and events.is_about(event, self._try.id, self.record.ref):
            # The task defers again after this event. The one that ends a pause says nothing of a job's wait.
            self._overdue = event if self.record.phase is Phase.SUBMITTED else None
            return None
        if event.problem is WatchProblem.CRASHED or events.is_about(event, self._try.id, self.record.ref):
            return event
        self._log.warning("The event that resumed this task is about another job or try, so it is ignored.")
        return None

    async def _look(self, record: TaskRecord, destination: int | None = None) -> None:
        if record.phase is Phase.SEARCHING:
            self.seen = self._look_at_the_clock(record)
            return
        ref, is_resumed = record.ref, record.phase is Phase.SUBMITTED and not self._try.is_starting
        try:
            backend = await self._backends.of(ref)
            # A resumed task does not retry here. The watch that follows waits out an outage, within the job's limits.
            with retry.retry_limit(0) if is_resumed else contextlib.nullcontext():
                status = await retry_transient(lambda: backend.status(ref), self._log, f"see {ref.submission}")
            seen = self._with_wait(await self._observation(record, status.state), record, status)
            if record.phase is Phase.RESUBMITTED:
                seen = replace(seen, veto=await self._veto(ref.previous_generation()))
        except BackendError as error:
            obstacle = Obstacle.OUT_OF_REACH if isinstance(error, OutOfReachError) else Obstacle.NO_ANSWER
            seen = Observation(obstacle=obstacle, problem=str(error))
        self.seen = replace(seen, trigger_has_ended=self._event is not None, destination=destination)
        if self._event and not self._event.problem and events.is_confirmed(self._event, seen.state):
            await self._accept(record, self._event)

    def _with_wait(self, seen: Observation, record: TaskRecord, status: BackendStatus) -> Observation:
        timer, watched = self._failover_timer(record), self._overdue
        if watched and not events.is_about(watched, self._try.id, record.ref):
            watched = None
        has_run = status.is_requeued or bool(watched and watched.has_run)
        seconds_left = timer.seconds_left(status) if timer and watched else math.inf
        is_hopeless = bool(watched and watched.is_hopeless)
        # One look may not show since when a job waits again, or that it never will start.
        trusts_watcher = is_hopeless or (has_run and status.state is JobState.QUEUED)
        is_overdue = math.isfinite(seconds_left) if trusts_watcher else seconds_left <= 0
        return replace(
            seen,
            limit=status.limit,
            reason=watched.waits_for if watched else "",
            is_hopeless=is_hopeless,
            is_waiting=status.is_waiting,
            is_overdue=is_overdue,
            has_run=has_run,
        )

    def _with_time_of_wait(self, record: TaskRecord) -> TaskRecord:
        """If a crash has lost what the watcher saw, all of the job's time at this place counts as queued."""
        watched = self._overdue
        is_known = watched and watched.time_used and events.is_about(watched, self._try.id, record.ref)
        return record.with_changes(earlier_time=watched.time_used) if watched and is_known else record

    def _look_at_the_clock(self, record: TaskRecord) -> Observation:
        """Between places there is no job to look at, but the time limits go on counting."""
        for limit, end in self._ends_of_search(record).items():
            if end.is_past():
                verdict = verdict_without_a_job(record.ref, limit, self._place_of(record).limits, record.earlier_time)
                return Observation(state=verdict.state, verdict=verdict, limit=limit)
        return Observation(state=JobState.MISSING, trigger_has_ended=self._event is not None)

    def _ends_of_search(self, record: TaskRecord) -> dict[str, pendulum.DateTime]:
        ends = {EXECUTION: record.deadline} if record.deadline else {}
        if record.failover and (seconds := self._place_of(record).limits.queue_timeout):
            ends["queue_timeout"] = record.failover.waiting_since + pendulum.duration(seconds=seconds)
        return ends

    async def _pause(self, record: TaskRecord, failover: Failover) -> WatchRequest:
        """Begin a new round, and return the wait before it. That grows with the time spent, up to failover_after."""
        now, longest = pendulum.now(), self._place_of(record).failover_after or _SHORTEST_PAUSE_SECONDS
        seconds = min(longest, max(_SHORTEST_PAUSE_SECONDS, (now - failover.waiting_since).total_seconds() / 4))
        until = min([now + pendulum.duration(seconds=seconds), *self._ends_of_search(record).values()])
        self._log.warning("No place can take %s now. The next round is in %s.", record.ref.name, duration(seconds))
        self.seen = None
        await self._save(record.with_changes(failover=failover.with_changes(refusals=0)))
        return WatchRequest(job=record.ref, task=self._request.task, try_id=self._try.id, pause_until=until)

    async def _veto(self, preempted: JobRef) -> Stop | None:
        backend = await self._backends.of(preempted)
        return await retry_transient(lambda: actions.resubmit_veto(backend, preempted), self._log, "look for a cancel")

    async def _accept(self, record: TaskRecord, verdict: Verdict) -> None:
        """Take a watch's verdict as the observation."""
        if verdict.state is None:
            obstacle = Obstacle.OUT_OF_REACH if verdict.problem else Obstacle.DEADLINE_PASSED
            self.seen = Observation(obstacle=obstacle, problem=verdict.message)
            return
        veto = await self._veto(record.ref) if verdict.state is JobState.PREEMPTED else None
        self.seen = Observation(
            state=verdict.state, verdict=verdict, limit=verdict.limit, veto=veto, has_run=verdict.has_run
        )

    async def _watch(self, record: TaskRecord) -> None:
        request, services = self._watch_request(record), self._services
        if self._try.deferrable and ends_with_worker(record, self._try):
            self._log.warning(
                "This task waits on its worker instead of deferring. It runs in %s, which is removed when the task "
                "defers, and a local job would be killed with it. To free the worker, set conn_id to a cluster.",
                self._try.ephemeral_worker,
            )
        verdict = await (follow_on_worker(request, self._event, services) if self._event else follow(request, services))
        if verdict.problem is WatchProblem.NO_ROOM:
            self._overdue, self.seen = verdict, None
            return
        try:
            if verdict.state:
                await self._observation(record, verdict.state)
        except OutOfReachError as error:
            verdict = Verdict(job=record.ref, problem=WatchProblem.OUT_OF_REACH, message=str(error))
        await self._accept(record, verdict)

    async def _look_elsewhere(self, record: TaskRecord, failover: Failover) -> None:
        destination = await self._find_other_place(record, failover, has_run=bool(self.seen and self.seen.has_run))
        if destination is None:
            self._overdue = None
        # That took time, in which the job may have started, or a person may have deleted it.
        await self._look(self.record or record, destination)

    def _failover_timer(self, record: TaskRecord) -> FailoverTimer | None:
        if not (record.ref.may_move and (failover := record.failover)):
            return None
        seconds = self._place_of(record).failover_after if failover.other_places else None
        return FailoverTimer(seconds=seconds, not_before=failover.stays_until, waiting_since=failover.waiting_since)

    def _watch_request(self, record: TaskRecord) -> WatchRequest:
        request = self._request
        return WatchRequest(
            job=record.ref,
            task=request.task,
            try_id=self._try.id,
            owns_job=True,
            limits=self._place_of(record).limits,
            deadline=record.deadline,
            log_ranks=request.log_ranks,
            failover=self._failover_timer(record),
            earlier_time=record.earlier_time,
        )

    async def _adopt(self, record: TaskRecord) -> None:
        name, state = record.ref.submission, self.seen and self.seen.state
        if record.has_finished:
            self._log.info("%s, which an earlier try submitted, has succeeded.", name)
        elif record.phase is Phase.SEARCHING:
            self._log.info("An earlier try has found no place for %s yet. This one goes on looking.", record.ref.name)
        elif state is not JobState.MISSING:
            self._log.info("Reattaching to %s, which an earlier try submitted (%s).", name, state or "not seen yet")
        await self._claim(record)
        if record.phase not in (Phase.SEARCHING, Phase.SUBMITTING):
            await self._push(JOB_REF, record.ref.to_dict())

    async def _release_preempted(self, record: TaskRecord, veto: Stop | None) -> None:
        if veto:
            # Copy the veto first, since the release can delete the earlier generation, which holds the only copy.
            backend = await self._backends.of(record.ref)
            await retry_transient(lambda: actions.veto_resubmit(backend, record.ref, veto), self._log, "cancel the job")
        await self._release_job(record.ref.previous_generation())
        await self._save(record.with_changes(phase=Phase.SUBMITTED))

    async def _conclude(self, record: TaskRecord) -> None:
        seen = self.seen or Observation()
        if seen.verdict is None:
            if seen.state:
                self._log.info("Replacing %s, which an earlier try submitted (%s).", record.ref.submission, seen.state)
            await self._save_outcome(record)
            return
        self._services.record_ending(self._request.task, seen.verdict.summary)
        self._outcome = outcome = await conclude(record, seen.verdict, seen.veto, self._request.task, self._services)
        self._services.record_time(self._request.task, outcome.summary)
        self.seen = replace(seen, state=outcome.state)
        record = record.with_changes(run_tokens=seen.verdict.run_tokens or record.run_tokens, has_verdict=True)
        await self._save_outcome(record, success=await keep_success(record, outcome, self._store, self._log))

    async def _report(self, record: TaskRecord) -> Any:
        if record.ref.detached and not record.has_finished:
            self.summary = {"name": record.ref.name, "checkpoint_dir": record.checkpoint_dir}
            await self._push(JOB_CHECKPOINT, {"version": 1, **self.summary})
            with contextlib.suppress(BackendError):
                self.summary["links"] = (await self._show_once(record.ref)).links
            return record.ref.to_dict()
        if self._outcome is None and record.outcome is not JobState.SUCCEEDED:
            ending = f"{record.ref.submission} has ended ({record.outcome})."
            raise Verdict(state=record.outcome, message=ending).error()
        outcome = self._outcome or await saved_success(record, self._watch_request(record), self._store, self._services)
        self.summary = outcome.summary
        await self._push(JOB_SUMMARY, outcome.summary)
        # A failure's message is its exception, which Airflow logs last.
        message = outcome.summary.get("message") if outcome.state is JobState.SUCCEEDED else None
        for line in filter(None, [message, describe_time(outcome.summary)]):
            self._log.info("%s", line)
        outcome.raise_if_failed()
        return outcome.result

    async def _show_once(self, ref: JobRef) -> BackendStatus:
        """Give the Job tab a job that this task does not wait for."""
        status = await (await self._backends.of(ref)).status(ref)
        store = ProgressStore(WatchRequest(task=self._request.task, try_id=self._try.id), self._services)
        StatusRecorder(ref, store, await redactor_for(ref.secrets, self._services), SilentLogger()).record(status)
        await store.close()
        return status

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
