"""Passes a rank's output on in whole lines that start with the rank's tag."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable

from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.lines import LineSplitter
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

UNFINISHED_LINE_SECONDS = 2.0


class Labeller:
    def __init__(self, nonce: str, rank: int | None, write: Callable[[list[bytes]], None]) -> None:
        self._tag = b"" if rank is None else messages.rank_tag(nonce, rank)
        self._marker = messages.marker(nonce)
        self._write = write
        self._splitter = LineSplitter(self._masked)
        self._held_since = time.monotonic()

    def take(self, data: bytes) -> None:
        was_holding = self._splitter.held_bytes
        lines = self._splitter.feed(data)
        if lines or not was_holding:
            self._held_since = time.monotonic()
        self._forward(lines)

    def flush(self, after: float = 0) -> None:
        """Forward an unfinished line, if it has been held for at least ``after`` seconds."""
        if time.monotonic() - self._held_since >= after:
            self._forward(self._splitter.flush())

    def _forward(self, lines: list[bytes]) -> None:
        if lines:
            self._write([self._labelled(line) for line in lines])

    def _labelled(self, line: bytes) -> bytes:
        if line.endswith(b"\r"):
            line = line[:-1] + messages.REDRAW_ENDING
        return self._tag + self._masked(line)

    def _masked(self, line: bytes) -> bytes:
        # A message frame is left alone: it was masked before its checksum was computed.
        text, marker, frame = line.partition(self._marker)
        redacted: bytes = job_redactor()(text)
        return redacted + marker + frame


def identity(descriptor: int) -> str:
    details = os.fstat(descriptor)
    return f"{details.st_dev}:{details.st_ino}"


def label_output_shared_by_launcher() -> None:
    """Label this rank's lines if torchrun started it. Its ranks all share one pipe, where their lines would mix."""
    try:
        shared = [one for one in (1, 2) if identity(one) == os.environ[environment.LAUNCHER_OUTPUT]]
        rank = int(os.environ["RANK"])
    except (KeyError, OSError, ValueError):
        return
    if not shared or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    read_end, write_end = os.pipe()
    # Fork twice, so that the user's code finds no child process that it did not start.
    child = os.fork()
    if not child:
        try:
            if not os.fork():
                os.close(write_end)
                _relay(read_end, shared[0], rank)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    for descriptor in shared:
        os.dup2(write_end, descriptor)
    os.close(read_end)
    os.close(write_end)


def _relay(source: int, target: int, rank: int) -> None:
    def write(lines: list[bytes]) -> None:
        for line in lines:
            os.write(target, line)

    # The relay ignores signals and ends when the rank closes the pipe, so that the rank's last lines are not lost.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    labeller = Labeller(os.environ[environment.NONCE], rank, write)
    while True:
        if select.select([source], [], [], UNFINISHED_LINE_SECONDS)[0]:
            data = os.read(source, 65536)
            if not data:
                return labeller.flush()
            labeller.take(data)
        labeller.flush(after=UNFINISHED_LINE_SECONDS)
