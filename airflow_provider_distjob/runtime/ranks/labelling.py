"""Passes a rank's output on in whole lines that start with the rank's tag."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable

from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.lines import LineSplitter, PartOfLine
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

UNFINISHED_LINE_SECONDS = 2.0


class Labeller:
    """All output of a job passes through here on its way to the log, so this is where its secrets are masked."""

    def __init__(self, nonce: str, rank: int | None, write: Callable[[list[bytes]], None]) -> None:
        self.rank = rank
        self._nonce = nonce
        self._marker = messages.marker(nonce)
        self._any_tag = messages.rank_tag(nonce, 0).partition(b" ")[0]
        self._write = write
        self._splitter = LineSplitter()
        self._held_since = time.monotonic()
        self._possible_secret = b""

    def take(self, data: bytes) -> None:
        was_holding = self._splitter.held_bytes
        lines = self._splitter.feed(data)
        if lines or not was_holding:
            self._held_since = time.monotonic()
        self._forward(lines)

    def flush_if_stale(self, read_at: float) -> None:
        """Forward an unfinished line that was already old at ``read_at``, when the input was last checked.

        The time since then may have gone into waiting for the log, with the rest of the line ready to be read.
        """
        if read_at - self._held_since >= UNFINISHED_LINE_SECONDS:
            self._forward(self._splitter.flush())

    def flush(self) -> None:
        """Forward all that is held, now that the output has ended."""
        self._forward([bytes(line) for line in self._splitter.flush()])
        if self._possible_secret:
            self._forward([b"\n"])

    def _forward(self, lines: list[bytes]) -> None:
        tag = b"" if self.rank is None else messages.rank_tag(self._nonce, self.rank)
        # A line that has a tag comes from a launcher's rank, whose own labeller has dealt with it.
        labelled = [line if line.startswith(self._any_tag) else self._labelled(line, tag) for line in lines]
        if labelled := list(filter(None, labelled)):
            self._write(labelled)

    def _labelled(self, line: bytes, tag: bytes) -> bytes:
        # A message frame is left alone: it was masked before its checksum was computed.
        text, marker, frame = line[:-1].partition(self._marker)
        text, self._possible_secret = self._possible_secret + text, b""
        if marker or isinstance(line, PartOfLine):
            text, self._possible_secret = job_redactor().split_unfinished(text)
            if not text and not marker:
                return b""
        masked: bytes = job_redactor()(text)
        return tag + masked + marker + frame + (messages.REDRAW_ENDING if line.endswith(b"\r") else b"\n")


def file_identity(descriptor: int) -> str:
    details = os.fstat(descriptor)
    return f"{details.st_dev}:{details.st_ino}"


def label_output_shared_by_launcher(rank: int) -> None:
    """Label the lines of a rank that a launcher started. Its ranks all share one pipe, where their lines would mix."""
    try:
        shared = [one for one in (1, 2) if file_identity(one) == os.environ[environment.OUTPUT_IDENTITY]]
    except (KeyError, OSError):
        return
    if not shared:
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
        is_ready = select.select([source], [], [], UNFINISHED_LINE_SECONDS)[0]
        read_at = time.monotonic()
        if is_ready:
            data = os.read(source, 65536)
            if not data:
                return labeller.flush()
            labeller.take(data)
        labeller.flush_if_stale(read_at)
