"""Drives a resize of an elastic job to its end, whoever began it. Every step is safe to repeat."""

import asyncio
import time
from typing import Any

from airflow_provider_distjob.backends.api import Backend, Resizable, ScalesClusters
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.backends.retry import Backoff, retry_transient
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.runtime.protocol.messages import Decoder
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState, ElasticStatus
from airflow_provider_distjob.spec.status import JobState

_POLLING = Polling(shortest=0.25, longest=5, share_of_age=1 / 30)
ABANDONED_SECONDS = 30
"""How long after a resize's deadline the job's own task takes it over."""


def cannot_resize(backend: Backend) -> str:
    """The reason to give for a backend that is not ``Resizable``."""
    reason = f"{backend.title} cannot change a running job"
    if isinstance(backend, ScalesClusters):
        return f"{reason}. Only its cluster can be sized, with ElasticScaleOperator's compute"
    return reason


class Resizer:
    def __init__(self, backend: Backend, ref: JobRef, log: Logger) -> None:
        self._backend = backend
        self._ref = ref
        self._log = log
        self._last_logged = ""
        self._began = time.monotonic()

    async def store(self, size: ElasticState) -> None:
        if isinstance(backend := self._backend, Resizable):
            await retry_transient(lambda: backend.resize(self._ref, size), self._log, "resize the job")

    async def size_reported_by_job(self, elastic: ElasticStatus) -> dict[str, Any]:
        """The last size message in the job's log, or an empty dict."""
        if not (replica := elastic.reporter or elastic.size.leader_replica):
            return {}
        lines = await retry_transient(lambda: self._backend.tail(self._ref, replica), self._log, "read the log")
        decoder = Decoder(self._ref.nonce)
        frames = (decoder.parse(line).frame for line in reversed(lines) if b":size:" in line)
        return next((decoder.assemble(frame) or {} for frame in frames if frame and frame.kind == "size"), {})

    async def step(self, elastic: ElasticStatus) -> None:
        """Complete the pending resize if the job has reached the new size, or undo it if the job cannot."""
        size, change = elastic.size, elastic.size.pending
        if change is None:
            return
        await self.store(size)
        reported = await self.size_reported_by_job(elastic)
        problem = reported.get("problem") if reported.get("revision") == size.revision else None
        waits_for = self._waits_for(elastic, reported)
        if waits_for is None and not problem:
            await self.store(size.with_resize_ended())
        elif problem or elastic.hopeless:
            await self.store(size.with_resize_ended(problem or elastic.reason))
        elif time.time() > change.deadline:
            await self.store(size.with_resize_ended(f"its time ran out while {waits_for}"))
        else:
            self.log_once(f"Going from {change.before} to {change.after} workers: {waits_for}.")

    async def unsettled_part(self, elastic: ElasticStatus) -> str | None:
        """What has yet to settle after the last resize, such as nodes that are still leaving, if anything."""
        size = elastic.size
        if not size.changes or size.workers is None:
            return None
        if (elastic.present or 0) > size.workers:
            unsettled: str | None = f"{(elastic.present or 0) - size.workers} node(s) are still leaving"
        elif size.changes[-1].state == "undone":
            unsettled = self._waits_for(elastic, await self.size_reported_by_job(elastic))
        else:
            unsettled = None if elastic.present is not None or size.is_pool else "the job has not taken it in"
        if unsettled:
            await self.store(size)
        return unsettled

    async def finish_if_abandoned(self, deadline: float) -> None:
        """Finish a resize whose task has died. Otherwise nodes that were to leave would stay until the job ends."""
        await asyncio.sleep(deadline + ABANDONED_SECONDS - time.time())
        backoff = Backoff(self._log, "finish a resize")
        while True:
            try:
                status = await self._backend.status(self._ref)
                change = status.elastic and status.elastic.size.pending
                if not (status.elastic and change and change.deadline == deadline and status.state is JobState.RUNNING):
                    return
                self._log.warning("The task that began a resize did not finish it, so this one does.")
                await self.step(status.elastic)
                await self.pause()
            except BackendError as error:
                await backoff.wait(error)

    def log_once(self, text: str) -> None:
        if text != self._last_logged:
            self._last_logged = text
            self._log.info("%s", text)

    async def pause(self) -> None:
        await asyncio.sleep(_POLLING.pause(self._began))

    @staticmethod
    def _waits_for(elastic: ElasticStatus, reported: dict[str, Any]) -> str | None:
        size = elastic.size
        if size.leader_replica and reported.get("revision", -1) < size.revision:
            return elastic.reason or "the job has not taken it in"
        if size.leader_replica and reported.get("workers") != size.workers:
            return elastic.reason or str(reported.get("note") or "the job has not taken it in")
        running, wanted = elastic.running or 0, size.workers or 0
        if not size.is_pool and (running < wanted or (running > wanted and not size.leader_replica)):
            return elastic.reason or f"{running} of {wanted} workers run"
        return None
