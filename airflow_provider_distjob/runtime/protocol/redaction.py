"""Masks the values of secrets in a job's output and messages."""

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment

_SHORTEST_MASKED = 5  # As in Airflow: masking anything shorter would garble ordinary output.


class Redactor:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Output arrives line by line, so also mask each line of a secret, and its escaped forms in a traceback.
        forms = {
            form
            for secret in secrets
            for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *map(str.strip, secret.splitlines()))
            if len(form) >= _SHORTEST_MASKED
        }
        pattern = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        self._in_text = re.compile(pattern) if forms else None
        self._in_bytes = re.compile(os.fsencode(pattern)) if forms else None

    def __call__(self, value: Any) -> Any:
        """Mask the secrets in bytes, or in any value that JSON can hold."""
        if self._in_text is None or self._in_bytes is None:
            return value
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, bytes):
            return self._in_bytes.sub(b"***", value)
        return self._in_text.sub("***", value) if isinstance(value, str) else value


@functools.cache
def job_redactor() -> Redactor:
    """The redactor for the secrets in this process's environment."""
    return Redactor(os.environ.get(name, "") for name in os.environ.get(environment.SECRET_NAMES, "").split())
