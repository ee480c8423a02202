"""Cuts a pool's items into chunks that are large enough to hide Ray's cost per call, and small enough to share out."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

TARGET_SECONDS = 0.04
_MAX_ITEMS = 8192
_MAX_BYTES = 2 * 1024 * 1024
_GROWTH = 16
_PIECES = 8


@dataclass(order=True)
class Chunk:
    start: int
    items: list[Any] = field(compare=False)
    tries_used: int = field(default=0, compare=False)
    """Counted only for a chunk of one item."""
    nodes_lost: int = field(default=0, compare=False)


class Chunks:
    def __init__(self, items: Iterator[Any], start: int, total: int, batch_size: int, bytes_each: int) -> None:
        self._items = items
        self._next = start
        self._total = total
        self._batch_size = batch_size
        self._max_size = max(1, min(_MAX_ITEMS, _MAX_BYTES // max(1, bytes_each)))
        self._size = 1
        self._returned: list[Chunk] = []
        self.seconds_each = TARGET_SECONDS

    @property
    def waiting(self) -> int:
        return self._total - self._next + sum(len(chunk.items) for chunk in self._returned)

    def take(self, actors: int, in_order: int) -> Chunk | None:
        """The next chunk, if any. ``in_order`` results are complete, and work may run only so far ahead of them."""
        # Chunks get smaller towards the end, so that all actors finish together.
        size = min(self._size, max(1, self.waiting // (2 * actors)))
        size = max(1, size // self._batch_size) * self._batch_size
        if self._returned:
            chunk = heapq.heappop(self._returned)
            if len(chunk.items) > size:
                self.put_back(Chunk(chunk.start + size, chunk.items[size:]))
            return Chunk(chunk.start, chunk.items[:size], chunk.tries_used, chunk.nodes_lost)
        if self._next >= self._total or self._next - in_order > 4 * actors * max(self._max_size, self._batch_size, 64):
            return None
        chunk = Chunk(self._next, list(itertools.islice(self._items, min(size, self._total - self._next))))
        if not chunk.items:
            raise ValueError("items: the file has become shorter since the pool started.")
        self._next += len(chunk.items)
        return chunk

    def put_back(self, chunk: Chunk) -> None:
        if chunk.items:
            heapq.heappush(self._returned, chunk)

    def split(self, chunk: Chunk) -> None:
        """Split a chunk that has failed, to find out which of its items is at fault."""
        size = -(-len(chunk.items) // _PIECES)
        for offset in range(0, len(chunk.items), size):
            self.put_back(Chunk(chunk.start + offset, chunk.items[offset : offset + size]))

    def adapt_size(self, count: int, seconds: float, *, was_cut_short: bool) -> None:
        self.seconds_each = seconds / (count + 1 if was_cut_short else count)
        fitting = int(TARGET_SECONDS / max(self.seconds_each, 1e-9))
        # Where errors are frequent, most of a large chunk would only travel back and forth.
        limit = _GROWTH * (count if was_cut_short else max(self._size, count))
        self._size = max(1, min(fitting, limit, self._max_size))
