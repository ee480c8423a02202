"""A machine's cache of installed environments. Any number of jobs may use it at once."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.messages import say

_READY = ".ready"
"""Written last, so an entry without it was interrupted. It holds the entry's size, and its time is the last use."""

_DOWNLOADS = "downloads"


class PackageCache:
    """Each entry has two locks. Its users share one, which keeps it from being evicted. Its builder holds the other."""

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._entries = root / "entries"
        self._locks = root / "locks"
        self._max_bytes = max_bytes
        self._has_grown = False
        self.build_locks: list[int] = []
        """An installer inherits these, so that no one rebuilds an entry that a surviving installer still writes to."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self._entries, self._locks):
            folder.mkdir(exist_ok=True)

    def get(self, name: str, build: Callable[[Path], None]) -> Path:
        """The entry's folder, which is kept for as long as this process lives. ``build`` fills it if it is missing."""
        folder = self._entries / name
        if not self.hold(folder):
            with self._building(name):
                if not (folder / _READY).exists():
                    shutil.rmtree(folder, ignore_errors=True)
                    folder.mkdir()
                    build(folder)
                    # After a power cut, the mark must not be on the disk without the files.
                    os.sync()
                    self._mark_ready(folder)
        (folder / _READY).touch()
        return folder

    def hold(self, folder: Path) -> bool:
        """Keep an entry from being evicted for as long as this process lives. Returns whether it is complete."""
        descriptor = self._open_lock(folder.name, "use")
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.set_inheritable(descriptor, True)  # A Ray worker replaces this process, and goes on using the entry.
        return (folder / _READY).exists()

    @contextlib.contextmanager
    def downloads(self) -> Iterator[Path]:
        """A folder for uv's own cache, which counts towards the same limit."""
        folder, lock = self._entries / _DOWNLOADS, self._open_lock(_DOWNLOADS, "use")
        try:
            fcntl.flock(lock, fcntl.LOCK_SH)
            folder.mkdir(exist_ok=True)
            yield folder
        finally:
            self._mark_ready(folder)
            os.close(lock)

    def trim(self) -> None:
        """Evict the least recently used entries until the cache is within its limit. Those in use always stay."""
        if not self._has_grown:
            return
        entries = sorted((*_usage(folder), folder) for folder in self._entries.iterdir())
        total = sum(size for _, size, _ in entries)
        for last_use, size, folder in entries:
            if (total > self._max_bytes or not last_use) and self._evict(folder):
                total -= size

    def _evict(self, folder: Path) -> bool:
        with contextlib.ExitStack() as stack, contextlib.suppress(BlockingIOError):
            for purpose in ("use", "build"):
                stack.callback(os.close, lock := self._open_lock(folder.name, purpose))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _READY).unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            return True
        return False

    @contextlib.contextmanager
    def _building(self, name: str) -> Iterator[None]:
        self.build_locks.append(lock := self._open_lock(name, "build"))
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say("Waiting for the same install by another process on this machine.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(self.build_locks.pop())

    def _mark_ready(self, folder: Path) -> None:
        size = 0
        for parent, _, names in os.walk(folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # Another uv may be at work among the downloads.
                    size += os.lstat(os.path.join(parent, name)).st_size
        (folder / _READY).write_text(str(size))
        self._has_grown = True

    def _open_lock(self, name: str, purpose: str) -> int:
        return os.open(self._locks / f"{name}.{purpose}", os.O_RDWR | os.O_CREAT, 0o666)


def open_cache(usual_folder: str, max_bytes: int) -> PackageCache:
    return PackageCache(Path(os.environ.get(environment.CACHE_DIR) or usual_folder).expanduser(), max_bytes)


def _usage(folder: Path) -> tuple[float, int]:
    """When an entry was last used, and its size. Both are 0 for one that is incomplete."""
    try:
        return (folder / _READY).stat().st_mtime, int((folder / _READY).read_text())
    except (OSError, ValueError):
        return 0, 0
