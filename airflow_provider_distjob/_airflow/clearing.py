"""Keeps a task's record through a clear, in the API server.

From Airflow 3.4, a clear discards the task's state unless the person opts out. The record is all that tells the next
try which job to stop before it starts its own, and where the checkpoints are. Airflow has no hook for this, so the
delete statement is narrowed. Every other key is discarded as asked.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from airflow.models.task_state_store import TaskStateStoreModel
from sqlalchemy import event
from sqlalchemy.orm import ORMExecuteState, Session
from sqlalchemy.sql import Delete

from airflow_provider_distjob.lifecycle.submission.record import RECORD_KEY

_is_clearing = contextvars.ContextVar("distjob_is_clearing", default=False)


@contextlib.contextmanager
def keeping_records() -> Iterator[None]:
    token = _is_clearing.set(True)
    try:
        yield
    finally:
        _is_clearing.reset(token)


@event.listens_for(Session, "do_orm_execute")
def _spare_records(execution: ORMExecuteState) -> None:
    if not _is_clearing.get():
        return
    statement, mapper = execution.statement, execution.bind_mapper
    if isinstance(statement, Delete) and mapper and mapper.class_ is TaskStateStoreModel:
        execution.statement = statement.where(TaskStateStoreModel.key != RECORD_KEY)
