"""Hands Arrow data to the user's code in the form that it wants, and takes its results back."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import os
import uuid
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from airflow_provider_distjob.runtime.data import tables

_PLAIN = frozenset({int, float, str, bytes, bool, type(None)})
_SCALARS = (int, float, str, bytes, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
_MAX_DEPTH = 50


def as_numpy(table: Any) -> dict[str, Any]:
    return {name: _to_numpy(column.combine_chunks()) for name, column in zip(table.column_names, table.columns)}


def as_pandas(table: Any) -> Any:
    import pandas

    frame = table.to_pandas(use_threads=False, ignore_metadata=True)
    for name, column in zip(table.column_names, table.columns):
        if pa.types.is_integer(column.type) and column.null_count:
            nullable = pandas.api.types.pandas_dtype(str(column.type).title().replace("Uint", "UInt"))
            frame[name] = column.to_pandas(types_mapper={column.type: nullable}.get)
        elif column.type.num_fields and _has_numbers_with_gaps(column.combine_chunks()):
            frame[name] = _to_numpy(column.combine_chunks())
    return frame


def columns_of(result: Any, input_schema: Any) -> dict[str, Any]:
    """The columns of what was returned for a batch: a table, a data frame, a dict of columns, or one column."""
    if isinstance(result, (pa.Table, pa.RecordBatch)):
        pairs = list(zip(result.schema.names, result.columns))
    elif isinstance(result, Mapping) or hasattr(type(result), "columns"):
        if hasattr(type(result), "reset_index") and (named := {*result.index.names} - {None, *result.columns}):
            result = result.reset_index([name for name in result.index.names if name in named])
        pairs = [(str(name), values) for name, values in result.items()]
    else:
        pairs = [(tables.RESULT_COLUMN, result)]
    columns = {name: _column(name, values, tables.type_in(input_schema, name)) for name, values in pairs}
    if len(columns) < len(pairs):
        raise ValueError(f"Its result has two columns of one name, among {[name for name, _ in pairs]}. Rename one.")
    return {
        name: one.cast(tables.plain_type(one.type)) if "dictionary<" in str(one.type) else one
        for name, one in columns.items()
    }


def plain(value: Any, depth: int = 0) -> Any:
    """A copy of one result in the types that Arrow knows. The user's code may change the original in its next call."""
    if type(value) in _PLAIN:
        # Here it counts as this item's error, and later it would be the whole chunk's.
        if type(value) is str and not value.isascii():
            value.encode()
        if type(value) is int and not -(2**63) <= value < 2**64:
            raise OverflowError(
                f"its result has the integer {value}, which needs more than 64 bits. Return it as text."
            )
        return value
    if depth > _MAX_DEPTH:
        raise TypeError(f"its result holds itself, or is nested more than {_MAX_DEPTH} levels deep.")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        # Parquet has no type for a dict without keys.
        return {str(key): plain(part, depth + 1) for key, part in value.items()} or None
    if isinstance(value, (list, tuple)):
        parts = value if set(map(type, value)) <= _PLAIN else [plain(part, depth + 1) for part in value]
        # An entry of a map is a tuple.
        return tuple(parts) if isinstance(value, tuple) else list(parts)
    if isinstance(value, enum.Enum):
        return plain(value.value, depth + 1)
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.timezone.utc)  # A column has one time zone.
    if isinstance(value, _SCALARS):
        return value if value == value or isinstance(value, float) else None  # pandas' NaT differs from itself.
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, pa.Scalar):
        return plain(value.as_py(), depth + 1)
    if hasattr(type(value), "__array__") and not hasattr(type(value), "columns"):
        array = _numpy_copy(value)
        if array.dtype == object or array.ndim > 1:
            return plain(array.tolist() if array.dtype == object else list(array), depth + 1)
        return array if array.ndim else array[()]
    raise TypeError(
        f"its result has a value of type {type(value).__name__}, which a table cannot hold. "
        "Use numbers, text, bytes, times, arrays, lists and dicts."
    )


def _to_numpy(column: Any) -> Any:
    import numpy

    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        values = _to_numpy(column.storage)
        is_tensor = isinstance(kind, pa.FixedShapeTensorType) and not column.null_count
        return values.reshape(len(column), *kind.shape) if is_tensor else values
    if pa.types.is_fixed_size_list(kind) and not column.null_count:
        values = _to_numpy(column.flatten())
        return values.reshape(len(column), kind.list_size, *values.shape[1:])
    if column.null_count and (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        filled = column.fill_null(pa.scalar(False if pa.types.is_boolean(kind) else 0).cast(kind))
        return numpy.ma.MaskedArray(_to_numpy(filled), _to_numpy(column.is_null()))
    if _has_numbers_with_gaps(column):
        return numpy.fromiter(column.to_pylist(), object, len(column))
    return column.to_numpy(zero_copy_only=False, writable=True)


def _has_numbers_with_gaps(column: Any) -> bool:
    """For NumPy and pandas, Arrow would make NaN of the gaps, and floats of the integers beside them."""
    if pa.types.is_struct(column.type):
        return any(map(_has_numbers_with_gaps, column.flatten()))
    if tables.is_list(column.type):
        return _has_numbers_with_gaps(column.flatten())
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return bool(pa.types.is_map(column.type) or (is_number and column.null_count))


def _column(name: str, values: Any, input_type: Any) -> Any:
    """Arrow's types and NumPy's numbers are the user's choice. Other values keep the input's type if they fit it."""
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return values
    if isinstance(values, (list, tuple)):
        return tables.column_from_values(list(plain(values)), input_type)
    if hasattr(type(values), "iloc"):
        if values.dtype == object:
            return _column(name, [None if gap else one for one, gap in zip(values, values.isna())], input_type)
        column = pa.array(values.copy())
    elif hasattr(type(values), "__array__") and (array := _numpy_copy(values)).ndim:
        if array.dtype.kind in "OS":  # Arrow would cut bytes off at a zero.
            return _column(name, array.tolist(), input_type)
        column = pa.array(array.reshape(-1))
        for width in reversed(array.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, width)
        # NumPy has no time zones, and holds such a time in UTC.
        if array.dtype.kind == "M" and array.ndim == 1 and getattr(input_type, "tz", None):
            return (
                column.cast(pa.timestamp(column.type.unit, input_type.tz)) if hasattr(column.type, "unit") else column
            )
    else:
        raise TypeError(
            f"{name!r} in its result is of type {type(values).__name__}, but must have a value for each item."
        )
    innermost = tables.types_within(column.type)[-1]
    is_number = pa.types.is_integer(innermost) or pa.types.is_floating(innermost)
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column if is_number else tables.with_input_type(column, input_type)


def _numpy_copy(values: Any) -> Any:
    import numpy

    if hasattr(values, "detach"):  # A torch tensor, which may be on a GPU. NumPy has no bfloat16.
        values = values.detach().cpu()
        values = (values.float() if "bfloat" in str(values.dtype) else values).numpy()
    return numpy.asanyarray(values).copy()
