"""How a Ray head tells its workers that the job has ended. Silence would not do, since it may be a network's fault."""

from __future__ import annotations

import contextlib
import select
import socket

from airflow_provider_distjob.runtime.protocol import sockets

_CONNECT_SECONDS = 3


class ReleaseServer:
    """The workers' connections wait in the listener's queue until the end."""

    def __init__(self, head_port: int) -> None:
        self._listener = sockets.listen("", head_port + 1)
        self._listener.setblocking(False)

    def release_all(self) -> None:
        with self._listener, contextlib.suppress(BlockingIOError):
            while True:
                with contextlib.suppress(ConnectionError), self._listener.accept()[0] as connection:
                    connection.send(b".")


class ReleaseWatch:
    def __init__(self, host: str, head_port: int) -> None:
        self._address = host, head_port + 1
        self._connection: socket.socket | None = None

    def is_released(self) -> bool:
        """Call this often. It connects again whenever it has no connection."""
        with contextlib.suppress(OSError):
            self._connection = self._connection or sockets.connect(*self._address, _CONNECT_SECONDS)
            if not select.select([self._connection], [], [], 0)[0]:
                return False
            if self._connection.recv(1, socket.MSG_PEEK):
                return True
        if self._connection:
            self._connection.close()
            self._connection = None
        return False
