"""What a scale task does. The same code runs in a waiting task and in a trigger."""

import time
from typing import ClassVar, Literal

from airflow_provider_distjob.backends.api import Backend, Resizable
from airflow_provider_distjob.backends.logger import Logger, SilentLogger
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.builders.elasticity import WHAT_IS_ELASTIC
from airflow_provider_distjob.exceptions import InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.connections import OpenBackends, redactor_for
from airflow_provider_distjob.lifecycle.follow import job_of_task
from airflow_provider_distjob.lifecycle.generations import wait_for_resubmit
from airflow_provider_distjob.lifecycle.resize.capacity import read_capacity
from airflow_provider_distjob.lifecycle.resize.clusters import ClusterResizeRequest, scale_cluster
from airflow_provider_distjob.lifecycle.resize.resizer import Resizer, cannot_resize
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchRequest
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.lifecycle.watch.recorder import StatusRecorder
from airflow_provider_distjob.spec.base import Stored
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState, ElasticStatus, HostChangeScript, Resize
from airflow_provider_distjob.spec.status import BackendStatus, JobState

_WARM_UP_SECONDS = 60
_SETTLING_SECONDS = 180
"""How long past a resize's deadline to wait for nodes to leave, or for the job to return to its old size."""


class JobResizeRequest(Stored):
    described_as: ClassVar[str] = "scale trigger"

    target: WatchRequest
    """The job to resize. The deadline in it is the task's ``execution_timeout``."""
    asker: str
    attempt: str
    workers: int | Literal["auto"] | None = None
    by: int = 0
    seconds: float
    tries: int = 1
    notice: HostChangeScript | None = None
    try_id: str = ""


Sizes = dict[str, int]


async def scale(request: JobResizeRequest | ClusterResizeRequest, services: Services) -> Sizes:
    """Carry out a request. Raises ``InvalidJobError`` if it is refused, and ``ScaleError`` if it does not work."""
    if isinstance(request, ClusterResizeRequest):
        return await scale_cluster(request, services)
    found = request.target.job or await job_of_task(request.target, services)
    if isinstance(found, Verdict):
        raise ScaleError(f"There is no running job to resize. {found.message}")
    ref, log = found, services.log
    async with OpenBackends(services) as backends:
        store = ProgressStore(request.target, services)
        backends.push_async_callback(store.close)
        await store.load()
        while True:
            if not isinstance(backend := await backends.of(ref), Resizable):
                raise InvalidJobError(f"{ref.submission} cannot be resized: {cannot_resize(backend)}.")
            recorder = StatusRecorder(ref, store, await redactor_for(ref.secrets, services), SilentLogger())
            attempts, deadline = _ResizeAttempts(backend, ref, request, recorder, log), request.target.deadline
            ending = await attempts.run()
            if not isinstance(ending, BackendStatus):
                return ending
            try:
                later = await wait_for_resubmit(backend, ref, ending.state, ending.limit, deadline, services)
            except TimeoutError:
                raise ScaleError(f"{ref.submission} has ended ({ending.state}), and is not back in time.") from None
            if isinstance(later, JobRef):
                ref = later
            elif ending.state in (JobState.PREEMPTED, JobState.MISSING):
                raise ScaleError(f"{ref.submission} was preempted or is gone, and was not submitted again.")
            else:
                return await attempts.after_job_ended(ending.state, ending.elastic)


class _ResizeAttempts:
    def __init__(
        self, backend: Backend, ref: JobRef, request: JobResizeRequest, recorder: StatusRecorder, log: Logger
    ) -> None:
        self._recorder = recorder
        self._backend = backend
        self._ref = ref
        self._request = request
        self._log = log
        self._resizer = Resizer(backend, ref, log)
        self._idle_since = self._at_work_since = 0.0

    async def run(self) -> Sizes | BackendStatus:
        """Returns the sizes before and after, or the job's last status if this generation ends first."""
        ref, resizer = self._ref, self._resizer
        while True:
            status = await retry_transient(lambda: self._backend.status(ref), self._log, f"see {ref.submission}")
            self._recorder.record(status)
            if status.state.is_finished:
                return status
            if not status.is_at_work:
                self._give_up_if_late()
                resizer.log_once(f"Waiting for {ref.submission} to run. It is {status.state}.")
            elif status.elastic is None:
                raise InvalidJobError(f"{ref.submission} is not elastic, so it keeps its size. {WHAT_IS_ELASTIC}")
            elif status.elastic.size.pending:
                await resizer.step(status.elastic)
            elif sizes := await self._between_changes(status.elastic):
                return sizes
            await resizer.pause()

    def _give_up_if_late(self) -> None:
        if self._request.target.is_overdue:
            raise ScaleError(f"The task reached its execution_timeout before it could resize {self._ref.submission}.")

    async def _between_changes(self, elastic: ElasticStatus) -> Sizes | None:
        size, request = elastic.size, self._request
        unsettled = await self._resizer.unsettled_part(elastic)
        if unsettled and not request.target.is_overdue and time.time() < size.changes[-1].deadline + _SETTLING_SECONDS:
            self._resizer.log_once(f"Settling at {size.workers} workers: {unsettled}.")
            return None
        own_resizes = [change for change in size.changes if change.asker == request.asker]
        if own_resizes and own_resizes[-1].state == "done":
            if unsettled:
                raise ScaleError(f"{self._ref.submission} runs on {size.workers} workers, but {unsettled}.")
            before, after = own_resizes[-1].before, own_resizes[-1].after
            self._log.info("%s went from %d to %d workers.", self._ref.submission, before, after)
            return {"before": before, "after": after}
        failed = [change for change in own_resizes if change.attempt == request.attempt]
        if len(failed) >= request.tries:
            last = failed[-1]
            now = f"It goes on with {last.before}"
            if unsettled:
                now = f"It was told to stay at {last.before}, but {unsettled}"
            raise ScaleError(
                f"{self._ref.submission} did not go from {last.before} to {last.after} workers: "
                f"{last.reason.rstrip('.')}. {now}."
            )
        if failed:
            self._resizer.log_once(f"Trying again ({len(failed)} of {request.tries - 1}), since {failed[-1].reason}")
        return await self._begin(elastic)

    async def _begin(self, elastic: ElasticStatus) -> Sizes | None:
        size, request, name = elastic.size, self._request, self._ref.submission
        self._give_up_if_late()
        if await self._is_warming_up(elastic):
            self._resizer.log_once(f"Waiting for the ranks of {name} to begin their work.")
            return None
        is_auto = request.workers == "auto"
        reported = await self._resizer.size_reported_by_job(elastic) if size.workers is None or is_auto else {}
        before = size.workers or reported.get("workers")
        if not before:
            self._idle_since = self._idle_since or time.monotonic()
            if time.monotonic() - self._idle_since > request.seconds:
                raise ScaleError(f"No actor of {name} has started within scale_timeout, so it is left as it is.")
            self._resizer.log_once(f"Waiting for the actors of {name} to start.")
            return None
        if request.workers == "auto":
            after = await self._auto_size(size, before, reported.get("room"))
        else:
            after = request.workers or before + request.by
        if not size.min_nodes <= after <= size.max_nodes:
            raise InvalidJobError(
                f"{name} has {before} workers, and {after} is outside its range of "
                f"{size.min_nodes} to {size.max_nodes}. Ask for a size within it, "
                "or submit the job with other min_workers and max_workers."
            )
        if request.notice and not size.accepts_script:
            raise InvalidJobError(f"The request has a script, which runs on an ET job's launcher. {name} has none.")
        if after == size.workers:
            self._log.info("%s already has %d workers.", name, after)
            return {"before": before, "after": after}
        limit = request.target.deadline.timestamp() if request.target.deadline else float("inf")
        change = Resize(
            asker=request.asker,
            attempt=request.attempt,
            before=before,
            after=after,
            deadline=min(limit, time.time() + request.seconds),
            notice=request.notice,
        )
        await self._resizer.store(size.with_resize_begun(change))
        return None

    async def _is_warming_up(self, elastic: ElasticStatus) -> bool:
        """Ranks that have yet to reach their ``ElasticLoop`` would be restarted, and never train at the first size."""
        self._at_work_since = self._at_work_since or time.monotonic()
        size, waited = elastic.size, time.monotonic() - self._at_work_since
        if not self._ref.is_function or size.is_pool or size.changes or waited > _WARM_UP_SECONDS:
            return False
        reported = await self._resizer.size_reported_by_job(elastic)
        return bool(reported) and reported["workers"] is None

    async def _auto_size(self, size: ElasticState, before: int, room: int | None) -> int:
        need, explanation = size.need, "The pool says so."
        if room is None and need is None:
            raise InvalidJobError("workers is 'auto', but what a manifest's worker needs is not known. Give a number.")
        if room is None and need:
            alone = need.model_copy(update={"beside": (0, 0, 0)})
            room, explanation = await read_capacity(self._backend, alone, self._log)
        after = min(size.max_nodes, before + (room or 0))
        self._log.info(
            "workers is auto, which comes to %d: it has %d, %d more fit, and its most is %d. %s",
            *(after, before, room, size.max_nodes, explanation),
        )
        return after

    async def after_job_ended(self, state: JobState, elastic: ElasticStatus | None) -> Sizes:
        own_resizes = [one for one in elastic.size.changes if one.asker == self._request.asker] if elastic else []
        if elastic and own_resizes and own_resizes[-1].state != "undone":
            last = own_resizes[-1]
            reported = {} if last.state == "done" else await self._resizer.size_reported_by_job(elastic)
            if last.state == "done" or reported.get("workers") == last.after:
                return {"before": last.before, "after": last.after}
            what = "its new workers never joined" if last.after > last.before else "it had not yet let go of any"
            raise ScaleError(f"{self._ref.submission} has ended ({state}), and {what}.")
        if own_resizes:
            last = own_resizes[-1]
            change = f"from {last.before} to {last.after} workers was taken back: {last.reason.rstrip('.')}"
            raise ScaleError(f"{self._ref.submission} has ended ({state}). The change {change}.")
        raise ScaleError(f"{self._ref.submission} has ended ({state}), so there is nothing to resize.")
