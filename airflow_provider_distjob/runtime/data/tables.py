"""Builds Arrow tables from Python's values, so that the types do not depend on how the rows were grouped.

The type of many rows is always the merge of the types of any parts that they are cut into.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_distjob.exceptions import InvalidJobError

RESULT_COLUMN = "result"
"""The column for results that are not rows."""

WHOLE_NUMBER = r"-?(0|[1-9][0-9]{0,17})"
"""Text that is read as an int64. Leading zeros, a plus sign or more digits mark a code, such as a telephone number."""
_REMEDY = "Give a column one type in all rows, with None where it has no value."
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_SIMPLE = {int, float, str, bytes, bool}
_FAMILIES = [
    (pa.types.is_integer,),
    (pa.types.is_floating,),
    (pa.types.is_decimal,),
    (pa.types.is_string, pa.types.is_large_string),
    (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary),
    (pa.types.is_timestamp,),
    (pa.types.is_date,),
    (pa.types.is_time,),
    (pa.types.is_duration,),
    (pa.types.is_boolean,),
]


def table_from_rows(rows: Sequence[Any], input_schema: Any, where: str) -> Any:
    """``where`` starts the message about a column whose values have no common type."""
    dicts = [row if type(row) is dict else {} if row is None else {RESULT_COLUMN: row} for row in rows]
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(dicts)):
        try:
            columns[name] = column_from_values([row.get(name) for row in dicts], type_in(input_schema, name))
        except _CONVERSION_ERRORS as error:
            raise InvalidJobError(
                f"{where} the column {name!r} has no one type that holds all its values: {error}. {_REMEDY}"
            ) from None
    return pa.table(columns)


def table_from_json(lines: bytes, schema: Any) -> Any:
    import pyarrow.json

    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(lines), reading, parsing)


def type_in(schema: Any, name: str) -> Any:
    return schema.field(name).type if schema and name in schema.names else None


def column_from_values(values: Sequence[Any], input_type: Any) -> Any:
    """Python has one float and one int. So values keep the type of the input's column of their name, if they fit it."""
    if input_type and _cannot_be_inferred(input_type) and any(value is not None for value in values):
        with contextlib.suppress(*_CONVERSION_ERRORS):
            if (column := pa.array(values, input_type)).to_pylist() == values:
                return column
    groups: dict[Any, list[int]] = {}
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1 or not kinds <= _SIMPLE:
        # Arrow would take the first value's type, and for instance cut a later time down to a date.
        for number, value in enumerate(values):
            groups.setdefault(_signature(value), []).append(number)
    if len(groups) < 2:
        return with_input_type(pa.array(values), input_type)
    parts = [pa.table({"": column_from_values([values[at] for at in group], input_type)}) for group in groups.values()]
    order = list(itertools.chain.from_iterable(groups.values()))
    merged = pa.concat_tables(parts, promote_options="permissive").column(0)
    return merged.take(sorted(range(len(order)), key=order.__getitem__)).combine_chunks()


def with_input_type(column: Any, input_type: Any) -> Any:
    if input_type is None or column.type == input_type:
        return column
    with contextlib.suppress(pa.ArrowException):
        if fitting := _fitting_type(column, input_type):
            return column.cast(fitting)
    return column


def plain_type(kind: Any) -> Any:
    """The type without dictionaries, whose entries and size would depend on the rows that happen to be together."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return _with_children(kind, [plain_type(child) for child in _children(kind)])


def with_gaps_filled(schema: Any, input_schema: Any) -> Any:
    """Where all results are null, a column has the type of the input's. That is known only once all are there."""

    def filled(kind: Any, given: Any) -> Any:
        if given is None or pa.types.is_null(kind):
            return kind if given is None else given
        if is_list(kind) and is_list(given):
            return _with_children(kind, [filled(kind.value_type, given.value_type)])
        if pa.types.is_struct(kind) and pa.types.is_struct(given):
            return _with_children(kind, [filled(one.type, type_in(pa.schema(given), one.name)) for one in kind])
        return kind

    return pa.schema([(one.name, filled(one.type, type_in(input_schema, one.name))) for one in schema])


def merged_schema(schemas: Iterable[Any], where: str) -> Any:
    try:
        return pa.unify_schemas([pa.schema([]), *schemas], promote_options="permissive")
    except pa.ArrowException as error:
        reason = str(error).removeprefix("Unable to merge: ")
        raise InvalidJobError(f"{where} a column has no one type: {reason}. {_REMEDY}") from None


def joined(parts: Sequence[tuple[Any, int]], where: str) -> Any:
    """One table from several, each of which comes with its number of rows."""
    schema = merged_schema([table.schema for table, _ in parts], where)
    return pa.concat_tables([conformed(table, schema, rows, where) for table, rows in parts])


def without_results() -> Any:
    """The schema for results that are all None. A file needs a column to have rows."""
    return pa.schema([(RESULT_COLUMN, pa.null())])


def conformed(table: Any, schema: Any, rows: int, where: str) -> Any:
    """The table in a schema that its own is merged into. ``rows`` is given because a table of no columns has none."""
    if table.schema == schema and len(table) == rows:
        return table
    typed, columns = {one.name for one in table.schema if not pa.types.is_null(one.type)}, []
    for name, kind in zip(schema.names, schema.types):
        try:
            columns.append(table[name].cast(kind) if name in typed else pa.nulls(rows, kind))
        except pa.ArrowException as error:
            raise InvalidJobError(
                f"{where} the column {name!r} cannot be {kind} like the rest: {error}. {_REMEDY}"
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def types_within(kind: Any) -> list[Any]:
    """A type, and all that are nested in it."""
    if pa.types.is_dictionary(kind):
        return [kind, *types_within(kind.value_type)]
    return [kind, *(one for number in range(kind.num_fields) for one in types_within(kind.field(number).type))]


def _cannot_be_inferred(kind: Any) -> bool:
    return any(
        pa.types.is_map(one)
        or pa.types.is_uint64(one)
        or isinstance(one, pa.BaseExtensionType)
        or getattr(one, "unit", None) == "ns"
        for one in types_within(kind)
    )


def _signature(value: Any) -> Any:
    """Values with the same signature get the same type from Arrow, in whatever order they come."""
    if type(value) is dict:
        return tuple((key, _signature(part)) for key, part in value.items())
    if type(value) in (list, tuple):
        kinds = frozenset(map(type, value))
        return kinds if kinds <= _SIMPLE else frozenset(map(_signature, value))
    return type(value), getattr(value, "dtype", None), getattr(value, "tzinfo", None) is None


def _children(kind: Any) -> list[Any]:
    return [kind.value_type] if is_list(kind) else [one.type for one in kind] if pa.types.is_struct(kind) else []


def _with_children(kind: Any, children: Sequence[Any]) -> Any:
    if list(children) == _children(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([(one.name, child) for one, child in zip(kind, children)])
    return (
        pa.large_list(*children)
        if pa.types.is_large_list(kind)
        else pa.list_(*children, getattr(kind, "list_size", -1))
    )


def _fitting_type(column: Any, kind: Any) -> Any:
    """That type if the values are of its family, or else None. What has no values stays null, to agree with any type.

    The cast itself refuses any loss but a float's.
    """
    own = plain_type(column.type)
    if pa.types.is_null(own) or own == kind:
        return own
    if is_list(own) and is_list(kind):
        parts = [column.flatten()]
    elif (
        pa.types.is_struct(own) and pa.types.is_struct(kind) and [one.name for one in own] == [one.name for one in kind]
    ):
        parts = column.flatten()
    else:
        return kind if _is_of_family(column, own, kind) else None
    children = [_fitting_type(part, child) for part, child in zip(parts, _children(kind))]
    return None if None in children else _with_children(kind, children)


def _is_of_family(column: Any, own: Any, kind: Any) -> bool:
    if not any(all(any(test(one) for test in family) for one in (own, kind)) for family in _FAMILIES):
        return False
    if pa.types.is_floating(kind):
        import pyarrow.compute as pc

        is_same = pc.or_(pc.equal(column.cast(kind).cast(own), column), pc.is_nan(column))
        return bool(pc.all(is_same, min_count=0).as_py())
    return not pa.types.is_timestamp(kind) or (own.tz is None) == (kind.tz is None)
