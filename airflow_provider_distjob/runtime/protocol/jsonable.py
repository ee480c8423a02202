"""Turns the values that training code commonly holds into JSON, with their labels and shape, or says why it cannot.

Libraries' types are recognised by their attributes, since none of those libraries may be imported here.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import math
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_DEPTH = 50
# NumPy turns a time that is finer than a microsecond into a bare integer.
_FINE_TIME_UNITS = ("ns]", "ps]", "fs]", "as]")
# What to do with a value that is refused, by a method that its type has.
_REMEDIES = {
    "to_pylist": "Use its to_pylist()",
    "to_dicts": "Use its to_dicts()",
    "to_list": "Use its to_list()",
    "to_dict": "Use its to_dict()",
    "toarray": "Use its toarray()",
    "model_dump": "Use its model_dump()",
    "total_seconds": "Use its total_seconds()",
    "issubset": "Use sorted() to make a list of it",
    "as_integer_ratio": "Use float() or str()",
    "numpy": "Use its numpy()",
}


class NotJsonError(TypeError):
    """A value has no JSON form."""


class TooManyValuesError(ValueError):
    pass


def to_jsonable(
    value: Any, name: str, *, spell_nan: bool = False, max_values: float = math.inf, name_fields: bool = True
) -> Any:
    """Convert ``value`` to plain JSON data. ``name`` is what an error calls it.

    :param name_fields: make a dict of a named tuple. Otherwise it is a list, which can be unpacked like the tuple.
    """
    values = 0

    def convert(item: Any, path: str, depth: int) -> Any:
        nonlocal values
        values += 1
        if values > max_values:
            raise TooManyValuesError
        if depth > _MAX_DEPTH:
            raise NotJsonError(f"{name} holds itself, or is nested more than {_MAX_DEPTH} levels deep.")
        if isinstance(item, enum.Enum):
            return convert(item.value, path, depth + 1)
        if item is None or isinstance(item, (bool, int, str)):
            return item
        if isinstance(item, float):
            if math.isfinite(item):
                return float(item)
            if spell_nan:
                return str(item)
            raise NotJsonError(f"{path} is {item}, which JSON cannot hold. Use None or text in its place.")
        if isinstance(item, (datetime.date, datetime.time)):
            # Only pandas' NaT, which stands for a missing time, differs from itself.
            return item.isoformat() if item == item else None
        if isinstance(item, os.PathLike):
            return os.fsdecode(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
            item = {**fields, **item} if isinstance(item, Mapping) else fields
        # A sparse array or an xarray dataset can be a mapping, whose items leave out its shape or coordinates.
        if isinstance(item, Mapping) and not (hasattr(type(item), "toarray") or hasattr(type(item), "coords")):
            return labelled(item.items(), path, depth)
        if isinstance(item, Sequence) and not isinstance(item, (bytes, bytearray)):
            if name_fields and (pairs := _named_fields(item)):
                return labelled(pairs, path, depth)
            return [convert(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(item)]
        if not callable(getattr(type(item), "tolist", None)):
            raise _not_json(item, path)
        # Check the size first: converting a model's weights would take minutes, and many times their memory.
        if values + math.prod(_shape(item) or (0,)) > max_values:
            raise TooManyValuesError
        if _has_labels(item):
            return labelled(item.items(), path, depth)
        return convert(_unpacked(item, path, name_fields), path, depth + 1)

    def labelled(pairs: Any, path: str, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        labels: dict[str, Any] = {}
        for label, item in pairs:
            plain = convert(label, f"a key of {path}", depth + 1)
            if isinstance(plain, (list, dict)):
                raise NotJsonError(
                    f"{path} has the key {label!r}, and JSON keys are text. Use text or a number, "
                    'or for a pandas MultiIndex, reset_index().to_dict("records").'
                )
            key = str(plain)
            if key in labels:
                raise NotJsonError(
                    f"{path} has the keys {labels[key]!r} and {label!r}, which are one key in JSON. "
                    "Make them differ as text, or use a list of pairs."
                )
            labels[key], result[key] = label, convert(item, f"{path}[{label!r}]", depth + 1)
        return result

    return convert(value, name, 0)


def _not_json(item: Any, path: str) -> NotJsonError:
    remedies = (remedy for method, remedy in _REMEDIES.items() if hasattr(type(item), method))
    return NotJsonError(
        f"{path} is of type {type(item).__name__}, which is not JSON. "
        f"{next(remedies, 'Use numbers, text, lists and dicts')}, or write it to a file and pass the path."
    )


def _named_fields(row: Any) -> list[tuple[str, Any]]:
    """The fields of a named tuple or of a database's row, with their values. Empty for any other sequence."""
    kind = type(row)
    if hasattr(kind, "_asdict"):
        return list(row._asdict().items())
    if hasattr(kind, "n_sequence_fields"):  # A named tuple that is written in C, such as the result of torch.max.
        members = [name for name, member in vars(kind).items() if isinstance(member, types.MemberDescriptorType)]
        return [(name, getattr(row, name)) for name in members]
    names = row.keys() if hasattr(kind, "keys") else getattr(row, "__fields__", ())
    return list(zip(names, row))


def _shape(array: Any) -> tuple[int, ...]:
    try:
        return tuple(map(int, array.shape))
    except (AttributeError, RuntimeError, TypeError):  # A ragged tensor has none.
        return ()


def _has_labels(array: Any) -> bool:
    """True for a pandas Series, unless its index only counts the rows."""
    if not hasattr(type(array), "iloc"):
        return False
    index = array.index
    return not (
        type(index).__name__ == "RangeIndex" and range(index.start, index.stop, index.step) == range(len(index))
    )


def _rows(array: Any) -> list[Any]:
    """Plain indexing would give scalars, which have lost the mask of a masked array."""
    return [array[row, ...] for row in range(len(array))]


def _unpacked(array: Any, path: str, name_fields: bool) -> Any:
    """An array, a tensor or one of their scalars as Python's own values."""
    shape, dtype = _shape(array), getattr(array, "dtype", None)
    is_numpy = hasattr(type(array), "flat")
    kind = getattr(dtype, "kind", None) if is_numpy else None
    if 0 in shape[:-1]:
        raise NotJsonError(
            f"{path} is empty and has the shape {shape}, which a list would lose. Use its tolist() if that is fine."
        )
    names = [name for name in array.names if name is not None] if hasattr(type(array), "names") else []
    # A named tensor names its dimensions, and a pandas index its levels. An index of one level is only its values.
    if names and (len(names) > 1 or not hasattr(type(array), "nlevels")):
        raise NotJsonError(
            f"{path} has the names {names}, which a list would lose. Use its tolist() if that is fine, or make a dict."
        )
    if kind == "m":
        raise NotJsonError(f"{path} is a {dtype}, whose unit JSON would lose. Divide it by numpy.timedelta64(1, 's').")
    if kind == "M" and str(dtype).endswith(_FINE_TIME_UNITS):
        if shape:
            return _rows(array)
        return None if array.tolist() is None else str(array)
    if kind == "V" and name_fields and (fields := getattr(dtype, "names", None)):
        return _rows(array) if shape else {field: array[field] for field in fields}
    try:
        plain = array.tolist()
    except (RuntimeError, TypeError, ValueError) as error:
        raise NotJsonError(
            f"{path} is a {type(array).__name__} that cannot be made a list. Make an ordinary array of it, as with "
            "to_dense() or full_tensor(), or write it to a file and pass the path."
        ) from error
    if type(plain) is type(array):
        raise _not_json(array, path)
    return plain
