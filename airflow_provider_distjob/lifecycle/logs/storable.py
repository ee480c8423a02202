"""Makes values from a job safe to hand to Airflow, whose API and database accept less than JSON allows."""

import re
from collections.abc import Callable
from typing import Any

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def storable(value: Any, huge_number: Callable[[int], Any] = str) -> Any:
    """Replace NULs, lone surrogates, and integers beyond 64 bits. In a trigger's event those stop the triggerer."""
    if isinstance(value, dict):
        return {storable(key): storable(item, huge_number) for key, item in value.items()}
    if isinstance(value, list):
        return [storable(item, huge_number) for item in value]
    if isinstance(value, str):
        return _UNSTORABLE.sub("\ufffd", value)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return huge_number(value) if abs(value) < 10**300 else str(value)
    return value
