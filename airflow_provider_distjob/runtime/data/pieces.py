"""The results of one chunk, saved as a file until the output is assembled from all of them.

A piece's name has all that a retry needs to know of it, so one listing shows what is done.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data.filesystems import FileInfo, FileSystem
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

JSON, FAILED = "json", "failed"
_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)-(\w+)-\w+")


class Piece(NamedTuple):
    start: int
    stop: int
    size: int
    kind: str
    """``json``, ``failed`` for an item that was given up, or else the hash of its Arrow schema."""
    path: str

    @classmethod
    def of(cls, file: FileInfo) -> Piece | None:
        found = _NAME.fullmatch(file.path)
        # After a power cut, a file can have its name without all of its content.
        if not found or int(found[3]) != file.size:
            return None
        return cls(int(found[1]), int(found[2]), file.size, found[4], file.path)


class OutputPart(NamedTuple):
    """One file of the output, and what it is made of."""

    path: str
    format: str
    scratch: str
    pieces: list[tuple[int, Piece]]
    """Each with the first item to take from it."""
    schema: Any = None
    error_columns: tuple[str, ...] = ()
    """The names of the columns for a failed item's error and index."""


class PieceFolder:
    def __init__(self, filesystem: FileSystem, folder: str) -> None:
        self.filesystem = filesystem
        self._folder = folder
        self._saved_schemas: set[str] = set()

    def pieces(self) -> list[Piece]:
        return list(filter(None, map(Piece.of, self.filesystem.files_in(f"{self._folder}/pieces"))))

    def save_json(self, start: int, values: list[Any], kind: str = JSON) -> Piece:
        lines = "".join(f"{json.dumps(value)}\n" for value in job_redactor()(values))
        return self.save(start, len(values), kind, lines.encode())

    def save_table(self, start: int, count: int, table: Any) -> Piece:
        import pyarrow as pa

        schema = table.schema.serialize().to_pybytes()
        if (kind := hashlib.sha256(schema).hexdigest()[:16]) not in self._saved_schemas:
            self.filesystem.write(f"{self._folder}/schemas/{kind}", schema)
            self._saved_schemas.add(kind)
        content = _serialized(table)
        if (redactor := job_redactor()).finds_secret_in(content):
            columns = [pa.array(redactor(column.to_pylist()), column.type) for column in table.columns]
            content = _serialized(pa.Table.from_arrays(columns, schema=table.schema))
        return self.save(start, count, kind, content)

    def save(self, start: int, count: int, kind: str, content: bytes) -> Piece:
        # An actor that was given up for lost may still write, and must not replace another's piece.
        path = f"{self._folder}/pieces/{start:012}-{start + count:012}-{len(content)}-{kind}-{os.urandom(4).hex()}"
        self.filesystem.write(path, content)
        return Piece(start, start + count, len(content), kind, path)

    @contextlib.contextmanager
    def deleting_if_unusable(self, piece: Piece) -> Iterator[None]:
        """With that piece, a retry would fail even after the code has been corrected."""
        try:
            yield
        except InvalidJobError as error:
            self.filesystem.delete(piece.path)
            raise InvalidJobError(
                f"{error} A retry does these items again, and keeps the results of the others. A clear does all again."
            ) from None

    def content(self, piece: Piece) -> bytes:
        return self.filesystem.read_whole(piece.path)

    def schema(self, kind: str) -> Any:
        import pyarrow as pa

        return pa.ipc.read_schema(pa.py_buffer(self.filesystem.read_whole(f"{self._folder}/schemas/{kind}")))


def _serialized(table: Any) -> bytes:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue().to_pybytes())


def cover(pieces: Iterable[Piece]) -> list[tuple[int, Piece]]:
    """The pieces in order, each with the first item to take from it, so that no item is taken twice."""
    chosen, position = [], 0
    for piece in sorted(pieces, key=lambda piece: (piece.start, -piece.stop, piece.path)):
        if piece.stop > position:
            chosen.append((max(position, piece.start), piece))
            position = piece.stop
    return chosen


def gaps(covered: Sequence[tuple[int, Piece]], count: int) -> list[range]:
    stops, starts = [0, *(piece.stop for _, piece in covered)], [*(first for first, _ in covered), count]
    return [range(stop, start) for stop, start in zip(stops, starts) if stop < start]
