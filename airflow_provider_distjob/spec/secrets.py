"""References to secrets. A job holds only these, never a secret's value."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BeforeValidator

_RULE = "must be a reference, not the secret itself: variable:KEY, conn:ID.password or kubernetes:SECRET/KEY"
_FORMS = {
    "variable": r"(.+)()",
    "conn": r"(.+?)\.(password|login|host|schema|port|extra|extra\..+)",
    "kubernetes": r"([a-z0-9.-]+)/([\w.-]+)",
}


class SecretReference(NamedTuple):
    source: str
    name: str
    key: str

    @classmethod
    def parse(cls, value: Any) -> Self:
        source, _, rest = str(value).partition(":")
        found = re.fullmatch(_FORMS[source], rest) if source in _FORMS else None
        if not found:
            raise ValueError(_RULE)
        return cls(source, found[1], found[2])


def _checked(value: Any) -> str:
    SecretReference.parse(value)
    return str(value)


SecretReferenceText = Annotated[str, BeforeValidator(_checked)]


def literal_secrets(secret_envs: Any) -> list[str]:
    """Problems to report before rendering, which would store a value such as ``{{ var.value.x }}`` in clear."""
    if not isinstance(secret_envs, Mapping):
        return []
    return [
        f"secret_envs[{name!r}] {_RULE}."
        for name, value in secret_envs.items()
        if isinstance(value, (str, int, float)) and str(value).partition(":")[0] not in _FORMS
    ]
