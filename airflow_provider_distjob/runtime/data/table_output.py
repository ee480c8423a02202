"""Writes a pool's results as Parquet or CSV."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import names, tables
from airflow_provider_distjob.runtime.data.pieces import FAILED, OutputPart, PieceFolder

_ROW_GROUP_BYTES = 8 * 2**20
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
"""A spreadsheet runs a cell that starts like this, even if it is in quotes."""


def check_schema(schema: Any, file_format: str) -> None:
    for field in schema:
        if file_format == names.PARQUET:
            _check_for_parquet(field)
        elif any("binary" in str(one) and not one.num_fields for one in tables.types_within(field.type)):
            raise InvalidJobError(
                f"output_path is a CSV, which cannot hold the bytes of the column {field.name!r}. "
                "Write Parquet, or return them as text, for instance in base64."
            )


def _check_for_parquet(field: Any) -> None:
    import pyarrow.parquet

    try:
        pyarrow.parquet.ParquetWriter(pa.BufferOutputStream(), pa.schema([field])).close()
    except pa.ArrowException as error:
        raise InvalidJobError(f"Parquet cannot hold the column {field.name!r}, a {field.type}: {error}") from None


def with_error_columns(schema: Any) -> tuple[Any, tuple[str, ...]]:
    """A name that the results already have gets an underscore before it."""
    for name, kind in [("error", pa.string()), ("index", pa.int64())]:
        while name in schema.names:
            name = f"_{name}"
        schema = schema.append(pa.field(name, kind))
    return schema, tuple(schema.names[-2:])


def write_tables(part: OutputPart, folder: PieceFolder, sink: IO[bytes]) -> None:
    groups = _row_groups(_tables(part, folder))
    if part.format == names.PARQUET:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(sink, part.schema) as writer:
            for table in groups:
                writer.write_table(table)
    else:
        import pyarrow.csv

        delimiter = "\t" if names.extension_of(part.path) == ".tsv" else ","
        schema = _for_csv(part.schema.empty_table()).schema
        with pyarrow.csv.CSVWriter(sink, schema, write_options=pyarrow.csv.WriteOptions(delimiter=delimiter)) as writer:
            for table in groups:
                writer.write_table(_for_csv(table))


def _tables(part: OutputPart, folder: PieceFolder) -> Iterator[Any]:
    for first, piece in part.pieces:
        content = folder.content(piece)
        if piece.kind == FAILED:
            table = pa.table([[json.loads(content)["error"]], [piece.start]], names=part.error_columns)
        else:
            table = pa.ipc.open_stream(content).read_all()
        with folder.deleting_if_unusable(piece):
            where = f"In the results of items {piece.start} to {piece.stop - 1},"
            table = tables.conformed(table, part.schema, piece.stop - piece.start, where)
        yield table[first - piece.start :]


def _row_groups(small_tables: Iterable[Any]) -> Iterator[Any]:
    held, size = [], 0
    for table in small_tables:
        held.append(table)
        size += table.get_total_buffer_size()
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _for_csv(table: Any) -> Any:
    import pyarrow.compute as pc

    columns = []
    for column in table.columns:
        kind = column.type
        if kind.num_fields or pa.types.is_duration(kind) or isinstance(kind, pa.BaseExtensionType):
            column = pa.array(map(_as_text, column.to_pylist()), pa.string())
        elif "string" in str(kind):
            column = pc.replace_substring_regex(column.cast(pa.large_string()), _FORMULA, r"'\1")
        # A row that is one null would be an empty line, which readers skip.
        columns.append(column.cast(pa.large_string()).fill_null("") if table.num_columns == 1 else column)
    return pa.table(columns, names=[re.sub(_FORMULA, r"'\1", name) for name in table.column_names])


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, (list, dict)) else str(value)
