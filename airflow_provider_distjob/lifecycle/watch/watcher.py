"""Follows one job to its verdict. The same code runs in a waiting task and in a trigger."""

import asyncio
import contextlib
import math
import time

from airflow_provider_distjob.backends.api import Backend, OutOfReachError
from airflow_provider_distjob.backends.retry import Backoff, LoadAwareBackoff
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.logs.streams import DrainResult, LogStreams
from airflow_provider_distjob.lifecycle.resize.resizer import Resizer
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem, WatchRequest
from airflow_provider_distjob.lifecycle.watch import limits
from airflow_provider_distjob.lifecycle.watch.judge import examine, judge
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState, Stop

_STALL_RECHECK_SECONDS = 2
_TRIGGER_DRAIN_SECONDS = 20


class JobWatcher:
    """Watches one generation of a job. It stops the job only at a time limit, never because it cannot see it."""

    def __init__(
        self,
        backend: Backend,
        ref: JobRef,
        request: WatchRequest,
        progress_store: ProgressStore,
        redact: Redactor,
        services: Services,
    ) -> None:
        self._backend = backend
        self._ref = ref
        self._request = request
        self._progress_store = progress_store
        self._services = services
        self._log = log = services.log
        self._progress = progress_store.progress_for(ref.submission)
        self._redact = redact
        self._output = LogProcessor(ref.nonce, self._progress, redact, log, request.log_ranks)
        self._streams = LogStreams(backend, ref, self._output, self._progress, services, self._on_output)
        self._reads_output = request.log_ranks != () or bool(request.limits.stall_timeout)
        self._status: BackendStatus | None = None
        self._viewed_membership = self._progress.membership
        self._changed = asyncio.Event()
        self._watching_since = time.monotonic()
        self._stop_requested = False
        self._has_evidence = self._reads_output
        self._resize_guards: dict[float, asyncio.Task[None]] = {}

    async def run(self) -> Verdict:
        listener = asyncio.create_task(self._listen())
        listener.add_done_callback(lambda _: self._changed.set())
        try:
            status = await self._wait(listener)
            if status is None:
                return self._verdict_of_the_wait()
            worker_continues = bool(self._request.task) and self._services.in_triggerer
            drained = await self._drain(status, worker_continues=worker_continues)
            read_all = drained == "read"
            verdict = await judge(
                self._backend, self._ref, status, self._output, self._progress, self._request.limits, read_all=read_all
            )
            if self._progress.unsaved_result is not None:
                self._progress_store.note_change()
            if worker_continues and drained == "unfinished":
                return verdict.model_copy(update={"problem": WatchProblem.LOG_UNFINISHED})
            for warning in verdict.summary["warnings"]:
                self._log.warning("%s", warning)
            return verdict
        finally:
            for task in (tasks := [listener, *self._resize_guards.values()]):
                task.cancel()
            await self._streams.close()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._output.flush()

    async def _drain(self, status: BackendStatus, *, worker_continues: bool) -> DrainResult | None:
        # A triggerer's log is slow and shared by all its triggers. A worker must keep enough time to fetch the result.
        seconds = _TRIGGER_DRAIN_SECONDS if worker_continues else self._services.seconds_to_timeout() / 2
        drained = await self._streams.drain(seconds) if self._reads_output and self._has_ended else None
        self._output.flush()
        open_ended = self._progress.open_ended
        cut_off = ", ".join(one.name for one in status.replicas if one.decides and one.name in open_ended)
        if drained == "read" and cut_off:
            self._log.warning("The log of %s breaks off, so its last lines may be missing here.", cut_off)
        elif drained == "unfinished" and not worker_continues:
            self._log.warning("The job has ended. The rest of its log is not shown, since execution_timeout is near.")
        return drained

    async def _listen(self) -> None:
        backoff = LoadAwareBackoff(self._log, f"see {self._ref.submission}")
        while True:
            try:
                async with contextlib.aclosing(self._backend.watch(self._ref)) as statuses:
                    async for status in statuses:
                        backoff.reset()
                        self._accept(status)
                        if status.state.is_finished:
                            return
            except OutOfReachError:
                raise
            except BackendError as error:
                await backoff.wait(error)

    def _accept(self, status: BackendStatus) -> None:
        status = self._redacted(status)
        if status == self._status or self._has_ended:
            return
        if status.state is JobState.RUNNING and not (self._status and self._status.state is JobState.RUNNING):
            self._watching_since = time.monotonic()
        for name, address in status.links.items() - (self._status.links.items() if self._status else set()):
            if not status.state.is_finished:
                self._log.info("%s: %s", name, address)
        if status.is_at_work or status.is_requeued:
            self._progress.note_run()
        if status.elastic:
            self._record_size(status.elastic.size)
        reason, last = status.reason.partition("\n")[0], self._status
        self._status = status
        if not self._progress.view and status.submitted_at:
            self._progress.add_event("submitted", self._ref.submission, status.submitted_at)
        self._update_view(status)
        is_as_before = last and (last.state, last.reason) == (status.state, status.reason)
        has_begun = status.state is JobState.RUNNING and not reason and not (last and last.state is status.state)
        at = status.started_at if has_begun else status.finished_at
        if not is_as_before and self._progress.add_event(status.state.value, reason, at):
            self._progress_store.note_change()
            if not status.state.is_finished:
                self._log.info("%s is %s%s", self._ref.submission, status.state.value, f": {reason}" if reason else ".")
        if self._reads_output:
            self._streams.open(status.replicas)
        self._changed.set()

    def _on_output(self) -> None:
        self._progress_store.note_change()
        if self._status and self._progress.membership is not self._viewed_membership:
            self._update_view(self._status)

    def _update_view(self, status: BackendStatus) -> None:
        self._viewed_membership = membership = self._progress.membership
        if self._progress.set_view(JobTabView.of(membership.applied_to(status))):
            self._progress_store.note_change()

    def _redacted(self, status: BackendStatus) -> BackendStatus:
        """Mask secrets in the backend's reason, which can quote what the job printed."""
        reason = self._redact(status.reason)
        return status if reason == status.reason else status.model_copy(update={"reason": reason})

    def _record_size(self, size: ElasticState) -> None:
        change = size.pending
        if change and self._request.owns_job and change.deadline not in self._resize_guards:
            guard = Resizer(self._backend, self._ref, self._log).finish_if_abandoned(change.deadline)
            self._resize_guards[change.deadline] = asyncio.create_task(guard)
        for change in self._progress.take_new_resizes(size):
            what = f"from {change.before} to {change.after} workers"
            event = ("resized", what) if change.state == "done" else ("not resized", f"{what}: {change.reason}")
            self._progress.add_event(*event)
            self._log.info("%s was %s %s.", self._ref.submission, *event)
            self._progress_store.note_change()

    async def _wait(self, listener: asyncio.Task[None]) -> BackendStatus | None:
        """The status that was waited for, or None if the deadline or the time to move on came first."""
        backoff = Backoff(self._log, f"check the limits of {self._ref.submission}")
        while True:
            self._changed.clear()
            if listener.done():
                listener.result()
            if self._status and self._is_awaited(self._status):
                return self._status
            if self._status and self._status.state is JobState.STOPPING and not self._has_evidence:
                # Read the logs now, because the backend may delete those of the ranks that it stops.
                self._has_evidence = True
                await examine(self._backend, self._ref, self._status, self._output, self._progress)
            if self._status and self._status.pending_outcome and not self._stop_requested and not self._may_leave:
                if self._request.owns_job:
                    await self._stop_doomed_job(self._status, self._status.pending_outcome, backoff)
                elif (self._status.state is not JobState.STOPPING or self._ref.detached) and not self._ref.may_move:
                    return self._status.model_copy(update={"state": self._status.pending_outcome})
            due = self._next_limit()
            if due.seconds_left > 0:
                with contextlib.suppress(TimeoutError):
                    timeout = None if math.isinf(due.seconds_left) else due.seconds_left
                    await asyncio.wait_for(self._changed.wait(), timeout)
                continue
            try:
                # Fetch the status before enforcing a limit, since the last one may be out of date.
                self._accept(status := self._redacted(await self._backend.status(self._ref)))
                if self._is_awaited(status):
                    return status
                if not self._request.owns_job or self._has_waited_enough:
                    return None
                await self._enforce(status)
            except OutOfReachError:
                raise
            except BackendError as error:
                if due.limit == limits.EXECUTION or self._request.is_overdue:
                    return None
                await backoff.wait(error)

    async def _stop_doomed_job(self, status: BackendStatus, ending: JobState, backoff: Backoff) -> None:
        try:
            await self._backend.cancel(self._ref, Stop(ending=ending, reason=status.reason, limit=status.limit))
            self._stop_requested = True
        except BackendError as error:
            await backoff.wait(error)
            self._changed.set()

    def _is_awaited(self, status: BackendStatus) -> bool:
        return status.state.is_finished or (self._request.until == "running" and status.is_at_work)

    @property
    def _has_ended(self) -> bool:
        return self._status is not None and self._status.state.is_finished

    def _verdict_of_the_wait(self) -> Verdict:
        verdict, status = (
            Verdict(job=self._ref, message=self._last_seen(), has_run=self._progress.has_run),
            self._status,
        )
        if not (status and self._has_waited_enough):
            return verdict
        why = {"waits_for": status.reason, "is_hopeless": status.is_hopeless}
        return verdict.model_copy(update={"problem": WatchProblem.NO_ROOM, **why})

    @property
    def _may_leave(self) -> bool:
        """True if the job will never start here, and its task has another place for it."""
        timer = self._request.failover
        return bool(timer and timer.seconds and self._status and self._status.is_hopeless)

    @property
    def _has_waited_enough(self) -> bool:
        due = self._next_limit()
        return due.limit == FAILOVER_LIMIT and due.seconds_left <= 0

    def _next_limit(self) -> limits.NextLimit:
        stopping = self._stop_requested or (self._status and self._status.state is JobState.STOPPING)
        if stopping and self._request.owns_job:
            return limits.NextLimit(math.inf, "")
        quiet_since = max(self._watching_since, max(self._output.last_activity.values(), default=0))
        return limits.next_limit(self._request, self._status, quiet_since, has_run=self._progress.has_run)

    async def _enforce(self, status: BackendStatus) -> None:
        if self._next_limit().limit == limits.STALL:
            await self._streams.reopen()
            await asyncio.sleep(_STALL_RECHECK_SECONDS)
            if not self._streams.all_connected:
                self._watching_since = time.monotonic()
        due = self._next_limit()
        if due.seconds_left <= 0 and due.limit != FAILOVER_LIMIT:
            reason = (
                limits.stall_report(self._progress.membership.applied_to(status), self._output)
                if due.limit == limits.STALL
                else status.reason
            )
            await self._backend.cancel(self._ref, Stop(ending=JobState.TIMED_OUT, reason=reason, limit=due.limit))
            self._stop_requested = True
            self._log.warning("%s has reached its %s, and is told to stop.", self._ref.submission, due.limit)

    def _last_seen(self) -> str:
        if self._status is None:
            return f"{self._ref.submission} could not be seen."
        reason = f": {self._status.reason}" if self._status.reason else ""
        return f"{self._ref.submission} was last seen {self._status.state.value}{reason}."
