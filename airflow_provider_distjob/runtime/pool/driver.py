"""Feeds a pool's actors, and gathers their results in the order of the items."""

from __future__ import annotations

import gc
import json
import logging
import math
import reprlib
import time
from typing import Any

import ray

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.pool.actor import ChunkResult
from airflow_provider_distjob.runtime.pool.actor_group import ActorGroup, ActorState, is_node_loss
from airflow_provider_distjob.runtime.pool.chunks import TARGET_SECONDS, Chunk, Chunks
from airflow_provider_distjob.runtime.pool.files import Items, Results, ResultsFile
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.ranks import api

_BUDGET_SECONDS = 2 * TARGET_SECONDS
_RESIZE_SECONDS = 2
_PROGRESS_SECONDS = 10
_MOST_NODES_LOST = 5
_MOST_ERRORS_SHOWN = 10


class Pool:
    def __init__(self, settings: PoolSettings, module: str, name: str, keywords: dict[str, Any]) -> None:
        self._settings = settings
        items = Items(settings.items)
        self._total = items.count
        self._results = Results()
        if settings.output_path:
            self._results = ResultsFile(settings.output_path, f"{items.fingerprint} {json.dumps(keywords)}")
        self._skipped = self._done = self._results.count
        self._chunks = Chunks(
            items.after(self._skipped), self._skipped, self._total, settings.batch_size or 1, items.bytes_each
        )
        self._actors = ActorGroup(settings, module, name, keywords)
        self._failed = 0
        self._began: float | None = None

    def run(self) -> Any:
        if self._skipped:
            print(f"{self._skipped:,} results are there from an earlier try, so those items are skipped.")
        if self._done < self._total:
            ray.init(ignore_reinit_error=True, logging_level=logging.ERROR)
            gc.freeze()  # As in the actors.
            try:
                self._work()
            finally:
                for worker in list(self._actors.workers):
                    self._actors.dismiss(worker)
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
            self._take_answers()
            self._end_overdue_calls()
        self._show_progress()

    def _feed(self) -> None:
        ready, chunks = self._actors.ready, self._chunks
        # A second call in the queue hides the wait for the next. Near the end it could be stuck behind a slow one.
        is_quick = chunks.seconds_each * (self._settings.batch_size or 1) < TARGET_SECONDS
        for depth in (0, 1) if is_quick and chunks.waiting > 4 * len(ready) else (0,):
            for worker in ready:
                if len(worker.calls) == depth and (chunk := chunks.take(len(ready), self._results.count)):
                    worker.calls.append((worker.actor.work.remote(chunk.items, _BUDGET_SECONDS), chunk))
                    worker.busy_since = worker.busy_since if depth else time.monotonic()
                    self._began = self._began or time.monotonic()
        # While the last slow items finish, actors that have nothing to do give their GPUs back.
        if self._settings.gpus and not chunks.waiting and len(ready) > 1:
            for worker in ready:
                if not worker.calls and time.monotonic() - worker.busy_since > 60:
                    self._actors.dismiss(worker)

    def _take_answers(self) -> None:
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
                self._replace(worker, "its actor died", is_nodes_fault=is_node_loss(error))
            else:
                worker.busy_since = time.monotonic()
                self._accept(worker.calls.popleft()[1], done)

    def _accept(self, chunk: Chunk, done: ChunkResult) -> None:
        count = len(done.results)
        rest = count + (self._settings.batch_size or 1) * bool(done.error)
        self._chunks.put_back(Chunk(chunk.start + rest, chunk.items[rest:]))
        self._chunks.learn(count, done.seconds, was_cut_short=bool(done.error))
        if count:
            self._results.add(chunk.start, done.results)
            self._done += count
        if done.error:
            self._try_again(Chunk(chunk.start + count, chunk.items[count:rest], chunk.tries_used), **done.error)

    def _try_again(self, suspect: Chunk, summary: str, detail: str = "") -> None:
        """Only an item that was on its own can be blamed."""
        if len(suspect.items) > 1:
            self._chunks.narrow_down(suspect)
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
            # This process may be the one that was slow.
            if is_late and not ray.wait([worker.calls[0][0]], timeout=0)[0]:
                self._replace(worker, f"it passed the item_timeout of {limit:g} s", is_nodes_fault=False)

    def _replace(self, worker: ActorState, cause: str, *, is_nodes_fault: bool) -> None:
        self._actors.dismiss(worker)
        suspect, *queued = (chunk for _, chunk in worker.calls)
        for chunk in queued:
            self._chunks.put_back(chunk)
        if is_nodes_fault and suspect.nodes_lost < _MOST_NODES_LOST:
            suspect.nodes_lost += 1
            self._chunks.put_back(suspect)
            cause = "its node was lost"
        else:
            self._try_again(suspect, cause)
        last = suspect.start + len(suspect.items) - 1
        print(f"An actor is replaced, at item {suspect.start}{f' to {last}' * (last > suspect.start)}: {cause}.")

    def _give_up(self, index: int, item: Any, summary: str, detail: str) -> dict[str, Any]:
        tries = self._settings.max_item_retries + 1
        words = f"Item {index} ({reprlib.repr(item)}) failed {tries} time(s): {summary}"
        if self._settings.on_error == "fail":
            raise JobFailedError(f"{words}\n{detail}".rstrip())
        self._failed += 1
        if self._failed <= _MOST_ERRORS_SHOWN:
            print(words)
        return {"error": summary, "index": index}

    def _show_progress(self) -> None:
        rate = (self._done - self._skipped) / (time.monotonic() - self._began) if self._began else 0
        figures = {"total": self._total, "failed": self._failed, "actors": len(self._actors.ready)}
        pace = {"per_second": round(rate, 1), "seconds_left": round((self._total - self._done) / rate)} if rate else {}
        api.report(None, done=self._done, **figures, **pace)
