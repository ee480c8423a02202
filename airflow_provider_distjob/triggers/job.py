"""The trigger that follows a job."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_distjob.lifecycle import actions, airflow_side
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.journal import Journal
from airflow_provider_distjob.lifecycle.judge import BY_AIRFLOW
from airflow_provider_distjob.lifecycle.patience import PATIENCE_SECONDS
from airflow_provider_distjob.lifecycle.verdict import Assignment
from airflow_provider_distjob.spec import JobState
from airflow_provider_distjob.triggers.cancelling import cancelled_once, see_through
from airflow_provider_distjob.triggers.firing import until_safe_to_fire


class JobTrigger(BaseTrigger):
    """Follows a job, shows its output in the task's log, and fires once with its verdict.

    The event has ``state`` (None if the wait ended without an answer), ``message`` and ``summary``.

    :param job: a job reference, as a dict.
    :param settings: ``until`` (``"running"`` or ``"finished"``), ``deadline`` and ``log_ranks``. The operators
        pass more, which is theirs alone.
    """

    def __init__(self, job: Mapping[str, Any] | None = None, **settings: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._assignment = Assignment.from_dict({"job": job, **settings})
        self._journal: Journal | None = None
        self._stopping: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return "airflow_provider_distjob.triggers.JobTrigger", self._assignment.to_dict()

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        assignment = self._assignment
        inline = self.task_instance is None and airflow_side.in_test_command()
        self._journal = Journal(assignment, self.log, airflow_side.this_triggerer())
        try:
            verdict = await cancelled_once(follow(assignment, self.log, self._journal))
        except (asyncio.CancelledError, KeyboardInterrupt) as interruption:
            # Ctrl-C in a test command, which calls no on_kill.
            if inline and assignment.owns_job and assignment.job:
                await actions.request_stop(assignment.job, f"{BY_AIRFLOW}was interrupted", self.log)
            elif interruption.args:
                # Not a shutdown, which gives no message. The next cancel may come before Airflow gets to on_kill.
                self._begin_to_stop()
            raise
        await self._journal.close()
        await until_safe_to_fire(began)
        if verdict.state is JobState.MISSING:
            # This host may share the worker's name and not its disk, so the worker looks for itself.
            verdict = verdict.model_copy(update={"out_of_reach": True})
        yield TriggerEvent(verdict.to_dict())

    async def on_kill(self) -> None:
        self._begin_to_stop()
        if self._stopping:
            await asyncio.wait([self._stopping])

    async def cleanup(self) -> None:
        if self._stopping:
            await see_through(self._stopping, math.inf)
        if self._journal:
            await self._journal.close()

    def _begin_to_stop(self) -> None:
        if self._journal:
            self._journal.discard()
        job, task = self._assignment.job, self._assignment.task
        if self._assignment.owns_job and job and task and not self._stopping:
            stop = actions.stop_if_task_was_stopped(job, task, self.log)
            self._stopping = asyncio.create_task(actions.or_warn_of_orphan(stop, job, PATIENCE_SECONDS, self.log))
