"""Keeps one log stream open for each replica of a job."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterable
from typing import Literal

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.backends.retry import Backoff, LoadAwareBackoff
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import ReplicaStatus

DrainResult = Literal["read", "unreadable", "unfinished"]

DRAIN_TIMEOUT_SECONDS = 60
_SERVER_QUIET_SECONDS = 0.9
_SERVER_DRAIN_SECONDS = 5


class LogStreams:
    def __init__(
        self,
        backend: Backend,
        ref: JobRef,
        output: LogProcessor,
        progress: Progress,
        services: Services,
        on_change: Callable[[], None],
    ) -> None:
        self._backend = backend
        self._ref = ref
        self._output = output
        self._progress = progress
        self._services = services
        self._log = services.log
        self._on_change = on_change
        self._replicas: dict[str, ReplicaStatus] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._unconnected: set[str] = set()
        self._backing_off: set[str] = set()
        self._last_read = 0.0

    @property
    def all_connected(self) -> bool:
        return not self._unconnected

    def open(self, replicas: Iterable[ReplicaStatus]) -> None:
        for replica in replicas:
            if replica.has_output:
                self._replicas[replica.name] = replica
                if replica.name not in self._readers:
                    self._start(replica.name, LoadAwareBackoff)

    async def reopen(self) -> None:
        """Reconnect every stream. A connection that has silently died looks just like a job that prints nothing."""
        await self.close()
        self.open(list(self._replicas.values()))

    async def drain(self, seconds: float) -> DrainResult:
        """Read a finished job's logs to their end, but for no longer than ``seconds``."""
        for name in list(self._backing_off):
            # Retry now: when many watchers are backing off, this stream's wait may exceed the time allowed here.
            self._readers[name].cancel()
            self._start(name, Backoff)
        began = self._last_read = time.monotonic()
        while unfinished := {name: reader for name, reader in self._readers.items() if not reader.done()}:
            if all(map(self._may_still_serve, unfinished)) and self._servers_are_done(unfinished, began):
                break
            if time.monotonic() - self._last_read > DRAIN_TIMEOUT_SECONDS:
                self._log.warning("The end of the log of %s could not be read, and is missing.", ", ".join(unfinished))
                return "unreadable"
            if self._last_read - began > seconds:
                return "unfinished"
            await asyncio.wait(unfinished.values(), timeout=1)
        if gone := ", ".join(sorted(self._progress.unread - self._replicas.keys())):
            self._log.warning("The log of %s can no longer be read, so its end is missing.", gone)
        return "unreadable" if gone or any(self._replicas[name].decides for name in self._unconnected) else "read"

    async def close(self) -> None:
        readers, self._readers = list(self._readers.values()), {}
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)

    def _may_still_serve(self, name: str) -> bool:
        """True for a replica such as a parameter server, whose log stays open after the job has ended."""
        return not self._replicas[name].decides and self._replicas[name].exit_code is None

    def _servers_are_done(self, servers: Collection[str], began: float) -> bool:
        if time.monotonic() - self._last_read > _SERVER_QUIET_SECONDS and self._unconnected.isdisjoint(servers):
            return True
        if is_late := time.monotonic() - began > _SERVER_DRAIN_SECONDS:
            self._log.warning("The job has ended, and the rest of the log of %s is not shown.", ", ".join(servers))
        return is_late

    def _start(self, name: str, backoff_type: type[Backoff]) -> None:
        self._unconnected.add(name)
        self._progress.open_log(name)
        backoff = backoff_type(self._log, f"read the log of {name}")
        self._readers[name] = asyncio.create_task(self._read(self._replicas[name], backoff))

    async def _read(self, replica: ReplicaStatus, backoff: Backoff) -> None:
        while True:
            self._backing_off.discard(replica.name)
            chunks = self._backend.logs(self._ref, replica.name, self._progress.cursors.get(replica.name))
            try:
                async with contextlib.aclosing(chunks):
                    async for lines, cursor in chunks:
                        # While it waits for room in the log the stream counts as disconnected, so that its silence is
                        # not taken for a stall.
                        self._unconnected.add(replica.name)
                        await self._services.until_log_has_room()
                        self._unconnected.discard(replica.name)
                        if lines:
                            self._output.process(replica, lines, cursor)
                            self._last_read = time.monotonic()
                            self._on_change()
                            backoff.reset()
                        await asyncio.sleep(0)
                self._unconnected.discard(replica.name)
                self._progress.finish_log(replica.name)
                self._on_change()
                return
            except BackendError as error:
                self._unconnected.add(replica.name)
                self._backing_off.add(replica.name)
                await backoff.wait(error)
            except Exception:
                self._unconnected.add(replica.name)
                self._log.exception("The rest of the log of %s cannot be shown. The job is not affected.", replica.name)
                return
