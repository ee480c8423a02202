"""Cuts a replica's log into chunks of whole lines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

TAIL_BYTES = 256 * 1024
CHUNK_LINES = 100
"""The size of a chunk. It is small, so that logging one does not hold up an event loop."""


class LogChunk(NamedTuple):
    lines: Sequence[bytes]
    """Whole lines, each with its line ending. A chunk with no lines only says that the stream is open."""
    cursor: str | None
    """Passing this to ``Backend.logs`` continues after these lines."""


def whole_lines(data: bytes, *, more_follows: bool, has_ended: bool) -> list[bytes]:
    """Split a piece of a log into lines, leaving out the last if it may be unfinished."""
    lines = data.splitlines(keepends=True)
    # A lone carriage return ends a line, unless this piece cut a CRLF in two.
    is_whole = data.endswith(b"\n") or (not more_follows and (has_ended or data.endswith(b"\r")))
    return lines if is_whole or (len(lines) == 1 and len(data) >= TAIL_BYTES) else lines[:-1]


def batches(lines: Sequence[bytes]) -> Iterator[Sequence[bytes]]:
    for start in range(0, len(lines), CHUNK_LINES):
        yield lines[start : start + CHUNK_LINES]
