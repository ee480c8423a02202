"""Tells the task how a rank's steps are going: how fast they are, and where the rank is if they stop."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.errors import describe_stack
from airflow_provider_distjob.runtime.ranks import collectives, identity

_WINDOW_SECONDS = (2, 30)
_WINDOW_SHARE_OF_AGE = 0.1
_SAMPLE_SECONDS = (0.02, 0.05)
_SAMPLES_WANTED, _FEWEST_SAMPLES = 400, 20
_SAMPLES_PER_STACK = 64
_EXIT_SECONDS = 1


@dataclass
class _Window:
    """Some consecutive steps. Ranks that wait for each other all step at one rate, but the slow one waits least."""

    first_step: float
    length: float
    began: float = field(default_factory=time.monotonic)
    samples: int = 0
    working_samples: int = 0


class StepMonitor:
    """Its thread runs only in a job that has a stall limit, or once one of several ranks has taken a step."""

    def __init__(self, send: Callable[..., None]) -> None:
        self.rewrite_stack: Callable[[str], str] = str
        self._send = send
        self._pid = os.getpid()
        self._stack_interval = float(identity.job_variable(environment.STACK_INTERVAL) or "inf")
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._has_exited = self._has_peers = False
        self._step: float | None = None
        self._is_stepping = self._is_counted_by_trainer = False
        self._signs_of_progress = self._collectives_left = 0
        self._was_in_collective = False
        self._created_at = self._progress_at = time.monotonic()
        self._window: _Window | None = None

    def start(self) -> None:
        """Call this when the process turns out to be a rank, and not its launcher or a helper."""
        is_needed = self._window is not None or math.isfinite(self._stack_interval)
        if is_needed and not self._thread:
            self._thread = threading.Thread(target=self._run, name="distjob-steps", daemon=True)
            self._thread.start()
            atexit.register(self.note_exit)
            if multiprocessing := sys.modules.get("multiprocessing.util"):
                # A process that multiprocessing has forked runs no atexit handlers.
                multiprocessing.Finalize(None, self.note_exit, exitpriority=0)

    def note_progress(self) -> None:
        self._signs_of_progress, self._progress_at = self._signs_of_progress + 1, time.monotonic()

    def note_step(self, step: float, *, by_trainer: bool = False) -> None:
        """A trainer's count of steps goes before that of the user's reports, which may well count epochs."""
        self.note_progress()
        if self._is_counted_by_trainer and not by_trainer:
            return
        was_stepping, had_peers = self._is_stepping, self._has_peers
        self._step, self._is_stepping, self._is_counted_by_trainer = step, True, by_trainer
        self._advance_window(step)
        if not was_stepping or (self._has_peers and not had_peers):
            self.start()
            self._wake.set()
            # A rank that freezes before its first periodic message must already be known to take steps.
            self._send_stack()

    def note_end_of_training(self) -> None:
        self._close_window()
        self._is_stepping = self._is_counted_by_trainer = False
        self._send_stack()

    def note_exit(self) -> None:
        if os.getpid() == self._pid and not self._has_exited:
            self._has_exited = True
            self.note_end_of_training()
            self._wake.set()
            if self._thread:
                # Python ends a daemon thread wherever it is, and inside torch that aborts the process.
                self._thread.join(_EXIT_SECONDS)

    def _advance_window(self, step: float) -> None:
        now, window = time.monotonic(), self._window
        if window and (step == window.first_step or (step > window.first_step and now - window.began < window.length)):
            return
        self._close_window()
        self._has_peers = bool(identity.job_variable(environment.NONCE)) and identity.current().world_size > 1
        if self._has_peers:
            self._window = _Window(step, _within(_WINDOW_SHARE_OF_AGE * (now - self._created_at), _WINDOW_SECONDS))

    def _close_window(self) -> None:
        window, self._window = self._window, None
        if window and window.samples >= _FEWEST_SAMPLES and (steps := (self._step or 0) - window.first_step) > 0:
            seconds = (self._progress_at - window.began) / steps
            self._send("pace", seconds=seconds, working_seconds=seconds * window.working_samples / window.samples)

    def _run(self) -> None:
        jitter, stack_due = random.Random(), time.monotonic() + self._stack_interval
        while not self._has_exited:
            pause = max(self._stack_interval / _SAMPLES_PER_STACK, _SAMPLE_SECONDS[1]) * jitter.uniform(0.5, 1.5)
            seconds = min(stack_due - time.monotonic(), pause, threading.TIMEOUT_MAX)
            if self._is_stepping and self._has_peers:
                length = window.length if (window := self._window) else 0
                # Even intervals could fall in time with the steps, and always see the same part of one.
                seconds = _within(length / _SAMPLES_WANTED, _SAMPLE_SECONDS) * jitter.uniform(0.5, 1.5)
            if self._wake.wait(seconds):
                self._wake.clear()
                continue
            # If this thread ended, the task would take a healthy rank for a frozen one.
            with contextlib.suppress(Exception):
                if math.isfinite(self._stack_interval):
                    self._count_collective_left()
                if time.monotonic() >= stack_due:
                    stack_due = time.monotonic() + self._stack_interval
                    self._send_stack()
                if window := self._window:
                    window.working_samples += not collectives.may_be_waiting(_main_frame())
                    window.samples += 1

    def _count_collective_left(self) -> None:
        """Without this count, many short collectives could look like one long one in a few stacks."""
        was_inside = self._was_in_collective
        # A wait that polls calls other code now and then, and has not ended for that.
        self._was_in_collective = collectives.is_in_collective(_main_frame(), depth=None)
        self._collectives_left += was_inside and not self._was_in_collective

    def _send_stack(self) -> None:
        if math.isinf(self._stack_interval):
            return
        place: dict[str, object] = {"detail": ""}
        with contextlib.suppress(Exception):  # The frames belong to a thread that is running.
            frame = _main_frame()
            place["detail"] = self.rewrite_stack(describe_stack(traceback.extract_stack(frame)))
            place.update(is_in_collective=collectives.is_in_collective(frame), collectives=collectives.started_counts())
        self._send(
            "stack",
            pid=self._pid,
            step=self._step,
            is_stepping=self._is_stepping,
            has_exited=self._has_exited,
            has_peers=self._has_peers,
            signs_of_progress=self._signs_of_progress,
            collectives_left=self._collectives_left,
            quiet_seconds=time.monotonic() - self._progress_at,
            cpu_seconds=time.process_time(),
            **place,
        )


def _main_frame() -> FrameType:
    """The main thread has no frame while Python shuts down, and then any will do."""
    return sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()


def _within(value: float, bounds: tuple[float, float]) -> float:
    return min(max(value, bounds[0]), bounds[1])
