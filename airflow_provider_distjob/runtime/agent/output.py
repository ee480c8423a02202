"""The log of a node."""

from __future__ import annotations

import array
import contextlib
import fcntl
import os
import stat
import termios
import time

from airflow_provider_distjob.runtime.protocol import messages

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
