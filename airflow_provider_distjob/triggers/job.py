"""The trigger that follows a job."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.cancellation import forward_first_cancel, wait_despite_cancels
from airflow_provider_distjob._airflow.event_gate import EventGate
from airflow_provider_distjob._airflow.heap_freezer import HEAP_FREEZER
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob._airflow.start_pacing import until_turn_to_start
from airflow_provider_distjob.backends.retry import RETRY_SECONDS
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.submission import interruption
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import TaskStatus
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore


class JobTrigger(BaseTrigger):
    """Follows a job, shows its output in the task's log, and fires once with its verdict.

    The event has ``state`` (None if the wait ended without an answer), ``message`` and ``summary``; and ``job``
    and ``try_id``, which identify the job and the try.

    :param job: a job reference, as a dict.
    :param settings: ``until`` (``"running"`` or ``"finished"``), ``deadline`` and ``log_ranks``. The operators
        also pass internal settings.
    """

    def __init__(self, job: Mapping[str, Any] | None = None, **settings: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._request = WatchRequest.from_dict({"job": job, **settings})
        self._progress_store: ProgressStore | None = None
        self._stopping: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.JobTrigger", self._request.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        request, gate, services = self._request, EventGate(self), AirflowServices(self.log)
        is_inline = self.task_instance is None and sdk.in_test_command()
        self._progress_store = ProgressStore(request, services, sdk.triggerer_id())
        try:
            with HEAP_FREEZER:
                await until_turn_to_start()
                verdict = await forward_first_cancel(follow(request, services, self._progress_store))
            await self._progress_store.close()
            event = await gate.event({**verdict.to_dict(), "try_id": request.try_id})
        except (asyncio.CancelledError, KeyboardInterrupt) as cancellation:
            # The test commands do not call on_kill after Ctrl-C.
            if is_inline and request.owns_job and request.job:
                status = TaskStatus(None, ending="was interrupted")
                await interruption.stop_if_abandoned(TaskRecord.for_job(request.job), status, services)
            elif cancellation.args:
                # A message means a user's action, not a shutdown. Start now, as the next cancel may pre-empt on_kill.
                self._start_stopping_job()
            raise
        yield event

    async def on_kill(self) -> None:
        self._start_stopping_job()
        if self._stopping:
            await asyncio.wait([self._stopping])

    async def cleanup(self) -> None:
        if self._stopping:
            await wait_despite_cancels(self._stopping, math.inf)
        if self._progress_store:
            await self._progress_store.close()

    def _start_stopping_job(self) -> None:
        if self._progress_store:
            self._progress_store.discard()
        job, task = self._request.job, self._request.task
        if self._request.owns_job and job and task and not self._stopping:
            stop = interruption.stop_for_killed_trigger(job, task, AirflowServices(self.log))
            self._stopping = asyncio.create_task(interruption.warn_if_stop_fails(stop, job, RETRY_SECONDS, self.log))
