"""The orphan sweeper: a thread in each scheduler and triggerer that finds the jobs whose task will not run again.

The thread only reads the metadata database. A short-lived process does the stopping, so that no backend's SDK, login
plugin or hung request gets into the scheduler.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow.configuration import conf

from airflow_provider_distjob._airflow import database, orphans
from airflow_provider_distjob.lifecycle.submission.machine import next_action
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import Leave, TaskStatus
from airflow_provider_distjob.spec.ref import JobRef

log = logging.getLogger(__name__)

SWEEP_SECONDS = 10
GRACE_SECONDS = {"SchedulerJob": 15, "TriggererJob": 45}
"""The task's own worker or trigger goes first, then a scheduler, then a triggerer, which may have other rights."""
_LONGEST_PAUSE_SECONDS = 15 * 60
_GIVE_UP_SECONDS = 24 * 60 * 60
_BATCH = 500
_Records = dict[tuple[int, datetime.datetime], TaskRecord | None]
"""By row and time of writing, so that each is read once."""


@dataclass
class _Suspect:
    ref: JobRef
    since: float
    next_attempt: float


class Sweeper:
    def __init__(self, grace: float, stop_jobs: Callable[[Sequence[JobRef]], Collection[str]]) -> None:
        """``stop_jobs`` gives the names of those that need nothing more."""
        self._grace = grace
        self._stop_jobs = stop_jobs
        self._records: _Records = {}
        self._left_behind: set[str] = set()
        self._suspects: dict[str, _Suspect] = {}
        self._doubted: set[str] = set()

    def sweep(self, now: float) -> None:
        """``now`` is on the monotonic clock."""
        records, candidates = self._candidates()
        left_behind = {one.left_behind.name for one in records.values() if one and one.left_behind}
        found = {ref.name: ref for ref in candidates if self._is_orphan(ref, left_behind | self._left_behind)}
        # Only now that no query can fail: for a deleted run, the earlier record is the only proof of ownership.
        self._records, self._left_behind = records, (left_behind | self._left_behind) & found.keys()
        self._suspects = {
            name: self._suspects.get(name) or _Suspect(ref, now, now + self._grace) for name, ref in found.items()
        }
        due = sorted((one for one in self._suspects.values() if one.next_attempt <= now), key=lambda one: -one.since)
        for suspect in due[:_BATCH]:
            suspect.next_attempt = now + min((now - suspect.since) / 2, _LONGEST_PAUSE_SECONDS)
        ended = self._stop_jobs([suspect.ref for suspect in due[:_BATCH]]) if due else ()
        for suspect in due:
            if suspect.ref.name in ended:
                del self._suspects[suspect.ref.name]
            elif now - suspect.since > _GIVE_UP_SECONDS:
                self._give_up(suspect.ref)

    def _candidates(self) -> tuple[_Records, list[JobRef]]:
        """The open records, and the jobs worth a closer look. One query rules out those whose task is plainly alive."""
        rows, earlier = database.open_rows(), self._records
        unread = database.read_records([row.id for row in rows if (row.id, row.updated_at) not in earlier])
        if None in unread.values() and None not in earlier.values():
            log.warning("Some tasks' records cannot be read here, so their jobs are left to `airflow distjob gc`.")
        records: _Records = {}
        refs = [suspect.ref for suspect in self._suspects.values()]
        for row in rows:
            key = (row.id, row.updated_at)
            record = records[key] = unread.get(row.id) or earlier.get(key)
            if record and (row.task is None or _is_abandoned(record, row.task)):
                refs.append(record.ref)
        refs += [record.left_behind for record in unread.values() if record and record.left_behind]
        # Deleting a run deletes its records, so a job whose record is no longer open needs a last look.
        still_open = {record.ref.name for record in records.values() if record}
        refs += [record.ref for record in earlier.values() if record and record.ref.name not in still_open]
        self._doubted &= still_open
        return records, list({ref.name: ref for ref in refs}.values())

    def _is_orphan(self, ref: JobRef, left_behind: Collection[str]) -> bool:
        task = database.task_of_job(ref, was_seen_here=True)
        if task is None and ref.name not in self._doubted:
            self._doubted.add(ref.name)
            log.warning(
                "%s is left alone: its task instance was deleted, but its run may make it again.", ref.submission
            )
        # A try names its next job only after it has seen to the one before, or has noted that it could not.
        is_seen_to = task and task.status.job_name not in (None, ref.name) and ref.name not in left_behind
        return bool(task and not is_seen_to and _is_abandoned(task.record, task.status))

    def _give_up(self, ref: JobRef) -> None:
        log.warning("%s could not be stopped for a day, and is left to `airflow distjob gc`.", ref.submission)
        del self._suspects[ref.name]
        self._records = {key: one for key, one in self._records.items() if not one or one.ref.name != ref.name}
        if task := database.task_of_job(ref):
            task.store.stop_sweeping()


def _is_abandoned(record: TaskRecord, task: TaskStatus) -> bool:
    return not isinstance(next_action(record, task, None), Leave)


def stop_in_another_process(refs: Sequence[JobRef]) -> list[str]:
    with tempfile.TemporaryDirectory(prefix="distjob-orphans-") as folder:
        jobs, ended = Path(folder, "jobs.json"), Path(folder, "ended.json")
        jobs.write_text(json.dumps([ref.to_dict() for ref in refs]))
        # With no pipe and close_fds=False this is a posix_spawn. A worker that the executor forks at the same moment
        # would inherit a pipe, and keep it open.
        command = [sys.executable, "-m", orphans.__name__, str(jobs), str(ended)]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, close_fds=False, timeout=2 * orphans.STOP_SECONDS, check=True)
        return list(json.loads(ended.read_text()))


def start(job: Any) -> None:
    """``job`` is the Airflow service that is starting. It learns its own type a moment later."""
    if conf.getboolean("distjob", "stop_orphans", fallback=True):
        threading.Thread(target=_run, args=[job], name="distjob-sweeper", daemon=True).start()


def _run(job: Any) -> None:
    time.sleep(SWEEP_SECONDS)
    grace = GRACE_SECONDS.get(vars(job).get("job_type", ""))
    if grace is None:
        return
    sweeper, has_migrated = Sweeper(grace, stop_in_another_process), False
    while True:
        try:
            if not has_migrated:
                database.open_first_release_records()
                has_migrated = True
            sweeper.sweep(time.monotonic())
        except Exception:
            log.exception("The search for jobs that were left behind has failed, and will be tried again.")
        time.sleep(SWEEP_SECONDS)
