"""Keeps a pool's actors busy with one kind of work, and shares out again what has failed or was lost."""

from __future__ import annotations

import abc
import time
from typing import Any

import ray

from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.runtime.pool.actor_group import ActorGroup, ActorState, Call
from airflow_provider_distjob.runtime.pool.agent_connection import log
from airflow_provider_distjob.runtime.pool.chunks import Chunk, Chunks
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.ranks import api
from airflow_provider_distjob.runtime.ray.deaths import death_reason

_RESIZE_SECONDS = 2
_PROGRESS_SECONDS = 10
_MAX_NODES_LOST = 5


class Work(abc.ABC):
    """Numbered things for the actors to do."""

    unit: str
    """What the log calls one of them."""

    def __init__(self, chunks: Chunks, retries: int) -> None:
        self.chunks = chunks
        self.left = chunks.waiting
        self._retries = retries

    @abc.abstractmethod
    def send(self, actor: Any, chunk: Chunk) -> list[Call]: ...

    @abc.abstractmethod
    def accept(self, chunk: Chunk, answer: Any) -> None:
        """Take the answer of a chunk's last call."""

    @abc.abstractmethod
    def give_up(self, index: int, summary: str, detail: str) -> None: ...

    @abc.abstractmethod
    def show_progress(self, actors: int) -> None: ...

    @abc.abstractmethod
    def items_to_size_for(self) -> int: ...

    def chunks_per_actor(self, actors: int) -> int:
        return 1

    def retry(self, suspect: Chunk, summary: str, detail: str = "") -> None:
        """Retry a chunk that failed. It is split until one item is left, and only then does a failure use up a try."""
        if suspect.size > 1:
            self.chunks.split(suspect)
        elif suspect.tries_used < self._retries:
            suspect.tries_used += 1
            self.chunks.put_back(suspect)
        else:
            self.give_up(suspect.start, summary, detail)
            self.left -= 1


class Dispatcher:
    def __init__(self, actors: ActorGroup, work: Work, settings: PoolSettings, gpu_seconds: float = 0) -> None:
        self.gpu_seconds = gpu_seconds
        """The time for which the pool's actors have held GPUs, from when each was ready."""
        self._actors = actors
        self._work = work
        self._settings = settings

    def run(self) -> None:
        next_resize, next_progress = 0.0, time.monotonic() + _RESIZE_SECONDS
        while self._work.left:
            now = time.monotonic()
            if now >= next_resize:
                self._actors.resize(self._work.items_to_size_for())
                next_resize = now + _RESIZE_SECONDS
            if now >= next_progress:
                self._work.show_progress(len(self._actors.ready))
                self._send_gpu_seconds()
                next_progress = now + _PROGRESS_SECONDS
            gpus = len(self._actors.ready) * self._settings.gpus
            self._feed()
            self._collect_answers()
            self._end_overdue_calls()
            self._actors.advance_exits()
            self.gpu_seconds += gpus * (time.monotonic() - now)
        self._send_gpu_seconds()

    def _send_gpu_seconds(self) -> None:
        if self.gpu_seconds:
            api.send("gpu_time", seconds=self.gpu_seconds)

    def _feed(self) -> None:
        ready, chunks = self._actors.ready, self._work.chunks
        for depth in range(self._work.chunks_per_actor(len(ready))):
            for worker in ready:
                if len(worker.calls) == depth and (chunk := chunks.take(worker.reach, [one.reach for one in ready])):
                    furthest = worker.reach.stop if chunk.start in worker.reach else 0
                    worker.reach = range(chunk.start, max(furthest, chunk.stop + 1))
                    worker.calls += self._work.send(worker.actor, chunk)
                    worker.busy_since = worker.busy_since if depth else time.monotonic()
        # While the last slow items finish, actors that have nothing to do give their GPUs back.
        if self._settings.gpus and not chunks.waiting and len(ready) > 1:
            for worker in ready:
                if not worker.calls and time.monotonic() - worker.busy_since > 60:
                    self._actors.retire(worker)

    def _collect_answers(self) -> None:
        workers = self._actors.workers
        awaited = {one.starting or one.calls[0].answer: one for one in workers if one.starting or one.calls}
        if not awaited:
            time.sleep(0.1)
            return
        answered = ray.wait(list(awaited), timeout=0.1)[0]
        if answered and len(awaited) > 4:
            answered = ray.wait(list(awaited), num_returns=len(awaited), timeout=0)[0]
        for reference in answered:
            worker = awaited[reference]
            if worker.starting:
                self._actors.note_started(worker)
                continue
            try:
                answer = ray.get(reference)
            except ray.exceptions.RayTaskError as error:
                # The user's errors come back as answers, so this one is about reading or writing.
                raise (error.cause if isinstance(error.cause, (DistJobError, OSError)) else error) from None
            except ray.exceptions.RayError as error:
                node_was_lost = self._actors.has_lost_its_node(worker, error)
                last_output = self._actors.remove_dead(worker, error)
                cause = "its node was lost" if node_was_lost else "its actor died"
                self._reassign(worker, f"{cause}: {death_reason(error)}", last_output, node_was_lost=node_was_lost)
            else:
                worker.busy_since, call = time.monotonic(), worker.calls.popleft()
                if not worker.calls or worker.calls[0].chunk is not call.chunk:
                    self._work.accept(call.chunk, answer)

    def _end_overdue_calls(self) -> None:
        for worker in list(self._actors.workers):
            is_late = worker.calls and time.monotonic() - worker.busy_since > worker.calls[0].time_limit
            # Check once more, since it may be the driver that was slow and not the actor.
            if is_late and not ray.wait([worker.calls[0].answer], timeout=0)[0]:
                self._actors.retire(worker, interrupt_after=0)
                self._reassign(worker, f"it passed the item_timeout of {self._settings.item_timeout:g} s")

    def _reassign(self, worker: ActorState, cause: str, detail: str = "", *, node_was_lost: bool = False) -> None:
        """Share out the chunks of an actor that is gone."""
        suspect, *queued = {call.chunk.start: call.chunk for call in worker.calls}.values()
        span = f"{suspect.start} to {suspect.stop - 1}" if suspect.size > 1 else suspect.start
        for chunk in queued:
            self._work.chunks.put_back(chunk)
        if node_was_lost and suspect.nodes_lost < _MAX_NODES_LOST:
            suspect.nodes_lost += 1
            self._work.chunks.put_back(suspect)
        else:
            self._work.retry(suspect, cause, detail)
        log(f"An actor is replaced, at {self._work.unit} {span}: {cause}.")
