"""The orphan sweeper: a thread in each scheduler and triggerer that finds the jobs whose task will not run again.

The thread only reads the metadata database. Another process does the stopping, so that no backend's SDK, login
plugin or hung request gets into the scheduler.
"""

import datetime
import logging
import threading
import time
from dataclasses import dataclass
from typing import Any

from airflow.configuration import conf
from airflow.exceptions import AirflowConfigException

from airflow_provider_distjob._airflow import database
from airflow_provider_distjob._airflow.stop_process import Attempt, StopProcess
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
    attempt: Attempt | None = None
    """The one that is under way."""
    was_tried: bool = False


class Sweeper:
    def __init__(self, grace: float, stop_process: StopProcess) -> None:
        self._grace = grace
        self._stop_process = stop_process
        self._attempts: list[Attempt] = []
        self._records: _Records = {}
        self._suspects: dict[str, _Suspect] = {}
        self._doubted: set[str] = set()

    def sweep(self, now: float) -> None:
        """``now`` is on the monotonic clock."""
        self._collect_attempts(now)
        records, candidates = self._candidates()
        found = {ref.name: ref for ref in candidates if self._is_orphan(ref)}
        # Only now that no query can fail: for a deleted run, the earlier record is the only proof of ownership.
        self._records = records
        self._suspects = {
            name: self._suspects.get(name) or _Suspect(ref, now, now + self._grace) for name, ref in found.items()
        }
        self._start_attempt(now)
        if not self._attempts:
            self._stop_process.close_if_old()

    def _start_attempt(self, now: float) -> None:
        due = [one for one in self._suspects.values() if one.next_attempt <= now and not one.attempt]
        if due:
            # Jobs that could not be stopped before must not take the places of new ones.
            batch = sorted(due, key=lambda one: one.was_tried)[:_BATCH]
            self._attempts.append(attempt := self._stop_process.request([suspect.ref for suspect in batch]))
            for suspect in batch:
                suspect.attempt, suspect.was_tried = attempt, True
                suspect.next_attempt = now + min((now - suspect.since) / 2, _LONGEST_PAUSE_SECONDS)

    def _collect_attempts(self, now: float) -> None:
        results = {attempt: ended for attempt in self._attempts if (ended := attempt.poll()) is not None}
        self._attempts = [attempt for attempt in self._attempts if attempt not in results]
        failed = []
        for suspect in list(self._suspects.values()):
            if suspect.attempt in results:
                ended, suspect.attempt = results[suspect.attempt], None
                if suspect.ref.name in ended:
                    del self._suspects[suspect.ref.name]
                else:
                    failed.append(suspect)
        for suspect in failed:
            if now - suspect.since > _GIVE_UP_SECONDS:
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
        # A record can be deleted, with its run or alone, so a job whose record is no longer open needs a last look.
        still_open = {record.ref.name for record in records.values() if record}
        refs += [record.ref for record in earlier.values() if record and record.ref.name not in still_open]
        self._doubted &= still_open
        return records, list({ref.name: ref for ref in refs}.values())

    def _is_orphan(self, ref: JobRef) -> bool:
        task = database.task_of_job(ref, was_seen_here=True)
        if task is None and ref.name not in self._doubted:
            self._doubted.add(ref.name)
            log.warning(
                "%s is left alone: its task instance was deleted, but its run may make it again.", ref.submission
            )
        return bool(task and _is_abandoned(task.record, task.status))

    def _give_up(self, ref: JobRef) -> None:
        log.warning("%s could not be stopped for a day, and is left to `airflow distjob gc`.", ref.submission)
        del self._suspects[ref.name]
        self._records = {key: one for key, one in self._records.items() if not one or one.ref.name != ref.name}
        if task := database.task_of_job(ref):
            task.store.stop_sweeping()


def _is_abandoned(record: TaskRecord, task: TaskStatus) -> bool:
    return not isinstance(next_action(record, task, None), Leave)


def why_off() -> str | None:
    """A value that cannot be read turns it off too, since a job is never stopped in doubt."""
    effect = "so a job that its task leaves behind runs on until `airflow distjob gc --delete`"
    try:
        is_on = conf.getboolean("distjob", "stop_orphans", fallback=True)
    except AirflowConfigException:
        value = conf.get("distjob", "stop_orphans")
        return f"[distjob] stop_orphans is {value!r}, which counts as off, {effect}. Set it to True or False."
    return None if is_on else f"[distjob] stop_orphans is off, {effect}."


def start(job: Any) -> None:
    """``job`` is the Airflow service that is starting. It learns its own type a moment later."""
    if reason := why_off():
        log.warning("%s", reason)
    else:
        threading.Thread(target=_run, args=[job], name="distjob-sweeper", daemon=True).start()


def _run(job: Any) -> None:
    time.sleep(SWEEP_SECONDS)
    grace = GRACE_SECONDS.get(vars(job).get("job_type", ""))
    if grace is None:
        return
    sweeper, has_migrated = Sweeper(grace, StopProcess()), False
    while True:
        try:
            if not has_migrated:
                database.open_first_release_records()
                has_migrated = True
            sweeper.sweep(time.monotonic())
        except Exception:
            log.exception("The search for jobs that were left behind has failed, and will be tried again.")
        time.sleep(SWEEP_SECONDS)
