"""Takes one actor through its exit, without holding up the rest of the pool."""

from __future__ import annotations

import math
import os
import time
from typing import Any

import ray

from airflow_provider_distjob.runtime.pool.actor_agent import LEFTOVER_SECONDS
from airflow_provider_distjob.runtime.pool.agent_connection import AgentConnection, log
from airflow_provider_distjob.runtime.protocol.environment import DEFAULT_EXIT_TIMEOUT, EXIT_TIMEOUT
from airflow_provider_distjob.runtime.ranks import api
from airflow_provider_distjob.runtime.ray.deaths import death_reason, is_node_loss

_INTERRUPTED_EXIT_SECONDS = 10
"""This is shorter because an actor that is stuck in native code never reacts, and its replacement needs its GPUs."""
LAST_OUTPUT_SECONDS = LEFTOVER_SECONDS + 3


def given_exit_timeout() -> float | None:
    return float(os.environ[EXIT_TIMEOUT]) if os.environ.get(EXIT_TIMEOUT) else None


class ActorExit:
    def __init__(self, actor: Any, label: str, agent: AgentConnection | None, timeout: float | None) -> None:
        self.label = label
        self._actor = actor
        self._agent = agent
        self._timeout = timeout
        self._began = time.monotonic()
        self._finalizing = actor.finalize.remote()
        self._exiting: Any = None
        self._last_call: Any = None
        self._interrupt_at = math.inf
        self._was_interrupted = False

    def interrupt(self, last_call: Any, after: float) -> None:
        """Send SIGTERM if the actor has not finished that call within ``after`` seconds."""
        self._last_call, self._interrupt_at = last_call, time.monotonic() + after

    def advance(self) -> bool:
        """Take the next step, and say whether the actor is gone."""
        if time.monotonic() >= self._interrupt_at and not _is_done(self._last_call):
            self._interrupt_at, self._was_interrupted = math.inf, True
            if not self._agent:
                return self._kill("it was busy, and there is no connection to interrupt it")
            self._agent.terminate()
            self._began = time.monotonic()
        if self._exiting is None and _is_done(self._finalizing):
            self._exiting = self._actor.__ray_terminate__.remote()
            try:
                ray.get(self._finalizing)
            except ray.exceptions.RayError as error:
                # SIGTERM makes an actor finalize and exit by itself, so the call fails.
                if not self._was_interrupted:
                    self._warn(f"died before it had cleaned up: {death_reason(error)}.")
                if is_node_loss(error) and not self._was_interrupted:
                    return self._kill()
        if self._exiting is not None and (self._agent.has_ended.is_set() if self._agent else _is_done(self._exiting)):
            return True
        default = _INTERRUPTED_EXIT_SECONDS if self._was_interrupted else DEFAULT_EXIT_TIMEOUT
        timeout = default if self._timeout is None else self._timeout
        if time.monotonic() - self._began < timeout:
            return False
        return self._kill(f"it had not exited after {timeout:g} s. To wait longer, set {EXIT_TIMEOUT} in envs")

    def _kill(self, why: str = "") -> bool:
        ray.kill(self._actor)
        if self._agent:
            self._agent.close()
            self._agent.has_ended.wait(LAST_OUTPUT_SECONDS if why else 0)
        if why:
            self._warn(f"was killed, so what it had yet to write is lost: {why}.")
        return True

    def _warn(self, what_happened: str) -> None:
        log(text := f"The actor {self.label} {what_happened}")
        api.send("warning", text=text)


def _is_done(call: Any) -> bool:
    return bool(ray.wait([call], timeout=0)[0])
