"""Keeps a task's record through a clear, in the API server.

From Airflow 3.4, a clear discards the task's state unless the user opts out. The next try needs the record to stop
the old job and to find the checkpoints. Airflow has no hook for this, so the record's key is excluded from the DELETE
statement. Every other key is discarded as usual.
"""

import contextvars

from airflow.models.task_state_store import TaskStateStoreModel
from sqlalchemy import event
from sqlalchemy.orm import ORMExecuteState, Session
from sqlalchemy.sql import Delete

from airflow_provider_distjob.lifecycle.submission.record import RECORD_KEY

is_clearing = contextvars.ContextVar("distjob_is_clearing", default=False)


@event.listens_for(Session, "do_orm_execute")
def _exclude_records_from_delete(execution: ORMExecuteState) -> None:
    if not is_clearing.get():
        return
    statement, mapper = execution.statement, execution.bind_mapper
    if isinstance(statement, Delete) and mapper and mapper.class_ is TaskStateStoreModel:
        execution.statement = statement.where(TaskStateStoreModel.key != RECORD_KEY)
