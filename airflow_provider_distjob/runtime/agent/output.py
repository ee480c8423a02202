"""The log of a node, and what its agent keeps of each child process's output."""

from __future__ import annotations

import array
import collections
import contextlib
import fcntl
import os
import stat
import subprocess
import termios
import time
from typing import Any

from airflow_provider_distjob.frameworks.layout import Process
from airflow_provider_distjob.runtime.protocol import messages
from airflow_provider_distjob.runtime.ranks.labelling import Labeller

LAST_LINES = 30
_MARK_BYTES = 64 * 1024
_REPEAT_LINES = 500
_BURST_BYTES = 8 * 1024


class NodeLog:
    """The node's log. It is numbered as it goes, so that its reader can tell when a part has been lost."""

    def __init__(self, nonce: str) -> None:
        self._nonce = nonce
        self._marks = 0
        self._unmarked = 0
        self._broken = False
        self._standing = b""
        self._lines_since = 0

    def repeat(self, message: bytes) -> None:
        """Write it now and then again, so that the end of the log always has it."""
        self._standing, self._lines_since = message, 0
        self.write(message)

    def write(self, data: bytes) -> None:
        self._unmarked += len(data)
        self._lines_since += data.count(b"\n")
        if self._standing and (self._lines_since > _REPEAT_LINES or self._unmarked > _MARK_BYTES):
            data, self._lines_since = data + self._standing, 0
        if self._broken or self._unmarked > _MARK_BYTES:
            self._marks, self._unmarked = self._marks + 1, 0
            mark = b"".join(messages.encode(self._nonce, "mark", {"number": self._marks}))
            data = b"\n" * self._broken + mark + data
        try:
            while data:
                data = data[os.write(1, data) :]
            self._broken = False
        except OSError:
            # A full disk costs lines, and a skipped number says so later. It does not end the job.
            self._broken, self._marks = True, self._marks + 1

    def linger(self) -> None:
        """A container runtime drops the output that it has not copied by the time the container ends."""
        if not stat.S_ISFIFO(os.fstat(1).st_mode):
            return
        unread, give_up = array.array("i", [1]), time.monotonic() + 10
        with contextlib.suppress(OSError):
            while not fcntl.ioctl(1, termios.FIONREAD, unread) and unread[0] and time.monotonic() < give_up:
                time.sleep(0.05)
        # It has buffers of its own beyond this pipe, which only a burst fills.
        time.sleep(2 if self._marks or self._unmarked > _BURST_BYTES else 0.2)


class ChildProcess:
    """One process, and what it has printed."""

    def __init__(self, process: Process, nonce: str, output: NodeLog) -> None:
        self.process = process
        self.popen: subprocess.Popen[bytes] | None = None
        self.exit_code: int | None = None
        self.ended_at = 0.0
        self.stopped = False
        self.ranks_joined = 0
        self._nonce = nonce
        self._output = output
        self.labeller = Labeller(nonce, process.rank, self.write)
        self._marker = messages.marker(nonce)
        self._result: list[bytes] = []
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=10 * LAST_LINES)

    def announce_exit(self) -> None:
        body: dict[str, Any] = {
            "rank": self.process.rank,
            "time": self.ended_at,
            "code": self.exit_code,
            "stopped": self.stopped,
        }
        if self.exit_code and not self.stopped:
            # A launcher's own report comes after the lines that matter.
            body["last_lines"] = self.last_words(LAST_LINES if self.process.rank is not None else 4 * LAST_LINES)
        # The result once more, at the very end, where no rotation of the log can have taken it.
        self._output.write(b"".join([*self._result, *messages.encode(self._nonce, "exit", body)]))

    def last_words(self, lines: int) -> list[str]:
        decoder = messages.Decoder(self._nonce)
        texts = [text for text in (decoder.parse(line).text for line in self._last_lines) if text.strip()]
        return [text.decode(errors="replace") for text in texts[-lines:]]

    def write(self, lines: list[bytes]) -> None:
        self._output.write(b"".join(lines))
        for line in lines:
            if self._marker not in line or not (frame := messages.Decoder(self._nonce).parse(line).frame):
                continue
            if frame.kind == "result":
                self._result = self._result if frame.part else []
                self._result += [line[line.index(self._marker) :]] * (frame.parts <= messages.SMALL_PARTS)
            elif frame.kind == "size":
                self._output.repeat(line[line.index(self._marker) :])
            self.ranks_joined += frame.kind == "joined"
        for line in lines[-10 * LAST_LINES :]:
            if self._last_lines and messages.is_redraw(self._last_lines[-1]):
                self._last_lines.pop()
            self._last_lines.append(line[-messages.MAX_FRAME_BYTES :])
