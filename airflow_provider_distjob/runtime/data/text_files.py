"""Cuts a text file into blocks of whole records, and reads such a block back."""

from __future__ import annotations

import codecs
import gzip
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple, cast

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.input_format import Block

BLOCK_BYTES = 2**20


class TextBlock(NamedTuple):
    text: str
    position: int
    size: int
    first_line: int

    def line_at(self, index: int) -> int:
        return self.first_line + _line_breaks(self.text[:index])


class TextScanner:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream = _uncompressed(stream, name)
        self._name = name
        self._hash = hashlib.sha256()
        self._data = self._read()
        self.encoding = json.detect_encoding(self._data[:4])

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def blocks(self, end_of_records: Callable[[TextBlock], int]) -> Iterator[TextBlock]:
        """``end_of_records`` gives the length of the whole records that a text starts with."""
        decoder, mark_bytes = codecs.getincrementaldecoder(self.encoding)(), len("".encode(self.encoding))
        text, position, line, data = "", mark_bytes, 1, self._data
        while data:
            following = self._read()
            try:
                text += decoder.decode(data, final=not following)
            except UnicodeDecodeError as error:
                line += _line_breaks(text) + error.object.count(b"\n", 0, error.start)
                raise InvalidJobError(
                    f"items: {self._name} is not valid {self.encoding} ({error.reason}, in line {line}). "
                    "Save the file as UTF-8."
                ) from None
            cut = end_of_records(TextBlock(text, position, 0, line)) if following else len(text)
            whole, text, data = text[:cut], text[cut:], following
            if whole:
                size = len(whole.encode(self.encoding)) - mark_bytes
                yield TextBlock(whole, position, size, line)
                position, line = position + size, line + _line_breaks(whole)

    def _read(self) -> bytes:
        try:
            data = self._stream.read(BLOCK_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidJobError(f"items: {self._name} is not a whole gzip file: {error}.") from None
        self._hash.update(data)
        return data


def read_texts(stream: IO[bytes], name: str, encoding: str, blocks: Sequence[Block]) -> Iterator[str]:
    stream = _uncompressed(stream, name)
    byte_order_mark = stream.read(len("".encode(encoding)))
    for block in blocks:
        stream.seek(block.position)
        yield (byte_order_mark + stream.read(block.size)).decode(encoding)


def end_of_lines(text: str, start: int, stop: int) -> int:
    """The index after the last line break in that range, or 0. A final CR may be the first half of a CRLF."""
    return text.rfind("\n", start, stop) + 1 or text.rfind("\r", start, min(stop, len(text) - 1)) + 1


def _line_breaks(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _uncompressed(stream: IO[bytes], name: str) -> IO[bytes]:
    return cast("IO[bytes]", gzip.GzipFile(fileobj=stream)) if names.is_gzipped(name) else stream
