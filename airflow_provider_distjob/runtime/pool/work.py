"""The two things that a pool's actors do: process the items, and then assemble the output's files."""

from __future__ import annotations

import reprlib
import time
from collections.abc import Sequence
from typing import Any

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.data import pieces
from airflow_provider_distjob.runtime.data.output import Output
from airflow_provider_distjob.runtime.data.pieces import OutputPart
from airflow_provider_distjob.runtime.pool.actor_group import Call
from airflow_provider_distjob.runtime.pool.agent_connection import log
from airflow_provider_distjob.runtime.pool.chunks import SHORTEST_SECONDS, Chunk, Chunks
from airflow_provider_distjob.runtime.pool.dispatcher import Work
from airflow_provider_distjob.runtime.pool.items import Items
from airflow_provider_distjob.runtime.pool.processor import ChunkResult
from airflow_provider_distjob.runtime.pool.results import Results
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.ranks import api

_MAX_ERRORS_SHOWN = 10
_PIECE_SECONDS = (0.25, 60)
_SHARE_AT_RISK = 0.02
_MAX_ROWS, _MAX_ROW_BYTES = 65536, 4 * 2**20
_MAX_SENT_ITEMS, _MAX_SENT_BYTES = 8192, 2 * 2**20
_ASSEMBLY_RETRIES = 2


class ItemWork(Work):
    unit = "item"

    def __init__(self, items: Items, output: Output | None, settings: PoolSettings) -> None:
        spans = output.missing() if output else [range(items.count)]
        block_starts = items.dataset.block_starts if items.dataset else None
        super().__init__(Chunks(spans, settings.batch_size or 1, block_starts), settings.max_item_retries)
        self.results = Results()
        self.skipped = items.count - self.left
        self._items = items
        self._output = output
        self._settings = settings
        self._failed = output.failed if output else 0
        self._errors_shown = 0
        self._began: float | None = None

    def send(self, actor: Any, chunk: Chunk) -> list[Call]:
        """Reading and writing are calls of their own, so that a slow store does not count against ``item_timeout``."""
        self._began = self._began or time.monotonic()
        budget, limit = 2 * self._target_seconds(), self._settings.item_timeout or float("inf")
        calls = [Call(actor.read.remote(chunk.start, chunk.stop), chunk)] if self._items.dataset else []
        sent = None if self._items.dataset else self._items.read(chunk.start, chunk.stop)
        calls.append(Call(actor.work.remote(sent, budget), chunk, limit + budget))
        return [*calls, Call(actor.write.remote(chunk.start), chunk)] if self._output else calls

    def accept(self, chunk: Chunk, answer: ChunkResult) -> None:
        failed_at = chunk.start + answer.finished
        rest = min(chunk.stop, failed_at + (self._settings.batch_size or 1)) if answer.error else failed_at
        self.chunks.put_back(Chunk(rest, chunk.stop))
        limits = self._target_seconds(), self._max_size(answer)
        self.chunks.adapt_size(answer.finished, answer.seconds, *limits, was_cut_short=bool(answer.error))
        if self._output and answer.piece:
            self._output.add(answer.piece)
        elif answer.finished:
            self.results.add(chunk.start, answer.results)
        self.left -= answer.finished
        if answer.error:
            self.retry(Chunk(failed_at, rest, chunk.tries_used), **answer.error)

    def give_up(self, index: int, summary: str, detail: str) -> None:
        if self._settings.on_error == "fail":
            raise JobFailedError(f"{self._describe_failure(index, summary)}\n{detail}".rstrip()) from None
        self._failed += 1
        if self._errors_shown < _MAX_ERRORS_SHOWN:
            self._errors_shown += 1
            log(self._describe_failure(index, summary))
        result = [{"error": summary, "index": index}]
        if self._output:
            self._output.add(self._output.pieces.save_json(index, result, pieces.FAILED))
        else:
            self.results.add(index, result)

    def show_progress(self, actors: int) -> None:
        total = self._items.count
        rate = (total - self.left - self.skipped) / (time.monotonic() - self._began) if self._began else 0
        shown = round(rate, 1) if rate >= 1 else float(f"{rate:.2g}")
        pace = {"per_second": shown, "seconds_left": round(self.left / rate)} if rate else {}
        api.report(None, done=total - self.left, total=total, failed=self._failed, actors=actors, **pace)

    def items_to_size_for(self) -> int:
        return self.left

    def chunks_per_actor(self, actors: int) -> int:
        """Queueing a second call hides the round trip. Not near the end, where it could be stuck behind a slow call."""
        is_quick = self.chunks.seconds_each * (self._settings.batch_size or 1) < SHORTEST_SECONDS
        is_one_call = not self._items.dataset and not self._output
        return 2 if is_quick and is_one_call and self.chunks.waiting > 4 * actors else 1

    def _target_seconds(self) -> float:
        """Each chunk of an output is a file. Longer chunks keep those few, but more is lost with an actor."""
        if not self._output or not self._began:
            return SHORTEST_SECONDS
        seconds = min(max(_SHARE_AT_RISK * (time.monotonic() - self._began), _PIECE_SECONDS[0]), _PIECE_SECONDS[1])
        # A call that hangs is noticed only after the time of its whole chunk.
        return max(SHORTEST_SECONDS, min(seconds, (self._settings.item_timeout or float("inf")) / 10))

    def _max_size(self, answer: ChunkResult) -> int:
        written_each = answer.piece.size // answer.finished if answer.piece else 0
        if self._items.dataset:
            return min(_MAX_ROWS, _MAX_ROW_BYTES // max(1, answer.bytes_each, written_each))
        return min(_MAX_SENT_ITEMS, _MAX_SENT_BYTES // max(1, self._items.bytes_each, written_each))

    def _describe_failure(self, index: int, summary: str) -> str:
        place = f"\nIt is {self._items.dataset.place_of(index)}." if self._items.dataset else ""
        tries = self._settings.max_item_retries + 1
        return f"Item {index} ({reprlib.repr(self._items.item(index))}) failed {tries} time(s): {summary}{place}"


class AssemblyWork(Work):
    unit = "the output's file"

    def __init__(self, parts: Sequence[OutputPart], settings: PoolSettings) -> None:
        super().__init__(Chunks([range(len(parts))]), _ASSEMBLY_RETRIES)
        self._parts = parts
        self._batch_size = settings.batch_size or 1

    def send(self, actor: Any, chunk: Chunk) -> list[Call]:
        return [Call(actor.assemble.remote(self._parts[chunk.start]), chunk)]

    def accept(self, chunk: Chunk, answer: None) -> None:
        self.left -= 1

    def give_up(self, index: int, summary: str, detail: str) -> None:
        raise JobFailedError(f"The output cannot be written, since {summary}\n{detail}".rstrip()) from None

    def show_progress(self, actors: int) -> None:
        log(f"Writing the output: {self.left} of {len(self._parts)} file(s) are left.")

    def items_to_size_for(self) -> int:
        return self.left * self._batch_size
