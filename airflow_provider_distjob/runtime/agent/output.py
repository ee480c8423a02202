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
    """Writes the node's log. It inserts numbered marks, so that a reader can tell when a part has been lost."""

    def __init__(self, nonce: str) -> None:
        self._nonce = nonce
        self._marks = 0
        self._bytes_since_mark = 0
        self._last_write_failed = False
        self._repeated = b""
        self._lines_since_repeat = 0

    def repeat(self, message: bytes) -> None:
        """Write the message now, and again at intervals, so that the tail of the log always contains it."""
        self._repeated, self._lines_since_repeat = message, 0
        self.write(message)

    def write(self, data: bytes) -> None:
        self._bytes_since_mark += len(data)
        self._lines_since_repeat += data.count(b"\n")
        if self._repeated and (self._lines_since_repeat > _REPEAT_LINES or self._bytes_since_mark > _MARK_BYTES):
            data, self._lines_since_repeat = data + self._repeated, 0
        if self._last_write_failed or self._bytes_since_mark > _MARK_BYTES:
            self._marks, self._bytes_since_mark = self._marks + 1, 0
            mark = b"".join(messages.encode(self._nonce, "mark", {"number": self._marks}))
            # A failed write may have left half a line.
            data = (b"\n" if self._last_write_failed else b"") + mark + data
        try:
            while data:
                data = data[os.write(1, data) :]
            self._last_write_failed = False
        except OSError:
            # A full disk loses lines but does not end the job. Skipping a number tells the reader of the loss.
            self._last_write_failed, self._marks = True, self._marks + 1

    def wait_until_read(self) -> None:
        """Wait until the container runtime has read the output. What is unread when the container ends is lost."""
        if not stat.S_ISFIFO(os.fstat(1).st_mode):
            return
        unread, wait_until = array.array("i", [1]), time.monotonic() + 10
        with contextlib.suppress(OSError):
            while not fcntl.ioctl(1, termios.FIONREAD, unread) and unread[0] and time.monotonic() < wait_until:
                time.sleep(0.05)
        # The runtime has further buffers beyond this pipe. Only a burst of output fills them.
        time.sleep(2 if self._marks or self._bytes_since_mark > _BURST_BYTES else 0.2)


class ChildProcess:
    """A process that the agent started, with its exit status, its last lines and its result."""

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
            # Keep more lines of a launcher, whose own failure report comes after the lines that matter.
            body["last_lines"] = self.last_text_lines(LAST_LINES if self.process.rank is not None else 4 * LAST_LINES)
        # Repeat the result at the very end of the log, where log rotation cannot have removed it.
        self._output.write(b"".join([*self._result, *messages.encode(self._nonce, "exit", body)]))

    def last_text_lines(self, lines: int) -> list[str]:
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
                if frame.parts <= messages.SMALL_PARTS:
                    self._result.append(line[line.index(self._marker) :])
            elif frame.kind == "size":
                self._output.repeat(line[line.index(self._marker) :])
            elif frame.kind == "joined":
                self.ranks_joined += 1
        for line in lines[-10 * LAST_LINES :]:
            if self._last_lines and messages.is_redraw(self._last_lines[-1]):
                self._last_lines.pop()
            self._last_lines.append(line[-messages.MAX_FRAME_BYTES :])
