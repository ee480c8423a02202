"""Reads CSV files that have a header, as spreadsheets and programs save them."""

from __future__ import annotations

import collections
import contextlib
import csv
import functools
import io
import itertools
import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import csv_types
from airflow_provider_distjob.runtime.data.input_format import Block, InputFormat, Rows, ScannedFile, require_columns
from airflow_provider_distjob.runtime.data.names import extension_of
from airflow_provider_distjob.runtime.data.text_files import TextBlock, TextScanner, end_of_lines, read_texts

_DELIMITERS = "\t;,|"
"""If two fit equally well, the one that is rarer in text is taken."""
_BEFORE_THE_HEADER = re.compile(r'(?:"?sep=(.)"?[\r\n]+)?(?:(?:[ ,;\t|]|"")*[\r\n])*', re.IGNORECASE)
_SAMPLE_ROWS = 20
_MAX_CELL_CHARACTERS = 2**25
_QUOTING = "Put a cell that has the separator, a quote or a line break in quotes, and double each quote inside it."


class _Layout(NamedTuple):
    encoding: str
    delimiter: str
    names: list[str]
    unnamed: list[str]
    """The names that were made up for columns with an empty header."""
    header_length: int
    first_position: int
    has_crlf: bool


class _BadRowError(Exception):
    pass


class CsvInput(InputFormat):
    def scan(self, stream: IO[bytes], name: str, relative_path: str) -> ScannedFile:
        scanner, blocks = TextScanner(stream, name), []
        layout: _Layout | None = None
        types: dict[str, Any] = {}

        def end_of_records(block: TextBlock) -> int:
            return _end_of_records(block, (layout or _layout_of(block, scanner.encoding, name)).delimiter, name)

        for block in scanner.blocks(end_of_records):
            if not layout:
                layout = _layout_of(block, scanner.encoding, name)
                readings = csv_types.readings_for(layout.delimiter)
                types = {one: readings if one in (self._chosen or [one]) else () for one in layout.names}
            if types:
                cells = _checked_cells(block, layout, name)
                blocks.append(Block(len(cells), block.position, block.size))
                types = {one: csv_types.possible_readings(cells[one], types[one]) for one in types}
        # A spreadsheet saves the columns that once had something in them too.
        columns = {
            one: own for one, own in types.items() if not (layout and one in layout.unnamed and csv_types.EMPTY in own)
        }
        return ScannedFile(name, blocks, scanner.digest, layout, columns)

    def settle_schema(self, files: Sequence[ScannedFile]) -> None:
        files = [file for file in files if file.columns]
        self._readings = {
            name: csv_types.chosen_reading(
                name, [(one.name, one.columns[name]) for one in files], self._given_types.get(name)
            )
            for name in (self._common_columns(files) if files else ())
        }
        for file in files[:1]:
            require_columns(list(self._given_types), file.columns, file.name, "column_types")
        self.schema = pa.schema(
            [(name, one.arrow_type if one else pa.string()) for name, one in self._readings.items()]
        )

    def read(self, stream: IO[bytes], file: ScannedFile, blocks: Sequence[Block]) -> Iterator[Rows]:
        layout = file.layout
        for block, text in zip(blocks, read_texts(stream, file.name, layout.encoding, blocks)):
            cells = _cells(text, block.position, layout)
            columns = [csv_types.converted(cells[name], reading) for name, reading in self._readings.items()]
            yield pa.Table.from_arrays(columns, schema=self.schema)


def _layout_of(block: TextBlock, encoding: str, name: str) -> _Layout:
    before = _BEFORE_THE_HEADER.match(block.text)
    assert before
    text = block.text[before.end() :]
    best = max(_DELIMITERS, key=lambda one: _how_well_it_separates(text, one))
    usual = "\t" if extension_of(name) == ".tsv" else ","
    delimiter = before[1] or (best if usual == "," and _how_well_it_separates(text, best)[0] else usual)
    lines = io.StringIO(text, newline="")
    try:
        header = [cell.strip() for cell in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error as error:
        raise InvalidJobError(f"items: the header of {name} cannot be read: {error}. {_QUOTING}") from None
    names = [cell or f"column_{number}" for number, cell in enumerate(header, 1)]
    for column, count in collections.Counter(names).items():
        if count > 1:
            raise InvalidJobError(f"items: the header of {name} has {count} columns named {column!r}. Rename one.")
    unnamed, length = [one for one, cell in zip(names, header) if not cell], before.end() + lines.tell()
    return _Layout(encoding, delimiter, names, unnamed, length, block.position, block.text.endswith("\r\n", 0, length))


def _how_well_it_separates(text: str, delimiter: str) -> tuple[bool, int]:
    counts = []
    with contextlib.suppress(csv.Error):
        for row in itertools.islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), _SAMPLE_ROWS):
            counts.append(len(row))
    if not counts or counts[0] < 2:
        return False, 0
    return True, counts.count(counts[0])


def _quoted_cells(text: str, delimiter: str) -> Iterator[re.Match[str]]:
    """A quote opens a cell only at its start. The group is empty if the text ends before the cell does."""
    return re.finditer(rf'"(?<![^{re.escape(delimiter)}\r\n]")[^"]*(?:""[^"]*)*("?)', text)


def _end_of_records(block: TextBlock, delimiter: str, name: str) -> int:
    text, stop = block.text, len(block.text)
    for cell in reversed(list(_quoted_cells(text, delimiter))):
        if not cell[1] and len(text) - cell.start() > _MAX_CELL_CHARACTERS:
            raise _unclosed_quote(block, cell, name)
        if end := end_of_lines(text, cell.end(), stop):
            return end
        stop = cell.start()
    return end_of_lines(text, 0, stop)


def _checked_cells(block: TextBlock, layout: _Layout, name: str) -> Any:
    for cell in _quoted_cells(block.text, layout.delimiter):
        # Arrow would drop such quotes, and swallow any rows between them, and the number of cells might still be right.
        goes_on = block.text[cell.end() : cell.end() + 1] not in (layout.delimiter, "\r", "\n", "")
        if not cell[1] or goes_on:
            raise _unclosed_quote(block, cell, name)
    try:
        return _cells(block.text, block.position, layout)
    except _BadRowError as error:
        (row,) = error.args
        first_line = re.escape(re.split("[\r\n]", row.text)[0])
        found = re.search(rf"(?<![^\r\n]){first_line}(?![^\r\n])", block.text)
        raise InvalidJobError(
            f"items: line {block.line_at(found.start() if found else 0)} of {name} has {row.actual_columns} cell(s), "
            f"but its header has {row.expected_columns}, separated by {layout.delimiter!r}: "
            f"{reprlib.repr(row.text)}. {_QUOTING}"
        ) from None


def _unclosed_quote(block: TextBlock, cell: re.Match[str], name: str) -> InvalidJobError:
    line = block.line_at(cell.start())
    return InvalidJobError(
        f"items: line {line} of {name} opens a quote that is not closed at the end of its cell. {_QUOTING}"
    )


def _cells(text: str, position: int, layout: _Layout) -> Any:
    """A table of the cells as text, without the empty rows."""
    text = text[layout.header_length :] if position == layout.first_position else text
    # What changed the line endings of the file has changed those inside its cells too.
    data, bad_rows = (text.replace("\r\n", "\n") if layout.has_crlf else text).encode(), []

    def skip(row: Any) -> str:
        if row.text.strip(f'{layout.delimiter} \t"'):
            bad_rows.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        # The first line break keeps Arrow from refusing an empty block, or dropping a byte order mark in a cell.
        pa.BufferReader(b"\n" + data),
        pyarrow.csv.ReadOptions(column_names=layout.names, use_threads=False, block_size=len(data) + 2),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=skip),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(layout.names, pa.string())),
    )
    if bad_rows:
        raise _BadRowError(bad_rows[0])
    # With one column, an empty cell in quotes is how a missing value is written.
    content = r"\S|^$" if table.num_columns == 1 else r"\S"
    return table.filter(functools.reduce(pc.or_, (pc.match_substring_regex(one, content) for one in table.columns)))
