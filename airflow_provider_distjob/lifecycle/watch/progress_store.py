"""Saves a watcher's progress in its task's XCom: soon after a change, but not often."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.lifecycle.logs.storable import storable
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.services import Services, TaskKey, TryEndedError
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_PROGRESS, JOB_RESULT, JOB_SEEN, LINKS
from airflow_provider_distjob.spec.ref import JobRef

SAVE_SECONDS = 10
_FIRST_SAVE_SECONDS = 3
_LAST_SAVE_SECONDS = 3
_OVERWRITTEN = (
    "Airflow starts its log file anew when a triggerer takes up the same try again, so what that one had shown is "
    "gone. The log of %s is shown from its start."
)
_NEVER_UPLOADED = (
    "Airflow uploads a trigger's log only when the trigger ends, so what the last triggerer had shown may be gone. "
    "The log of %s is shown from its start."
)


async def start_progress(
    task: TaskKey, services: Services, places: Sequence[dict[str, Any]] = (), job_task: TaskKey | None = None
) -> None:
    """Save an empty progress, because Airflow logs an error when an XCom that does not exist is read."""
    empty = Progress(places=list(places), job_task=job_task).to_dict()
    await retry_transient(lambda: services.push_xcom(task, JOB_PROGRESS, empty), services.log, "save the progress")


async def save_places(task: TaskKey, services: Services, places: list[dict[str, Any]], *, is_nowhere: bool) -> None:
    """Call this only while no watcher runs. A job that is nowhere has no nodes to show, and no links."""

    async def update() -> None:
        progress = Progress.from_dict(await services.pull_xcom(task, JOB_PROGRESS) or {})
        for name in LINKS.keys() & progress.view.links.keys() if is_nowhere and progress.view else ():
            await services.push_xcom(task, LINKS[name], "")
        progress.set_places(places, is_nowhere=is_nowhere)
        await services.push_xcom(task, JOB_PROGRESS, progress.to_dict())

    await retry_transient(update, services.log, "save the progress")


class ProgressStore:
    def __init__(self, request: WatchRequest, services: Services, triggerer: int | None = None) -> None:
        self._triggerer = triggerer
        self._loses_earlier_logs = False
        self._task = request.task
        self._request = request
        self._announced_job = ""
        self._services = services
        self._log = services.log
        self._progress = Progress()
        self._unsaved = False
        self._pause = _FIRST_SAVE_SECONDS
        self._links: dict[str, str] = {}
        self._saver: asyncio.Task[None] | None = None

    async def load(self) -> None:
        task, services = self._task, self._services
        if self._triggerer is not None:
            self._loses_earlier_logs = await services.loses_earlier_trigger_logs()
        try:
            saved = task and await services.pull_xcom(task, JOB_PROGRESS)
            self._progress = Progress.from_dict(saved or {})
        except Exception as error:
            self._log.warning("Cannot tell how far the log has been read, so it is shown from the start: %s", error)

    def progress_for(self, ref: JobRef) -> Progress:
        has_shown_output, request, submission = bool(self._progress.cursors), self._request, ref.submission
        progress = self._progress = self._progress.for_submission(request.try_id, submission)
        progress.note_job(ref, request.earlier_time, is_own=request.owns_job)
        triggerer, self._triggerer = self._triggerer, None
        if triggerer is None:
            return progress
        is_overwritten = triggerer in progress.triggerers
        if is_overwritten or (self._loses_earlier_logs and progress.triggerers):
            # A job with several places defers again after each wait, whose reasons its task has kept.
            if has_shown_output or not progress.places:
                self._log.warning(_OVERWRITTEN if is_overwritten else _NEVER_UPLOADED, submission)
            progress.rewind_logs()
            # Until this is saved, a triggerer that takes over would skip the lines that are gone.
            self._pause = 0
            self.note_change()
        progress.add_triggerer(triggerer)
        return progress

    def note_change(self) -> None:
        self._unsaved = True
        if self._task and (self._saver is None or self._saver.done()):
            self._saver = asyncio.create_task(self._save_later())

    def discard(self) -> None:
        """Stop saving. The try is over, and a late write would land in the next try's XCom."""
        self._task = None

    async def close(self) -> None:
        if self._saver:
            self._saver.cancel()
            await asyncio.gather(self._saver, return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._save(), _LAST_SAVE_SECONDS)

    async def _save_later(self) -> None:
        while self._unsaved and self._task:
            await asyncio.sleep(self._pause)
            self._pause = SAVE_SECONDS
            await self._save()

    async def _save_result(self, task: TaskKey) -> None:
        """Keep a copy of the result. A cluster may remove an idle node, with its logs, before the task resumes."""
        progress = self._progress
        if (message := progress.unsaved_result) is not None:
            copy = {"version": 1, "at": progress.result_at, "value": storable(message.get("value"))}
            await self._services.push_xcom(task, JOB_RESULT, copy)
            progress.note_result_saved(message)

    async def _save_links(self, task: TaskKey) -> None:
        links = self._progress.view.links if self._progress.view else {}
        for name, key in LINKS.items():
            if links.get(name) != self._links.get(name):
                await self._services.push_xcom(task, key, links.get(name, ""))
        self._links = links

    async def _announce_job(self, task: TaskKey) -> None:
        if not self._request.owns_job and (name := self._progress.job_name) != self._announced_job:
            await self._services.push_xcom(task, JOB_SEEN + name, True)
            self._announced_job = name

    async def _save(self) -> None:
        if self._task and self._unsaved:
            task, self._unsaved = self._task, False
            try:
                await self._save_result(task)
                await self._services.push_xcom(task, JOB_PROGRESS, self._progress.to_dict())
                await self._save_links(task)
                await self._announce_job(task)
            except BaseException as error:
                self._unsaved = True
                if not isinstance(error, Exception):
                    raise
                if isinstance(error, TryEndedError):
                    return
                self._log.warning("Cannot save how far the log has been read, so a restart may repeat lines: %s", error)
