"""Saves a watcher's progress in its task's XCom: soon after a change, but not often."""

from __future__ import annotations

import asyncio
import contextlib

from airflow_provider_distjob.lifecycle import airflow_side
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.logger import Logger
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.storable import storable
from airflow_provider_distjob.lifecycle.verdict import Assignment

SAVE_SECONDS = 10
_FIRST_SAVE_SECONDS = 3
_LAST_SAVE_SECONDS = 3
_MOST_TRIGGERERS = 50
_OVERWRITTEN = (
    "Airflow starts its log file anew when a triggerer takes up the same try again, so what that one had shown is "
    "gone. The log of %s is shown from its start."
)


async def start_journal(task: TaskKey) -> None:
    """Airflow logs an error when an XCom that does not exist is read."""
    await airflow_side.push(task, airflow_side.JOB_PROGRESS, Progress().to_dict())


class Journal:
    def __init__(self, assignment: Assignment, log: Logger, triggerer: int | None = None) -> None:
        self._triggerer = triggerer
        self._task = assignment.task
        self._try_id = assignment.try_id
        self._log = log
        self._progress = Progress()
        self._unsaved = False
        self._pause = _FIRST_SAVE_SECONDS
        self._links: dict[str, str] = {}
        self._saver: asyncio.Task[None] | None = None

    async def load(self) -> None:
        try:
            saved = self._task and await airflow_side.pull(self._task, airflow_side.JOB_PROGRESS)
            self._progress = Progress.from_dict(saved or {})
        except Exception as error:
            self._log.warning("Cannot tell how far the log has been read, so it is shown from the start: %s", error)

    def turn_to(self, submission: str) -> Progress:
        progress = self._progress = self._progress.turned_to(self._try_id, submission)
        triggerer, self._triggerer = self._triggerer, None
        if triggerer in progress.triggerers:
            self._log.warning(_OVERWRITTEN, submission)
            if progress.cursors:
                progress.cursors, progress.marks, progress.metrics = {}, {}, {}
        elif triggerer is not None:
            progress.triggerers = [*progress.triggerers[-_MOST_TRIGGERERS:], triggerer]
        return progress

    def note_change(self) -> None:
        self._unsaved = True
        if self._task and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save_later())

    def discard(self) -> None:
        """The try is over, and a late write would land in the next one."""
        self._task = None

    async def close(self) -> None:
        if self._saver:
            self._saver.cancel()
            await asyncio.gather(self._saver, return_exceptions=True)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._save(), _LAST_SAVE_SECONDS)

    async def _save_later(self) -> None:
        while self._unsaved and self._task:
            await asyncio.sleep(self._pause)
            self._pause = SAVE_SECONDS
            await self._save()

    async def _save_result(self, task: TaskKey) -> None:
        """A cluster may remove an idle node, and its pods' logs, before the task gets a worker again."""
        progress = self._progress
        if (message := progress.unsaved_result) is not None:
            spare = {"version": 1, "at": progress.result_at, "value": storable(message.get("value"))}
            await airflow_side.push(task, airflow_side.JOB_RESULT, spare)
            if progress.unsaved_result is message:
                progress.unsaved_result = None

    async def _save_links(self, task: TaskKey) -> None:
        links = self._progress.view.links if self._progress.view else {}
        for name, key in airflow_side.LINKS.items():
            if links.get(name) != self._links.get(name):
                await airflow_side.push(task, key, links.get(name, ""))
        self._links = links

    async def _save(self) -> None:
        if self._task and self._unsaved:
            task, self._unsaved = self._task, False
            try:
                await self._save_result(task)
                await airflow_side.push(task, airflow_side.JOB_PROGRESS, self._progress.to_dict())
                await self._save_links(task)
            except BaseException as error:
                self._unsaved = True
                if not isinstance(error, Exception):
                    raise
                self._log.warning("Cannot save how far the log has been read, so a restart may repeat lines: %s", error)
