"""One actor of a pool: the calls that the driver makes, and what SIGTERM does to them."""

from __future__ import annotations

import contextlib
import os
import signal
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import ray

from airflow_provider_distjob.runtime.data.assembly import assemble
from airflow_provider_distjob.runtime.data.input_format import Rows
from airflow_provider_distjob.runtime.data.pieces import OutputPart
from airflow_provider_distjob.runtime.pool import actor_process
from airflow_provider_distjob.runtime.pool.actor_data import ActorData, PackedPlan
from airflow_provider_distjob.runtime.pool.agent_connection import Invitation
from airflow_provider_distjob.runtime.pool.processor import ChunkResult, ItemProcessor
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.errors import describe_exception

_T = TypeVar("_T")


class ActorPlace(NamedTuple):
    node_id: str
    host: str
    pid: int
    connection_error: str
    """Why the actor could not connect to the driver. Empty if it could."""


class PoolActor:
    def __init__(self, batch_size: int | None, module: str) -> None:
        self._batch_size = batch_size
        self._module = module
        self._is_in_user_code = self._is_terminated = self._is_finalized = False
        self._rows: Rows = None
        self._bytes_each = 0
        self._unwritten: ChunkResult | None = None

    def start(self, invitation: Invitation, variables: dict[str, str]) -> ActorPlace:
        actor_process.prepare(self._module, variables)
        self._processor = ItemProcessor(self._batch_size, self._module)
        self._exit_on_sigterm: Any = signal.signal(signal.SIGTERM, self._on_sigterm)
        os.register_at_fork(after_in_child=self._restore_default_sigterm)
        node_id, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return ActorPlace(node_id, host, os.getpid(), actor_process.start_agent(invitation))

    def build(self, name: str, keywords: dict[str, Any], plan: PackedPlan) -> dict[str, str] | None:
        if problem := os.environ.get(environment.SETUP_PROBLEM):
            return {"summary": problem, "detail": ""}
        try:
            self._data = ActorData(plan.unpacked())
        except Exception as error:
            return describe_exception(error)
        return self._interruptibly(self._processor.build, name, keywords)

    # The driver queues a chunk's read, work and write together. Each takes what the one before has left, so that after
    # an error the next has nothing to go on with.

    def read(self, start: int, stop: int) -> None:
        self._rows, self._bytes_each = self._data.read(start, stop)

    def work(self, items: list[Any] | None, budget: float) -> ChunkResult | None:
        rows, self._rows = self._rows if items is None else self._data.received(items), None
        done = self._interruptibly(self._processor.work, rows, self._data, budget)._replace(bytes_each=self._bytes_each)
        if not self._data.pieces:
            return done
        self._unwritten = done
        return None

    def write(self, start: int) -> ChunkResult:
        done, self._unwritten = self._unwritten, None
        assert done
        piece = self._data.save(start, done.finished, done.results) if done.finished else None
        return done._replace(results=[], piece=piece)

    def assemble(self, part: OutputPart) -> None:
        assert self._data.pieces
        assemble(part, self._data.pieces)

    def finalize(self) -> None:
        """Clean up as Python does at exit. Nothing but the exit itself may follow."""
        self._is_finalized = True
        actor_process.run_exit_steps(self._module, self._processor.release)

    def _interruptibly(self, method: Callable[..., _T], *arguments: Any) -> _T:
        """SIGTERM first unwinds the user's code, so that its ``finally`` blocks run before the actor exits."""
        with contextlib.suppress(SystemExit):
            self._is_in_user_code = True
            try:
                answer = method(*arguments)
            finally:
                self._is_in_user_code = False
        if self._is_terminated:
            self._on_sigterm(signal.SIGTERM, None)
        return answer

    def _on_sigterm(self, number: int, frame: types.FrameType | None) -> None:
        self._is_terminated = True
        if self._is_in_user_code:
            raise SystemExit(128 + number)
        if not self._is_finalized:
            self.finalize()
            self._exit_on_sigterm(number, frame)

    def _restore_default_sigterm(self) -> None:
        """A forked child is not the actor, and must not clean up for it."""
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
