"""Looks up the values of secret references, and keeps them out of everything that a job says."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import BaseHook, Variable
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.secrets import SecretReference

_SHORTEST_MASKED = 5  # As in Airflow: masking anything shorter would garble ordinary output.


def resolve_secrets(secret_envs: Mapping[str, str]) -> dict[str, str]:
    """The values that Airflow holds, by variable name. A backend resolves its own kind of reference."""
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


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Output arrives line by line, and a traceback shows a value with its escapes.
        forms = {
            form
            for secret in secrets
            for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *map(str.strip, secret.splitlines()))
            if len(form) >= _SHORTEST_MASKED
        }
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if forms else None

    @classmethod
    def for_references(cls, references: Iterable[str]) -> Redactor:
        """A secret that has been deleted since the submit is no reason to stop following its job."""
        secrets: list[str] = []
        for reference in references:
            with contextlib.suppress(InvalidJobError):
                secrets += resolve_secrets({"": reference}).values()
        return cls(secrets)

    def __call__(self, value: Any) -> Any:
        if self._pattern is None:
            return value
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return self._pattern.sub("***", value) if isinstance(value, str) else value
