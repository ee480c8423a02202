"""Messages from a job to its task, carried in the job's own output.

A message is JSON, cut into frames that each fit one atomic write to a pipe::

    ::distjob:<version>:<nonce>:<kind>:<id>:<part>:<parts>:<piece of JSON>:<CRC-32 of the piece>

A node that runs several ranks starts each line of their output with ``[<nonce> <rank>] ``.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any, NamedTuple

VERSION = 1
MAX_FRAME_BYTES = 4096
REDRAW_ENDING = b"\x1b[A\n"
"""Ends a progress bar's redraw. A container's log holds back a line that ends with a carriage return."""
_PIECE_BYTES = 3900
SMALL_PARTS = 2048
"""A message with more frames, such as a pool's results, is assembled only by the task that returns it."""
MAX_RUNS = 16
"""How many of a job's MLflow and W&B runs are kept."""
_MAX_PARTS = 100_000
_MAX_UNFINISHED = 64
_FRAME = re.compile(rb"(\w+):(\w+):(\d{1,6}):(\d{1,6}):(.*):([0-9a-f]{8})", re.DOTALL)


class Frame(NamedTuple):
    kind: str
    message_id: bytes
    part: int
    parts: int
    piece: bytes


class Line(NamedTuple):
    """A line of output. A frame may follow text, since a rank can send while its last line is unfinished."""

    rank: int | None
    text: bytes
    frame: Frame | None


def encode(nonce: str, kind: str, body: dict[str, Any]) -> list[bytes]:
    payload = json.dumps(body, separators=(",", ":")).encode()
    pieces = [payload[start : start + _PIECE_BYTES] for start in range(0, len(payload), _PIECE_BYTES)]
    head = b"%s%s:%s" % (marker(nonce), kind.encode(), os.urandom(4).hex().encode())
    return [
        b"%s:%d:%d:%s:%08x\n" % (head, part, len(pieces), piece, zlib.crc32(piece)) for part, piece in enumerate(pieces)
    ]


def say(text: str) -> None:
    """Add a line to the job's log, marked as the provider's own."""
    print(f"[distjob] {text}", flush=True)


def is_redraw(line: bytes) -> bool:
    return line.endswith(b"\r") or REDRAW_ENDING[:-1] in line


def rank_tag(nonce: str, rank: int) -> bytes:
    return f"[{nonce} {rank}] ".encode()


def marker(nonce: str) -> bytes:
    return f"::distjob:{VERSION}:{nonce}:".encode()


class Decoder:
    """Reads the output of one node."""

    def __init__(self, nonce: str) -> None:
        self._marker = marker(nonce)
        self._tag = re.compile(rb"\[%s (\d{1,9})\] " % re.escape(nonce.encode()))
        self._unfinished: dict[bytes, list[bytes]] = {}

    def parse(self, line: bytes) -> Line:
        """Split a line into its rank, text and frame. Anything but an intact frame of this job is left as text."""
        rank = None
        line = line.rstrip(b"\r\n")
        if tag := self._tag.match(line):
            rank, line = int(tag[1]), line[tag.end() :]
        text, has_marker, rest = line.partition(self._marker)
        found = _FRAME.fullmatch(rest) if has_marker else None
        if not found or zlib.crc32(found[5]) != int(found[6], 16):
            return Line(rank, line, None)
        return Line(rank, text, Frame(found[1].decode(), found[2], int(found[3]), int(found[4]), found[5]))

    def assemble(self, frame: Frame) -> dict[str, Any] | None:
        """The body of the message that this frame completes, if it does."""
        pieces = self._unfinished.pop(frame.message_id, [])
        if frame.part != len(pieces) or frame.parts > _MAX_PARTS:
            return None
        pieces.append(frame.piece)
        if len(pieces) < frame.parts:
            if len(self._unfinished) >= _MAX_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]
            self._unfinished[frame.message_id] = pieces
            return None
        try:
            body = json.loads(b"".join(pieces))
        except ValueError:
            return None
        return body if isinstance(body, dict) else None
