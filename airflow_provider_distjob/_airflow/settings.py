"""The arguments that say how a task follows its job, checked after rendering."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from airflow.sdk import conf
from pydantic import BeforeValidator

from airflow_provider_distjob.builders.resolving import fill_params
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.fields import Count, FilledText, Flag
from airflow_provider_distjob.spec.job import Limits


def _ranks(value: Any) -> Any:
    """A list that went through Jinja arrives as text."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _grace(value: Any) -> float:
    return 0 if str(value) in ("0", "0.0", "0:00:00") else fields.seconds(value)


class Settings(Limits):
    deferrable: Flag = False
    wait_for_completion: Flag = True
    max_preemptions: Count = 3
    grace_period: Annotated[float, BeforeValidator(_grace)] = 30
    log_ranks: Annotated[tuple[Count, ...], BeforeValidator(_ranks)] | None = None
    until: Annotated[str, BeforeValidator(fields.one_of("running", "succeeded", "finished"))] = "succeeded"
    job_map_index: Annotated[int, BeforeValidator(fields.whole_number(-1))] = -1
    job_task_id: FilledText | None = None
    code: FilledText | None = None
    python: FilledText | None = None
    checkpoint_root: FilledText | None = None

    @classmethod
    def of(cls, operator: Any, params: Mapping[str, Any]) -> Settings:
        """Read those of the settings that this operator has."""
        given = {name: getattr(operator, name, None) for name in cls.model_fields}
        valid, problems = check_options(cls, fill_params(given, params, {}), rendered=True)
        refuse(f"The task {operator.task_id}", problems)
        valid.setdefault("deferrable", conf.getboolean("operators", "default_deferrable", fallback=False))
        return cls.model_construct(**valid)

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})


def chosen_checkpoint_root(given: str | None) -> str | None:
    return given or conf.get("distjob", "checkpoint_root", fallback="") or None


def chosen_conn_id(conn_id: str | None) -> str | None:
    """The connection that a task means. None is this machine."""
    if conn_id is None:
        return conf.get("distjob", "default_conn_id", fallback="") or None
    if not isinstance(conn_id, str) or not conn_id.strip():
        raise InvalidJobError(f"conn_id is {conn_id!r}. Give a connection's id, or None for the default.")
    return conn_id
