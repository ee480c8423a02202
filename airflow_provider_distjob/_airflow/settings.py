"""Validates a task's arguments after rendering, and fills in defaults from Airflow's configuration."""

from collections.abc import Mapping
from typing import Annotated, Any

from airflow.sdk import conf
from pydantic import BaseModel, BeforeValidator

from airflow_provider_distjob.builders.resolving import fill_params
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.fields import Count, Flag, NonEmptyText
from airflow_provider_distjob.spec.job import Limits


def _parse_ranks(value: Any) -> Any:
    """Also accept text, because that is what Jinja makes of a list."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _seconds_or_zero(value: Any) -> float:
    return 0 if str(value) in ("0", "0.0", "0:00:00") else fields.seconds(value)


class TaskSettings(Limits):
    deferrable: Flag = False
    wait_for_completion: Flag = True
    max_preemptions: Count = 3
    failover_after: fields.Seconds | None = None
    grace_period: Annotated[float, BeforeValidator(_seconds_or_zero)] = 30
    log_ranks: Annotated[tuple[Count, ...], BeforeValidator(_parse_ranks)] | None = None
    until: Annotated[str, BeforeValidator(fields.one_of("running", "succeeded", "finished"))] = "succeeded"
    job_map_index: Annotated[int, BeforeValidator(fields.whole_number(-1))] = -1
    job_task_id: NonEmptyText | None = None
    code: NonEmptyText | None = None
    python: NonEmptyText | None = None
    checkpoint_root: NonEmptyText | None = None

    @classmethod
    def of(cls, operator: Any, params: Mapping[str, Any]) -> "TaskSettings":
        """Read and validate the settings. Those that the operator lacks keep their defaults."""
        valid = valid_arguments(cls, operator, params)
        valid.setdefault("deferrable", conf.getboolean("operators", "default_deferrable", fallback=False))
        return cls.model_construct(**valid)

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})


def check_arguments(model: type[BaseModel], task: Any, params: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Check the task's attributes that are fields of ``model``. Returns the valid ones, and the problems."""
    given = {name: getattr(task, name, None) for name in model.model_fields}
    return check_options(model, fill_params(given, params, {}), rendered=True)


def valid_arguments(model: type[BaseModel], task: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    valid, problems = check_arguments(model, task, params)
    refuse(f"The task {task.task_id}", problems)
    return valid


def checkpoint_root_or_default(given: str | None) -> str | None:
    return given or conf.get("distjob", "checkpoint_root", fallback="") or None


def conn_id_or_default(conn_id: str | None) -> str | None:
    """Apply ``[distjob] default_conn_id``. A result of None means the local machine."""
    if conn_id is None:
        return conf.get("distjob", "default_conn_id", fallback="") or None
    if not isinstance(conn_id, str) or not conn_id.strip():
        raise InvalidJobError(f"conn_id is {conn_id!r}. Give a connection's id, or None for the default.")
    return conn_id
