"""Cuts a pool's items into chunks that are large enough to hide the cost of a call, and small enough to share out."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

SHORTEST_SECONDS = 0.04
"""A chunk that takes this long hides Ray's cost per call."""
_GROWTH = 16
_PIECES = 8


@dataclass(order=True)
class Chunk:
    start: int
    stop: int = field(compare=False)
    tries_used: int = field(default=0, compare=False)
    """Counted only for a chunk of one item."""
    nodes_lost: int = field(default=0, compare=False)

    @property
    def size(self) -> int:
        return self.stop - self.start


class Chunks:
    def __init__(self, spans: Iterable[range], batch_size: int = 1, block_starts: Sequence[int] | None = None) -> None:
        """With ``block_starts``, the items are in files, where a jump costs an actor the rest of a block."""
        self._waiting = [Chunk(span.start, span.stop) for span in spans if span]
        self._batch_size = batch_size
        self._block_starts = block_starts
        self._size = 1
        self.waiting = sum(chunk.size for chunk in self._waiting)
        self.seconds_each = SHORTEST_SECONDS

    def take(self, own: range, everyones: Collection[range]) -> Chunk | None:
        """The next chunk for an actor, if any. Each range has the items at which an actor can go on without a jump."""
        if not self._waiting:
            return None
        # Chunks get smaller towards the end, so that all actors finish together.
        smallest = 1 if self._block_starts is None else int(SHORTEST_SECONDS / max(self.seconds_each, 1e-9))
        size = min(self._size, max(smallest, self.waiting // (2 * len(everyones))))
        size = max(1, size // self._batch_size) * self._batch_size
        chunk = self._waiting.pop(0 if self._block_starts is None else self._choose(own, everyones, size))
        self.waiting -= chunk.size
        if chunk.size > size:
            self.put_back(Chunk(chunk.start + size, chunk.stop))
            chunk.stop = chunk.start + size
        return chunk

    def put_back(self, chunk: Chunk) -> None:
        if chunk.size > 0:
            bisect.insort(self._waiting, chunk)
            self.waiting += chunk.size

    def split(self, chunk: Chunk) -> None:
        """Split a chunk that has failed, to find out which of its items is at fault."""
        size = -(-chunk.size // _PIECES)
        for start in range(chunk.start, chunk.stop, size):
            self.put_back(Chunk(start, min(chunk.stop, start + size)))

    def adapt_size(
        self, count: int, seconds: float, target_seconds: float, max_size: int, *, was_cut_short: bool
    ) -> None:
        self.seconds_each = seconds / (count + 1 if was_cut_short else count)
        fitting = int(target_seconds / max(self.seconds_each, 1e-9))
        # Where errors are frequent, most of a large chunk would only travel back and forth.
        limit = _GROWTH * (count if was_cut_short else max(self._size, count))
        self._size = max(1, min(fitting, limit, max_size))

    def _choose(self, own: range, everyones: Collection[range], size: int) -> int:
        """An actor goes on where it is, or else where no one is, or else takes over the far end of another's items."""
        waiting = self._waiting
        nearest = bisect.bisect_left(waiting, Chunk(own.start, own.start))
        if nearest < len(waiting) and waiting[nearest].start in own:
            return nearest
        for index, chunk in enumerate(waiting):
            if not any(chunk.start in reach for reach in everyones):
                return index
        index = max(range(len(waiting)), key=lambda index: waiting[index].size)
        largest, starts = waiting[index], self._block_starts or ()
        block = bisect.bisect_left(starts, largest.start + size)
        has_block = block < len(starts) and starts[block] < largest.stop
        kept = starts[block] - largest.start if has_block else largest.size // 2
        # Whole batches, so that where they begin does not depend on who takes them.
        cut = largest.start - (-kept // self._batch_size) * self._batch_size
        if not largest.start < cut < largest.stop:
            return index
        waiting[index : index + 1] = [Chunk(largest.start, cut), Chunk(cut, largest.stop)]
        return index + 1
