"""The types of a CSV's columns. A column is text unless every cell of every file is of one other type."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data.tables import WHOLE_NUMBER

_DAY = r"\d{4}-\d\d-\d\d"
_TIME = rf"{_DAY}([T ]\d\d:\d\d(:\d\d(\.\d{{1,9}})?)?)"
_MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"]


class Reading(NamedTuple):
    """One way to understand a column's cells."""

    name: str
    """As in ``column_types``."""
    arrow_type: Any
    pattern: str
    decimal_mark: str = "."


def _number(mark: str) -> Reading:
    pattern = rf"-?((0|[1-9]\d{{0,14}})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,3}})?|(?i:-?inf)"
    return Reading("number", pa.float64(), pattern, mark)


EMPTY = Reading("text", pa.string(), "")
# Spreadsheets separate with semicolons where the comma is the decimal mark, and the point may then mark thousands.
_DECIMAL_COMMA = _number(",")
_PERHAPS_THOUSANDS = Reading("", pa.string(), r"0|-?[1-9]\d{0,2}(\.\d{3})*")
_READINGS = (
    EMPTY,
    Reading("integer", pa.int64(), WHOLE_NUMBER),
    _PERHAPS_THOUSANDS,
    _number("."),
    _DECIMAL_COMMA,
    Reading("boolean", pa.bool_(), "(?i:true|false)"),
    Reading("date", pa.date32(), _DAY),
    *(Reading("timestamp", pa.timestamp(unit), f"{_TIME}?") for unit in ("us", "ns")),
    *(Reading("timestamp", pa.timestamp(unit, "UTC"), rf"{_TIME}(Z|[-+]\d\d(:?\d\d)?)") for unit in ("us", "ns")),
)


def readings_for(delimiter: str) -> list[Reading]:
    return [one for one in _READINGS if delimiter == ";" or one not in (_DECIMAL_COMMA, _PERHAPS_THOUSANDS)]


def possible_readings(cells: Any, candidates: Collection[Reading]) -> list[Reading]:
    distinct = pc.unique(cells) if candidates else None
    return [one for one in candidates if _can_be_read(distinct, one)]


def chosen_reading(column: str, files: Sequence[tuple[str, Collection[Reading]]], given: str | None) -> Reading | None:
    """``files`` has each file's name and the readings that its cells allow. None stands for text."""
    if given == "text":
        return None
    fitting = [one for one in _READINGS if given in (None, one.name)]
    for name, possible in files:
        fitting = [one for one in fitting if one in possible]
        if given and not fitting:
            raise InvalidJobError(
                f"column_types says that {column!r} is {given}, but not every cell of it in {name} is."
            )
    if fitting[:1] == [_PERHAPS_THOUSANDS]:
        raise InvalidJobError(
            f"items: the column {column!r} of {files[0][0]} has numbers like 1.000, whose point may mark decimals or "
            f"thousands. Set column_types to {{{column!r}: 'number'}} for decimals, or else to 'text'."
        )
    return fitting[0] if fitting and fitting[0] != EMPTY else None


def converted(cells: Any, reading: Reading | None) -> Any:
    return _cast(_trimmed(cells), reading) if reading else cells


def _can_be_read(cells: Any, reading: Reading) -> bool:
    values = _trimmed(cells)
    if not pc.all(pc.match_substring_regex(values, f"^(?:{reading.pattern})$"), min_count=0).as_py():
        return False
    try:
        cast = _cast(values, reading)
    except pa.ArrowInvalid:  # There is no 30 February.
        return False
    # A hash such as 12e999 is no number.
    return (
        reading.name != "number"
        or not pc.any(pc.and_not(pc.is_inf(cast), pc.ends_with(values, "inf", ignore_case=True))).as_py()
    )


def _trimmed(cells: Any) -> Any:
    values = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(values, pa.array(_MISSING)), pa.scalar(None, pa.string()), values)


def _cast(values: Any, reading: Reading) -> Any:
    return (pc.replace_substring(values, ",", ".") if reading.decimal_mark == "," else values).cast(reading.arrow_type)
