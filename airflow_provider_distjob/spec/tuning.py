"""The variables in a job's ``envs`` that tune its package cache, its checkpoint uploads and its patience."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.checking import check_options, refuse

_PREFIX = "DISTJOB_"


def _gigabytes(value: Any) -> float:
    try:
        return 0 if str(value).strip() == "0" else fields.seconds(value)
    except ValueError:
        raise ValueError("must be a number of gigabytes, such as 50") from None


class Tuning(Value):
    cache_gb: Annotated[float, BeforeValidator(_gigabytes)] = 20
    checkpoints_kept: fields.PositiveCount = 3
    checkpoint_quiet_seconds: fields.Seconds = 10
    store_timeout: fields.Seconds = 300
    node_timeout: fields.Seconds = 30

    @classmethod
    def of(cls, envs: Mapping[str, str]) -> "Tuning":
        variables = {name: _PREFIX + name.upper() for name in cls.model_fields}
        given = {name: envs.get(variable) for name, variable in variables.items()}
        labels = {name: f"envs[{variable!r}]" for name, variable in variables.items()}
        valid, problems = check_options(cls, given, rendered=True, labels=labels)
        refuse("The job", problems)
        return cls.model_construct(**valid)
