"""Feeds a pool's actors, and gathers their results in the order of the items."""

from __future__ import annotations

import gc
import json
import logging
import math
import reprlib
import sys
import time
from typing import Any

import ray

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.pool.actor_group import ActorGroup, ActorState
from airflow_provider_distjob.runtime.pool.agent_connection import log
from airflow_provider_distjob.runtime.pool.chunks import TARGET_SECONDS, Chunk, Chunks
from airflow_provider_distjob.runtime.pool.files import Items, Results, ResultsFile
from airflow_provider_distjob.runtime.pool.processor import ChunkResult
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.ranks import api
from airflow_provider_distjob.runtime.ray.deaths import death_reason, is_node_loss

_BUDGET_SECONDS = 2 * TARGET_SECONDS
_RESIZE_SECONDS = 2
_PROGRESS_SECONDS = 10
_MAX_NODES_LOST = 5
_MAX_ERRORS_SHOWN = 10


class Pool:
    def __init__(self, settings: PoolSettings, module: str, name: str, keywords: dict[str, Any]) -> None:
        self._settings = settings
        items = Items(settings.items)
        self._total = items.count
        self._results = Results()
        if settings.output_path:
            self._results = ResultsFile(settings.output_path, f"{items.fingerprint} {json.dumps(keywords)}")
        self._skipped = self._done = self._results.count
        remaining = items.after(self._skipped)
        self._chunks = Chunks(remaining, self._skipped, self._total, settings.batch_size or 1, items.bytes_each)
        self._target = (module, name, keywords)
        self._failed = 0
        self._began: float | None = None

    def run(self) -> Any:
        if self._skipped:
            print(f"{self._skipped:,} results are there from an earlier try, so those items are skipped.")
        if self._done < self._total:
            ray.init(ignore_reinit_error=True, logging_level=logging.ERROR)
            gc.freeze()  # Keep the garbage collector from walking every imported object again and again.
            self._actors = ActorGroup(self._settings, *self._target)
            try:
                self._work()
            finally:
                # Ray turns SIGTERM into SystemExit.
                self._actors.close(is_cancelled=sys.exc_info()[0] is SystemExit)
        return self._results.finish()

    def _work(self) -> None:
        next_resize, next_progress = 0.0, time.monotonic() + _PROGRESS_SECONDS
        while self._done < self._total:
            now = time.monotonic()
            if now >= next_resize:
                self._actors.resize(self._total - self._done)
                next_resize = now + _RESIZE_SECONDS
            if now >= next_progress:
                self._show_progress()
                next_progress = now + _PROGRESS_SECONDS
            self._feed()
            self._collect_results()
            self._end_overdue_calls()
            self._actors.advance_exits()
        self._show_progress()

    def _feed(self) -> None:
        ready, chunks = self._actors.ready, self._chunks
        # Queueing a second call hides the round trip. Not near the end, where it could be stuck behind a slow call.
        is_quick = chunks.seconds_each * (self._settings.batch_size or 1) < TARGET_SECONDS
        calls_per_actor = 2 if is_quick and chunks.waiting > 4 * len(ready) else 1
        for depth in range(calls_per_actor):
            for worker in ready:
                if len(worker.calls) == depth and (chunk := chunks.take(len(ready), self._results.count)):
                    worker.calls.append((worker.actor.work.remote(chunk.items, _BUDGET_SECONDS), chunk))
                    worker.busy_since = worker.busy_since if depth else time.monotonic()
                    self._began = self._began or time.monotonic()
        # While the last slow items finish, actors that have nothing to do give their GPUs back.
        if self._settings.gpus and not chunks.waiting and len(ready) > 1:
            for worker in ready:
                if not worker.calls and time.monotonic() - worker.busy_since > 60:
                    self._actors.retire(worker)

    def _collect_results(self) -> None:
        workers = self._actors.workers
        awaited = {one.starting or one.calls[0][0]: one for one in workers if one.starting or one.calls}
        if not awaited:
            time.sleep(0.1)
            return
        answered = ray.wait(list(awaited), timeout=0.1)[0]
        if answered and len(awaited) > 4:
            answered = ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0]
        for call in answered:
            worker = awaited[call]
            if worker.starting:
                self._actors.note_started(worker)
                continue
            try:
                done = ray.get(call)
            except ray.exceptions.RayError as error:
                last_output = self._actors.remove_dead(worker, error)
                cause = "its node was lost" if is_node_loss(error) else "its actor died"
                self._reassign(
                    worker, f"{cause}: {death_reason(error)}", last_output, node_was_lost=is_node_loss(error)
                )
            else:
                worker.busy_since = time.monotonic()
                self._accept(worker.calls.popleft()[1], done)

    def _accept(self, chunk: Chunk, done: ChunkResult) -> None:
        count = len(done.results)
        rest = count + (self._settings.batch_size or 1) if done.error else count
        self._chunks.put_back(Chunk(chunk.start + rest, chunk.items[rest:]))
        self._chunks.adapt_size(count, done.seconds, was_cut_short=bool(done.error))
        if count:
            self._results.add(chunk.start, done.results)
            self._done += count
        if done.error:
            self._retry(Chunk(chunk.start + count, chunk.items[count:rest], chunk.tries_used), **done.error)

    def _retry(self, suspect: Chunk, summary: str, detail: str = "") -> None:
        """Retry a chunk that failed. It is split until one item is left, and only then does a failure use up a try."""
        if len(suspect.items) > 1:
            self._chunks.split(suspect)
        elif suspect.tries_used < self._settings.max_item_retries:
            suspect.tries_used += 1
            self._chunks.put_back(suspect)
        else:
            self._results.add(suspect.start, [self._give_up(suspect.start, suspect.items[0], summary, detail)])
            self._done += 1

    def _end_overdue_calls(self) -> None:
        limit = self._settings.item_timeout or math.inf
        for worker in list(self._actors.workers):
            is_late = worker.calls and time.monotonic() - worker.busy_since > limit + _BUDGET_SECONDS
            # Check once more, since it may be the driver that was slow and not the actor.
            if is_late and not ray.wait([worker.calls[0][0]], timeout=0)[0]:
                self._actors.retire(worker, interrupt_after=0)
                self._reassign(worker, f"it passed the item_timeout of {limit:g} s")

    def _reassign(self, worker: ActorState, cause: str, detail: str = "", *, node_was_lost: bool = False) -> None:
        """Share out the chunks of an actor that is gone."""
        suspect, *queued = (chunk for _, chunk in worker.calls)
        for chunk in queued:
            self._chunks.put_back(chunk)
        if node_was_lost and suspect.nodes_lost < _MAX_NODES_LOST:
            suspect.nodes_lost += 1
            self._chunks.put_back(suspect)
        else:
            self._retry(suspect, cause, detail)
        last = suspect.start + len(suspect.items) - 1
        span = f"{suspect.start} to {last}" if last > suspect.start else suspect.start
        log(f"An actor is replaced, at item {span}: {cause}.")

    def _give_up(self, index: int, item: Any, summary: str, detail: str) -> dict[str, Any]:
        tries = self._settings.max_item_retries + 1
        message = f"Item {index} ({reprlib.repr(item)}) failed {tries} time(s): {summary}"
        if self._settings.on_error == "fail":
            raise JobFailedError(f"{message}\n{detail}".rstrip()) from None
        self._failed += 1
        if self._failed <= _MAX_ERRORS_SHOWN:
            log(message)
        return {"error": summary, "index": index}

    def _show_progress(self) -> None:
        rate = (self._done - self._skipped) / (time.monotonic() - self._began) if self._began else 0
        figures = {"total": self._total, "failed": self._failed, "actors": len(self._actors.ready)}
        pace = {"per_second": round(rate, 1), "seconds_left": round((self._total - self._done) / rate)} if rate else {}
        api.report(None, done=self._done, **figures, **pace)
