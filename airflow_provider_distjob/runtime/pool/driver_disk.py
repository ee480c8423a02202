"""The driver's disk, for an actor on a machine that does not share it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from airflow_provider_distjob.runtime.data.filesystems import Disk, FileInfo, draft_in

_SENT_BYTES = 8 * 2**20


def _call_disk(method: str, *arguments: Any) -> Any:
    return getattr(Disk(), method)(*arguments)


class DriverDisk(Disk):
    """Each operation that an actor uses is a Ray task on the driver's node."""

    def __init__(self, node_id: str) -> None:
        on_that_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        self._task: Any = ray.remote(_call_disk).options(num_cpus=0, max_retries=0, scheduling_strategy=on_that_node)

    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        return bytes(self._call("read", file, start, stop))

    def read_whole(self, path: str) -> bytes:
        return bytes(self._call("read_whole", path))

    def write(self, path: str, content: bytes) -> None:
        self._call("write", path, content)

    def delete(self, path: str) -> None:
        self._call("delete", path)

    @contextlib.contextmanager
    def create(self, path: str, scratch: str) -> Iterator[IO[bytes]]:
        draft = draft_in(scratch)
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            while data := file.read(_SENT_BYTES):
                self._call("append", draft, data)
        self._call("commit", draft, path)

    def _call(self, *arguments: Any) -> Any:
        try:
            return ray.get(self._task.remote(*arguments))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
