"""Masks the values of secrets in a job's output and messages, however that text is coloured or cut."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment

_MASK = b"***"
_SHORTEST_MASKED = 5  # As in Airflow: masking anything shorter would garble ordinary output.
# A colour or cursor code, a title or link, a character set, and any other control character but a tab or a line ending.
_ESCAPE = (
    rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]+[0-~]|\x1b[78=>M]"
    rb"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
)
_ESCAPES = re.compile(_ESCAPE)
# A traceback spells a colour code out when it shows the repr of a string.
_INVISIBLE = re.compile(_ESCAPE + rb"|\\(?:x1b|u001b)\[[\d;]*m")
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}|\][^\x07\x1b\n]{0,512}\x1b?|[ -/]{0,4})\Z")


def without_escapes(data: bytes) -> bytes:
    return _ESCAPES.sub(b"", data)


class Redactor:
    """It also finds a secret that has escape codes inside it, so removing those later cannot uncover one."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Output arrives line by line, so also mask each line of a secret, and its escaped forms in a traceback.
        forms = {
            encoded
            for secret in secrets
            for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *map(str.strip, secret.splitlines()))
            for encoded in (
                _encode(form),
                os.fsencode(form),
                _percent_encoded(form),
                _INVISIBLE.sub(b"", _encode(form)),
            )
            if len(encoded.decode(errors="replace")) >= _SHORTEST_MASKED
        }
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)))

    def __call__(self, value: Any) -> Any:
        """Mask the secrets in bytes, or in any value that JSON can hold."""
        if not self._forms:
            return value
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        if isinstance(value, str):
            return self._mask(_encode(value)).decode(errors="surrogatepass")
        return self._mask(value) if isinstance(value, bytes) else value

    def finds_secret_in(self, data: bytes) -> bool:
        return any(form in data for form in self._forms)

    def split_unfinished(self, data: bytes) -> tuple[bytes, bytes]:
        """Split the start of a line into what can be shown now, and an end that may be the beginning of a secret."""
        if not self._forms:
            return data, b""
        cut = found.start() if (found := _UNFINISHED_ESCAPE.search(data)) else len(data)
        visible = _INVISIBLE.sub(b"", data[:cut])
        starts = range(max(0, len(visible) - len(self._forms[0])), len(visible))
        start = next((at for at in starts if self._begins_a_secret(visible[at:])), None)
        if start is None:
            return data[:cut], data[cut:]
        # A secret can end as it begins, and one that is already whole must not be cut in two.
        start = next((one.start() for one in self._pattern.finditer(visible) if one.start() < start < one.end()), start)
        return visible[:start], visible[start:] + data[cut:]

    def _begins_a_secret(self, data: bytes) -> bool:
        return any(form.startswith(data) and form != data for form in self._forms)

    def _mask(self, data: bytes) -> bytes:
        visible, count = self._pattern.subn(_MASK, _INVISIBLE.sub(b"", data))
        # Text without a secret keeps its colours. The codes themselves can hold one, as a link's address does.
        return visible if count else self._pattern.sub(_MASK, data)


def _percent_encoded(text: str) -> bytes:
    """As a password is written in a URL. urllib is not imported for it, since every Python in a job loads this."""
    return re.sub(rb"[^\w.~-]", lambda found: b"%%%02X" % found[0][0], _encode(text))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


@functools.cache
def job_redactor() -> Redactor:
    """The redactor for the secrets in this process's environment."""
    return Redactor(os.environ.get(name, "") for name in os.environ.get(environment.SECRET_NAMES, "").split())
