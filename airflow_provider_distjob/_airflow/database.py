"""Reads tasks and their records from Airflow's metadata database, for the orphan sweeper and for ``gc``.

The queries use the tables rather than the ORM classes, whose names and filters differ between Airflow 3.3 and 3.4.
"""

import asyncio
import contextlib
import datetime
import json
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

import pendulum
from airflow.models.dagrun import DagRun
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import and_, select, update
from sqlalchemy.exc import SQLAlchemyError

from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.exceptions import DistJobError, InvalidJobError
from airflow_provider_distjob.lifecycle.services import Whereabouts
from airflow_provider_distjob.lifecycle.submission.record import (
    OPEN_RECORD_RETENTION,
    RECORD_KEY,
    ClearMark,
    TaskRecord,
)
from airflow_provider_distjob.lifecycle.submission.states import TaskStatus
from airflow_provider_distjob.lifecycle.submission.whereabouts import whereabouts_in
from airflow_provider_distjob.spec.ref import JobRef, Owner, name_stem, stem_of

_OPEN_EXPIRY_THRESHOLD = datetime.timedelta(days=400)
"""Records that expire later than this are open. Other keys in the store expire much sooner."""
_BATCH_SIZE = 500

_states: Any = TaskStateStoreModel.__table__
_tasks: Any = TaskInstance.__table__
_runs: Any = DagRun.__table__
_COORDINATES = [
    name for name in ("dag_id", "run_id", "task_id", "map_index", "region_id", "region_index") if name in _states.c
]
_STATUS_COLUMNS = (_tasks.c.state, _tasks.c.max_tries, _tasks.c.context_carrier, _runs.c.clear_number)
_JOIN_RUN = and_(_runs.c.dag_id == _tasks.c.dag_id, _runs.c.run_id == _tasks.c.run_id)

if "working_set" in _tasks.c:
    # From Airflow 3.4, earlier tries stay in the same table.
    _IS_CURRENT = [_tasks.c.working_set.is_(True)]
    _TRY_IDS = [_tasks.c.id]
else:
    from airflow.models.taskinstancehistory import TaskInstanceHistory

    _IS_CURRENT = []
    _TRY_IDS = [_tasks.c.id, TaskInstanceHistory.__table__.c.task_instance_id]


class RecordChangedError(DistJobError):
    """A new try of the task has written the record since it was read, and will handle the job itself."""


class OpenRow(NamedTuple):
    id: int
    updated_at: datetime.datetime
    task: TaskStatus | None
    """None if the task instance does not exist."""


class DatabaseRecordStore:
    """Saves one task's record by compare-and-swap. Without a row, saving does nothing."""

    def __init__(self, row_id: int | None = None, text: str = "") -> None:
        self._row_id = row_id
        self._text = text

    @property
    def has_row(self) -> bool:
        return self._row_id is not None

    async def save(self, record: TaskRecord) -> None:
        await asyncio.to_thread(self._write, json.dumps(record.to_dict()), is_open=record.is_open)

    def stop_sweeping(self) -> None:
        """Give the row a closed record's expiry, so that the sweeper no longer finds it."""
        self._write(self._text, is_open=False)

    def _write(self, text: str, *, is_open: bool) -> None:
        if self._row_id is None:
            return
        now = pendulum.now("UTC")
        change = update(_states).where(_states.c.id == self._row_id, _states.c.value == self._text)
        change = change.values(value=text, updated_at=now, expires_at=now + OPEN_RECORD_RETENTION if is_open else None)
        with create_session() as session:
            if not session.connection().execute(change).rowcount:
                raise RecordChangedError("Its task has started again, and sees to it.")
        self._text = text


class OwningTask(NamedTuple):
    record: TaskRecord
    store: DatabaseRecordStore
    status: TaskStatus


def open_rows() -> list[OpenRow]:
    """The rows of all records whose job may be live. The query uses an index, so closed records cost nothing."""
    join_task = and_(*(_tasks.c[name] == _states.c[name] for name in _COORDINATES), *_IS_CURRENT)
    query = (
        select(_states.c.id, _states.c.updated_at, *_STATUS_COLUMNS)
        .select_from(_states.join(_runs, _runs.c.id == _states.c.dag_run_id).outerjoin(_tasks, join_task))
        .where(_is_open(), _states.c.key == RECORD_KEY)
    )
    with create_session() as session:
        rows = session.execute(query).all()
    return [OpenRow(row.id, row.updated_at, None if row.max_tries is None else _status_of(row)) for row in rows]


def read_records(row_ids: Collection[int]) -> dict[int, TaskRecord | None]:
    """The records by row id. One that this release cannot parse, or that a custom state store holds, is None."""
    records, wanted = {}, list(row_ids)
    with create_session() as session:
        for start in range(0, len(wanted), _BATCH_SIZE):
            query = select(_states.c.id, _states.c.value).where(_states.c.id.in_(wanted[start : start + _BATCH_SIZE]))
            records.update({row.id: _parse(row.value) for row in session.execute(query)})
    return records


def open_first_release_records() -> None:
    """Mark the first release's records as open if their job may be live. That release set no expiry on any."""
    change = update(_states).where(
        _states.c.key == RECORD_KEY,
        _states.c.expires_at.is_(None),
        _states.c.value.like('%"outcome": null%'),
        _states.c.value.like('%"detached": false%'),
        _states.c.value.not_like('%"phase": %'),
    )
    with create_session() as session:
        session.execute(change.values(expires_at=pendulum.now("UTC") + OPEN_RECORD_RETENTION))


def find_owning_task(ref: JobRef, *, was_seen_here: bool = False) -> OwningTask | None:
    """Find the task that owns a job. None if the job may be another Airflow's, or its task may be recreated.

    The proof of ownership is the id of the try that submitted the job, or a record of the job. Deleting a run removes
    both, and then the only proof is ``was_seen_here``: the caller has seen the record in this database before.
    """
    if ref.owner is None:
        return None
    unrecorded = TaskRecord.for_job(ref), DatabaseRecordStore()
    with create_session() as session:
        try_coordinates = _coordinates_of_try(session, ref.owner.try_id)
        coordinates = try_coordinates or _coordinates_of_record(session, ref.name, ref.owner)
        if coordinates is None:
            return OwningTask(*unrecorded, TaskStatus(None, ending="was deleted")) if was_seen_here else None
        task_filter = [_tasks.c[name] == value for name, value in coordinates.items()]
        task = session.execute(select(*_STATUS_COLUMNS).where(_JOIN_RUN, *task_filter, *_IS_CURRENT)).first()
        row = session.execute(select(_states.c.id, _states.c.value).filter_by(**coordinates, key=RECORD_KEY)).first()
    if task is None and try_coordinates is None:
        # Airflow may recreate the task instance, whose next try then adopts the job.
        return None
    saved = _parse(row.value) if row else None
    # From Airflow 3.4 a try can be archived with no successor, such as a later iteration of a cleared loop.
    status = _status_of(task, saved.ref.name if saved else None) if task else TaskStatus("removed")
    if row and saved and saved.ref.name == ref.name:
        return OwningTask(saved, DatabaseRecordStore(row.id, row.value), status)
    return OwningTask(*unrecorded, status)


def read_whereabouts(ref: JobRef, log: Logger) -> Whereabouts:
    try:
        task = find_owning_task(ref)
    except SQLAlchemyError as error:
        log.warning("Airflow's database cannot say whether %s has moved (%s).", ref.name, type(error).__name__)
        return Whereabouts()
    if task is None or not task.store.has_row:
        return Whereabouts()
    return whereabouts_in(task.record, task.status, ref)


def records_with_places(*, are_open: bool, name: str = "") -> list[TaskRecord]:
    """The records of jobs that have several places, newest first. Only the search for open ones uses an index."""
    stem = name and (stem_of(name) or name_stem(name))
    query = select(_states.c.value).where(_states.c.key == RECORD_KEY, _states.c.value.contains('"waiting_since"'))
    query = query.where(_is_open() if are_open else _states.c.expires_at.is_(None), _states.c.value.contains(stem))
    # The commands also work on a machine that has the connections, and no database.
    with contextlib.suppress(SQLAlchemyError), create_session() as session:
        return list(filter(None, map(_parse, session.scalars(query.order_by(_states.c.updated_at.desc())))))
    return []


def _is_open() -> Any:
    return _states.c.expires_at > pendulum.now("UTC") + _OPEN_EXPIRY_THRESHOLD


def _coordinates_of_record(session: Any, job_name: str, owner: Owner) -> dict[str, Any] | None:
    """Find the task through its record, for when `airflow db clean` has deleted the try that submitted the job."""
    query = select(*(_states.c[name] for name in _COORDINATES)).where(
        _states.c.dag_run_id == _runs.c.id,
        _runs.c.dag_id == owner.dag_id,
        _runs.c.run_id == owner.run_id,
        _states.c.task_id == owner.task_id,
        _states.c.key == RECORD_KEY,
        _states.c.value.contains(json.dumps(job_name), autoescape=True),
    )
    found = session.execute(query).first()
    return dict(found._mapping) if found else None


def _coordinates_of_try(session: Any, try_id: str) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        for column in _TRY_IDS:
            query = select(*(column.table.c[name] for name in _COORDINATES)).where(column == uuid.UUID(try_id))
            if found := session.execute(query).first():
                return dict(found._mapping)
    return None


def _status_of(row: Any, job_name: str | None = None) -> TaskStatus:
    return TaskStatus(row.state, row.max_tries, ClearMark.of(row.context_carrier, row.clear_number), job_name)


def _parse(text: str) -> TaskRecord | None:
    try:
        return TaskRecord.from_dict(json.loads(text))
    except (InvalidJobError, ValueError):
        return None
