"""Writes one file of the output from its pieces, holding only a few of them in memory."""

from __future__ import annotations

import contextlib
import gzip
from collections.abc import Iterator
from typing import IO, Any

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.pieces import OutputPart, PieceFolder


def assemble(part: OutputPart, folder: PieceFolder) -> None:
    with folder.filesystem.create(part.path, part.scratch) as file, _compressing(file, part.path) as sink:
        if part.format == names.JSON_LINES:
            for first, piece in part.pieces:
                sink.write(folder.content(piece).split(b"\n", first - piece.start)[-1])
        else:
            from airflow_provider_distjob.runtime.data.table_output import write_tables

            write_tables(part, folder, sink)


@contextlib.contextmanager
def _compressing(file: IO[bytes], path: str) -> Iterator[Any]:
    with gzip.GzipFile("", "wb", 6, file) if names.is_gzipped(path) else contextlib.nullcontext(file) as sink:
        yield sink
