"""Reads Parquet. The driver reads only the footers, and a row group is streamed however large it is."""

from __future__ import annotations

import collections
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data.input_format import Block, InputFormat, Rows, ScannedFile, disagreement
from airflow_provider_distjob.runtime.data.tables import WHOLE_NUMBER, plain_type

_STEP_BYTES = 2 * 2**20
_MAX_STEP_ROWS = 16384
_GROWTH = 8
_NO_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


class ParquetInput(InputFormat):
    def scan(self, stream: IO[bytes], name: str, relative_path: str) -> ScannedFile:
        try:
            file = pq.ParquetFile(stream)
        except (pa.ArrowException, OSError) as error:
            raise InvalidJobError(f"items: {name} is not a whole Parquet file: {error}") from None
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        blocks = [Block(group.num_rows, number, group.total_byte_size) for number, group in enumerate(groups)]
        schema = file.schema_arrow
        for column, count in collections.Counter(schema.names).items():
            if count > 1 and column in (self._chosen or [column]):
                raise InvalidJobError(f"items: {name} has {count} columns named {column!r}. Rename one.")
        columns = dict(zip(schema.names, map(plain_type, schema.types)))
        implied = {**_partitions(relative_path), **_counting_index(schema, file.metadata.num_rows)}
        implied = {key: value for key, value in implied.items() if key not in columns}
        return ScannedFile(name, blocks, "", implied, {**columns, **dict.fromkeys(implied)})

    def settle_schema(self, files: Sequence[ScannedFile]) -> None:
        self.schema = pa.schema([(name, _common_type(name, files)) for name in self._common_columns(files)])

    def read(self, stream: IO[bytes], file: ScannedFile, blocks: Sequence[Block]) -> Iterator[Rows]:
        stored = [name for name in self.schema.names if name not in file.layout]
        opened = pq.ParquetFile(stream, buffer_size=_STEP_BYTES, pre_buffer=False)
        rows = _GROWTH
        position = sum(opened.metadata.row_group(number).num_rows for number in range(blocks[0].position))
        for block in blocks:
            try:
                for batch in opened.iter_batches(rows, [block.position], stored, use_threads=False):
                    columns = [_column(batch, position, field, file.layout) for field in self.schema]
                    position += len(batch)
                    table = pa.Table.from_arrays(columns, schema=self.schema)
                    # The footer has only the encoded size, which repeated values make far smaller.
                    fitting = _STEP_BYTES * len(table) // max(1, table.nbytes)
                    opened.reader.set_batch_size(rows := max(1, min(_MAX_STEP_ROWS, _GROWTH * rows, fitting)))
                    yield table
            except (pa.ArrowException, OSError) as error:
                raise InvalidJobError(
                    f"items: row group {block.position} of {file.name} cannot be read: {error}"
                ) from None


def _partitions(relative_path: str) -> dict[str, str | None]:
    """The columns that a partitioned table keeps in the names of its folders, as in ``year=2026/``."""
    pairs = (map(urllib.parse.unquote, part.split("=", 1)) for part in relative_path.split("/")[:-1] if "=" in part)
    return {key: None if value == _NO_PARTITION_VALUE else value for key, value in pairs}


def _counting_index(schema: Any, rows: int) -> dict[str, range]:
    """pandas stores an index that counts evenly only as its first and last number."""
    indexes = [one for one in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(one, dict)]
    ranges = {str(one["name"]): range(one["start"], one["stop"], one["step"]) for one in indexes if one["name"]}
    return {name: numbers for name, numbers in ranges.items() if len(numbers) == rows}


def _column(batch: Any, position: int, field: Any, implied: dict[str, Any]) -> Any:
    if field.name not in implied:
        column = batch.column(field.name)
    elif isinstance(implied[field.name], range):
        column = pa.array(implied[field.name][position : position + len(batch)])
    else:
        column = pa.repeat(implied[field.name], len(batch))
    return column if column.type == field.type else column.cast(field.type)


def _common_type(name: str, files: Sequence[ScannedFile]) -> Any:
    stored = [file for file in files if name not in file.layout]
    if not stored:
        are_numbers = all(
            isinstance(one, range) or re.fullmatch(WHOLE_NUMBER, one or "0")
            for one in (file.layout[name] for file in files)
        )
        return pa.int64() if are_numbers else pa.string()
    first, common = stored[0], stored[0].columns[name]
    for file in stored[1:]:
        if (own := file.columns[name]) == common:
            continue
        first = file if pa.types.is_null(common) else first
        try:
            # Without promotion, a column that is all null agrees with any other, and an int32 with no int64.
            schemas = [pa.schema([(name, _usual_form(one))]) for one in (common, own)]
            common = pa.unify_schemas(schemas).field(0).type
        except pa.ArrowException:
            raise disagreement(first, file, f"the column {name!r} is {common} in one and {own} in the other") from None
    return common


def _usual_form(kind: Any) -> Any:
    """Writers differ in how Arrow should hold the same Parquet type."""
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(_usual_form(kind.value_type))
    return (
        {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(kind, kind)
        if not kind.num_fields
        else kind
    )
