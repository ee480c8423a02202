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
from airflow_provider_distjob.lifecycle.watch.ranks import PACES_KEPT
from airflow_provider_distjob.lifecycle.watch.recorder import StatusRecorder
from airflow_provider_distjob.lifecycle.watch.slow_ranks import slow_ranks
from airflow_provider_distjob.lifecycle.watch.stalls import RankStall, RankStallCheck, job_stall_report
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec.ref import JobRef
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
        self._recorder = StatusRecorder(ref, progress_store, redact, log)
        self._progress = self._recorder.progress
        self._output = LogProcessor(
            ref.nonce, self._progress, redact, log, request.log_ranks, request.limits.rank_stall_timeout
        )
        self._streams = LogStreams(backend, ref, self._output, self._progress, services, self._on_output)
        self._reads_output = request.log_ranks != () or bool(request.limits.stack_interval)
        self._paused_until = 0.0
        self._paces_compared = 0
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
            self._compare_paces()
            verdict = await judge(
                self._backend, self._ref, status, self._output, self._progress, self._request.limits, read_all=read_all
            )
            self._recorder.note_output()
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
            # It refers back to this watcher, and a triggerer that has frozen the two would not free that cycle.
            del self._streams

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

    @property
    def _status(self) -> BackendStatus | None:
        return self._recorder.status

    def _accept(self, status: BackendStatus) -> None:
        was_running = self._status and self._status.state is JobState.RUNNING
        if not self._recorder.record(status):
            return
        if status.state is JobState.RUNNING and not was_running:
            self._watching_since = time.monotonic()
        change = status.elastic and status.elastic.size.pending
        if change and self._request.owns_job and change.deadline not in self._resize_guards:
            guard = Resizer(self._backend, self._ref, self._log).finish_if_abandoned(change.deadline)
            self._resize_guards[change.deadline] = asyncio.create_task(guard)
        if self._reads_output:
            self._streams.open(status.replicas)
        self._changed.set()

    def _on_output(self) -> None:
        self._recorder.note_output()
        if self._progress.clock.is_paused:
            self._paused_until = math.inf
        elif math.isinf(self._paused_until):
            self._paused_until = time.monotonic()
        # Each rank of a large job sends its pace at about the same time, and a comparison looks at all of them.
        if self._output.ranks.paces_heard - self._paces_compared > len(self._output.ranks) // 4:
            self._compare_paces()

    def _compare_paces(self) -> None:
        ranks, known = self._output.ranks, {one.rank for one in self._progress.slow_ranks}
        # A watcher that has just taken over knows too little to say that a rank has caught up.
        compared = {rank for rank, seen in ranks.items() if len(seen.paces) == PACES_KEPT}
        self._paces_compared = ranks.paces_heard
        if self._status and compared and known & ranks.keys() <= compared:
            self._progress.set_slow_ranks(found := slow_ranks(ranks, self._status, known))
            for one in found:
                if one.rank not in known:
                    self._log.warning("%s", one.message)
            for rank in sorted(known - {one.rank for one in found}):
                self._log.info("Rank %d is no longer slower than its peers.", rank)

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
                self._accept(status := await self._backend.status(self._ref))
                if self._is_awaited(status := self._status or status):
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
        progress, status = self._progress, self._status
        verdict = Verdict(
            job=self._ref, message=self._last_seen(), has_run=progress.has_run, time_used=progress.time_used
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
        facts = {"has_run": self._progress.has_run, "has_stalled_rank": self._rank_stall() is not None}
        return limits.next_limit(self._request, self._status, quiet_since, **facts)

    def _rank_stall(self) -> RankStall | None:
        if not (self._status and (limit := self._request.limits.rank_stall_timeout)):
            return None
        # No rank takes a step while an elastic job regroups or waits for nodes.
        since, status = (
            max(self._watching_since, self._paused_until),
            self._progress.membership.applied_to(self._status),
        )
        return RankStallCheck(self._output.ranks, status, limit, since).stall()

    async def _enforce(self, status: BackendStatus) -> None:
        if self._next_limit().limit in (limits.STALL, limits.RANK_STALL):
            await self._streams.reopen()
            await asyncio.sleep(_STALL_RECHECK_SECONDS)
            if not self._streams.all_connected:
                self._watching_since = time.monotonic()
        due, reason = self._next_limit(), status.reason
        if due.seconds_left > 0 or due.limit == FAILOVER_LIMIT:
            return
        if due.limit == limits.STALL:
            reason = job_stall_report(self._progress.membership.applied_to(status), self._output)
        elif due.limit == limits.RANK_STALL and (stall := self._rank_stall()):
            reason = stall.report
            self._progress.set_stalled_rank(stall.culprit)
        await self._backend.cancel(self._ref, Stop(ending=JobState.TIMED_OUT, reason=reason, limit=due.limit))
        self._stop_requested = True
        self._log.warning("%s has reached its %s, and is told to stop.", self._ref.submission, due.limit)

    def _last_seen(self) -> str:
        if self._status is None:
            return f"{self._ref.submission} could not be seen."
        reason = f": {self._status.reason}" if self._status.reason else ""
        return f"{self._ref.submission} was last seen {self._status.state.value}{reason}."
