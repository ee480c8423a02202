"""Looks up the values of secret references."""

import json
from collections.abc import Mapping

from airflow.sdk import BaseHook, Variable
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.secrets import SecretReference


def resolve_secrets(secret_envs: Mapping[str, str]) -> dict[str, str]:
    """Look up Variables and connections, by environment variable name. Kubernetes Secrets are left to the backend."""
    values, problems = {}, []
    for name, text in secret_envs.items():
        reference = SecretReference.parse(text)
        if reference.source == "kubernetes":
            continue
        value = _look_up(reference)
        if value is None or "\0" in value:
            problems.append(f"secret_envs[{name!r}] is {text!r}, which has no usable value in Airflow. Add one.")
        else:
            mask_secret(value)
            values[name] = value
    refuse("The job", problems)
    return values


def _look_up(reference: SecretReference) -> str | None:
    if reference.source == "variable":
        value = Variable.get(reference.name, default=None)
    else:
        try:
            connection = BaseHook.get_connection(reference.name)
        except AirflowNotFoundException:
            return None
        field, _, key = reference.key.partition(".")
        value = connection.extra_dejson.get(key) if key else getattr(connection, field)
    return value if value is None or isinstance(value, str) else json.dumps(value)
