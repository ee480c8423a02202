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
from airflow_provider_distjob._airflow.stop_process import StopAttempt, StopProcess
from airflow_provider_distjob.lifecycle.submission.machine import is_abandoned
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.spec.ref import JobRef

log = logging.getLogger(__name__)

SWEEP_SECONDS = 10
GRACE_SECONDS = {"SchedulerJob": 15, "TriggererJob": 45}
"""The wait before stopping an orphan. Its own task goes first. A triggerer, whose permissions may differ, is last."""
_MAX_BACKOFF_SECONDS = 15 * 60
_GIVE_UP_SECONDS = 24 * 60 * 60
_BATCH_SIZE = 500
_Records = dict[tuple[int, datetime.datetime], TaskRecord | None]
"""A cache of records by row id and update time, so that each version is read once."""


@dataclass
class _Orphan:
    ref: JobRef
    since: float
    next_attempt: float
    attempt: StopAttempt | None = None
    """The attempt in flight, if any."""
    was_tried: bool = False


class Sweeper:
    def __init__(self, grace: float, stop_process: StopProcess) -> None:
        self._grace = grace
        self._stop_process = stop_process
        self._attempts: list[StopAttempt] = []
        self._records: _Records = {}
        self._orphans: dict[str, _Orphan] = {}
        self._warned_about: set[str] = set()

    def sweep(self, now: float) -> None:
        """Look for orphans once, and start stopping those that are due. ``now`` is on the monotonic clock."""
        self._collect_attempts(now)
        records, candidates = self._candidates()
        found = {ref.name: ref for ref in candidates if self._is_orphan(ref)}
        # Replace the cache only after every query has succeeded: for a deleted run, it is the only proof of ownership.
        self._records = records
        self._orphans = {
            name: self._orphans.get(name) or _Orphan(ref, now, now + self._grace) for name, ref in found.items()
        }
        self._start_attempt(now)
        if not self._attempts:
            self._stop_process.close_if_old()

    def _start_attempt(self, now: float) -> None:
        due = [orphan for orphan in self._orphans.values() if orphan.next_attempt <= now and not orphan.attempt]
        if due:
            # New orphans go first, so that jobs which cannot be stopped do not crowd them out.
            batch = sorted(due, key=lambda orphan: orphan.was_tried)[:_BATCH_SIZE]
            self._attempts.append(attempt := self._stop_process.request([orphan.ref for orphan in batch]))
            for orphan in batch:
                orphan.attempt, orphan.was_tried = attempt, True
                orphan.next_attempt = now + min((now - orphan.since) / 2, _MAX_BACKOFF_SECONDS)

    def _collect_attempts(self, now: float) -> None:
        results = {attempt: ended for attempt in self._attempts if (ended := attempt.poll()) is not None}
        self._attempts = [attempt for attempt in self._attempts if attempt not in results]
        failed = []
        for orphan in list(self._orphans.values()):
            if orphan.attempt in results:
                ended, orphan.attempt = results[orphan.attempt], None
                if orphan.ref.name in ended:
                    del self._orphans[orphan.ref.name]
                else:
                    failed.append(orphan)
        for orphan in failed:
            if now - orphan.since > _GIVE_UP_SECONDS:
                self._give_up(orphan.ref)

    def _candidates(self) -> tuple[_Records, list[JobRef]]:
        """The open records, and the jobs that may be orphans. One query rules out the jobs whose task is alive."""
        rows, cached = database.open_rows(), self._records
        fresh = database.read_records([row.id for row in rows if (row.id, row.updated_at) not in cached])
        if None in fresh.values() and None not in cached.values():
            log.warning("Some tasks' records cannot be read here, so their jobs are left to `airflow distjob gc`.")
        records: _Records = {}
        refs = [orphan.ref for orphan in self._orphans.values()]
        for row in rows:
            key = (row.id, row.updated_at)
            record = records[key] = fresh.get(row.id) or cached.get(key)
            if record and (row.task is None or is_abandoned(record, row.task)):
                refs.append(record.ref)
        refs += [record.left_behind for record in fresh.values() if record and record.left_behind]
        # A record can be deleted, with its run or alone, so a job whose record is no longer open is checked once more.
        still_open = {record.ref.name for record in records.values() if record}
        refs += [record.ref for record in cached.values() if record and record.ref.name not in still_open]
        self._warned_about &= still_open
        return records, list({ref.name: ref for ref in refs}.values())

    def _is_orphan(self, ref: JobRef) -> bool:
        task = database.find_owning_task(ref, was_seen_here=True)
        if task is None and ref.name not in self._warned_about:
            self._warned_about.add(ref.name)
            log.warning(
                "%s is left alone: its task instance was deleted, but its run may make it again.", ref.submission
            )
        return bool(task and is_abandoned(task.record, task.status))

    def _give_up(self, ref: JobRef) -> None:
        log.warning("%s could not be stopped for a day, and is left to `airflow distjob gc`.", ref.submission)
        del self._orphans[ref.name]
        self._records = {key: old for key, old in self._records.items() if not old or old.ref.name != ref.name}
        if task := database.find_owning_task(ref):
            task.store.stop_sweeping()


def why_disabled() -> str | None:
    """Say why the sweeper is off, or None if it is on. An invalid setting counts as off, to be safe."""
    effect = "so a job that its task leaves behind runs on until `airflow distjob gc --delete`"
    try:
        is_on = conf.getboolean("distjob", "stop_orphans", fallback=True)
    except AirflowConfigException:
        value = conf.get("distjob", "stop_orphans")
        return f"[distjob] stop_orphans is {value!r}, which counts as off, {effect}. Set it to True or False."
    return None if is_on else f"[distjob] stop_orphans is off, {effect}."


def start(job: Any) -> None:
    """Start the sweeper's thread. ``job`` is the Airflow service that is starting, whose type is not set yet."""
    if reason := why_disabled():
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
