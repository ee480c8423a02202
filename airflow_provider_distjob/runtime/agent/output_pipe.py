"""The pipe that carries a child's output to the node agent. Any process of the child can open it to send a message."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path


class OutputPipe:
    def __init__(self) -> None:
        self.path: Path | None = None
        self._own_write_end: int | None = None

    def open(self, folder: Path) -> tuple[int, int]:
        """Make the pipe, and return its read end and its write end."""
        path = folder / f"output-{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            os.mkfifo(path, 0o600)
        except OSError:
            return os.pipe()  # Some shared folders cannot hold a named pipe. Messages then travel in standard output.
        self.path = path
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)

    def keep_open(self) -> bool:
        """Call this when the pipe has no writer left. Returns False if no process can open it again.

        A command that has redirected all of its output still sends messages. The agent becomes a writer only now, so
        that the end of the file wakes it when a rank exits, and does so only once.
        """
        if self.path:
            with contextlib.suppress(OSError):
                self._own_write_end = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK)
        return self._own_write_end is not None

    def remove(self) -> None:
        if self.path:
            self.path.unlink(missing_ok=True)
        if self._own_write_end is not None:
            os.close(self._own_write_end)
        self.path = self._own_write_end = None
