"""Reads JSON Lines. A line may be any JSON value, and pyarrow is needed only if batches are wanted as columns."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import input_format
from airflow_provider_distjob.runtime.data.input_format import Block, InputFormat, Rows, ScannedFile
from airflow_provider_distjob.runtime.data.names import extension_of
from airflow_provider_distjob.runtime.data.text_files import TextBlock, TextScanner, end_of_lines, read_texts

_KINDS = {int: "numbers", float: "numbers", str: "text", bool: "true or false", list: "lists", dict: "objects"}


@dataclass
class _Keys:
    """What the rows of one file have."""

    kinds: dict[str, set[str]] = field(default_factory=dict)
    in_every_row: set[str] | None = None
    schema: Any = None

    def add(self, rows: Sequence[dict[str, Any]]) -> None:
        for shape in dict.fromkeys((tuple(row), tuple(map(type, row.values()))) for row in rows):
            self.in_every_row = {*shape[0]} if self.in_every_row is None else self.in_every_row & {*shape[0]}
            for key, kind in zip(*shape):
                self.kinds.setdefault(key, set()).update([_KINDS[kind]] if kind in _KINDS else [])


class JsonLinesInput(InputFormat):
    def scan(self, stream: IO[bytes], name: str, relative_path: str) -> ScannedFile:
        scanner, blocks, keys = TextScanner(stream, name), [], _Keys()
        values: list[Any] = []
        for block in scanner.blocks(lambda block: end_of_lines(block.text, 0, len(block.text))):
            values = _checked_values(block, name)
            blocks.append(Block(len(values), block.position, block.size))
            if self._chosen or self._needs_arrow:
                require_rows(values, name)
            if self._chosen or self._has_many_files:
                keys.add([value for value in values if isinstance(value, dict)])
            if self._needs_arrow:
                keys.schema = _schema_with(keys.schema, with_columns(values, self._chosen), f"items: in {name},")
        is_one_list = [block.rows for block in blocks if block.rows] == [1] and values and isinstance(values[0], list)
        if is_one_list and extension_of(name) == ".json" and any(isinstance(one, dict) for one in values[0]):
            raise InvalidJobError(
                f"items: {name} is one JSON array, and not one row on each line. "
                'Save it as JSON Lines, in pandas with to_json(orient="records", lines=True).'
            )
        return ScannedFile(name, blocks, scanner.digest, scanner.encoding, keys)

    def settle_schema(self, files: Sequence[ScannedFile]) -> None:
        files = [file for file in files if file.columns.kinds or file.columns.schema]
        if self._chosen and files:
            keys = {key: None for file in files for key in file.columns.kinds}
            input_format.require_columns(self._chosen, keys, files[0].name)
        for file in files[1:]:
            if difference := self._difference(files[0], file) or self._difference(file, files[0]):
                raise input_format.disagreement(files[0], file, difference)
        if self._needs_arrow:
            from airflow_provider_distjob.runtime.data.tables import merged_schema

            for file in files:
                schemas = filter(None, [self.schema, file.columns.schema])
                self.schema = merged_schema(schemas, f"items: in {file.name} and the files before it,")

    def read(self, stream: IO[bytes], file: ScannedFile, blocks: Sequence[Block]) -> Iterator[Rows]:
        for text in read_texts(stream, file.name, file.layout, blocks):
            lines = [line for line in io.StringIO(text, newline=None) if line.strip()]
            if self._needs_arrow:
                from airflow_provider_distjob.runtime.data.tables import table_from_json

                yield table_from_json("".join(lines).encode(), self.schema)
            else:
                yield with_columns(list(map(json.loads, lines)), self._chosen)

    def _difference(self, one: ScannedFile, other: ScannedFile) -> str | None:
        """Keys may be optional, so only one that a file always has, or whose kinds all differ, counts."""
        for key, kinds in one.columns.kinds.items():
            others = other.columns.kinds.get(key)
            if others is None and not self._chosen and key in one.columns.in_every_row:
                return f"only {one.name} has the column {key!r}"
            if kinds and others and not kinds & others and key in (self._chosen or [key]):
                return f"the column {key!r} has {min(kinds)} in {one.name}, and {min(others)} in {other.name}"
        return None


def require_rows(items: Sequence[Any], where: str) -> None:
    if others := [item for item in items if not isinstance(item, dict)]:
        raise InvalidJobError(
            f"columns and batch_format need every item to be a row, as a dict, but {where} has one of type "
            f"{type(others[0]).__name__}. Leave them out."
        )


def with_columns(rows: list[Any], columns: Sequence[str] | None) -> list[Any]:
    return [{name: row.get(name) for name in columns} for row in rows] if columns else rows


def _schema_with(schema: Any, rows: list[Any], where: str) -> Any:
    from airflow_provider_distjob.runtime.data.tables import merged_schema, table_from_rows

    return merged_schema(filter(None, [schema, table_from_rows(rows, None, where).schema]), where)


def _checked_values(block: TextBlock, name: str) -> list[Any]:
    values = []
    for number, line in enumerate(io.StringIO(block.text, newline=None), block.first_line):
        try:
            values += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise InvalidJobError(
                f"items: line {number} of {name} is not JSON: {error}. JSON Lines has one whole value on each line. "
                "For another format, set items_format."
            ) from None
    return values
