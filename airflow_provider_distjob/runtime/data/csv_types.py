"""The types of a CSV's columns. A column is text unless every cell of every file is of one other type."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_DAY = r"\d{4}-\d\d-\d\d"
_TIME = rf"{_DAY}([T ]\d\d:\d\d(:\d\d(\.\d{{1,6}})?)?)"
# Leading zeros, a plus sign and more digits than fit are the marks of a code, such as a telephone number.
_WHOLE = r"-?(0|[1-9]\d{0,17})"
_TYPES = {
    "empty": (pa.string(), ""),
    "integer": (pa.int64(), _WHOLE),
    "number": (pa.float64(), r"-?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?|(?i:-?inf)"),
    "boolean": (pa.bool_(), "(?i:true|false)"),
    "date": (pa.date32(), _DAY),
    "time": (pa.timestamp("us"), f"{_TIME}?"),
    "time with a zone": (pa.timestamp("us", "UTC"), rf"{_TIME}(Z|[-+]\d\d(:?\d\d)?)"),
}
ALL_TYPES = tuple(_TYPES)
_MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"]


def possible_types(cells: Any, candidates: Collection[str], delimiter: str) -> list[str]:
    """Those of the candidates that these cells can have."""
    distinct = pc.unique(cells) if candidates else None
    return [name for name in candidates if _can_have(distinct, name, delimiter)]


def arrow_type(name: str | None) -> Any:
    return _TYPES[name][0] if name else pa.string()


def converted(cells: Any, name: str | None, delimiter: str) -> Any:
    return cells if name in (None, "empty") else _values(cells, str(name), delimiter).cast(arrow_type(name))


def _can_have(cells: Any, name: str, delimiter: str) -> bool:
    values = _values(cells, name, delimiter)
    if not pc.all(pc.match_substring_regex(values, f"^(?:{_TYPES[name][1]})$"), min_count=0).as_py():
        return False
    try:
        values.cast(arrow_type(name))
    except pa.ArrowInvalid:  # There is no 30 February.
        return False
    return True


def _values(cells: Any, name: str, delimiter: str) -> Any:
    values = pc.utf8_trim_whitespace(cells)
    values = pc.if_else(pc.is_in(values, pa.array(_MISSING)), pa.scalar(None, pa.string()), values)
    # Spreadsheets separate with semicolons where the comma is the decimal mark.
    return pc.replace_substring(values, ",", ".") if name == "number" and delimiter == ";" else values
