"""The few operations that a pool needs from a disk or an object store. An object of either kind can be pickled."""

from __future__ import annotations

import abc
import contextlib
import functools
import io
import os
import posixpath
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from airflow_provider_distjob.exceptions import JobFailedError
from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.storage.bucket import Bucket, StoreError, provide_root_certificates
from airflow_provider_distjob.runtime.storage.transfers import Outage

PARALLEL_REQUESTS = 16
SUCCESS_FILE = "_SUCCESS"
_READ_AHEAD_BYTES = 2**20
_OUTAGE_SECONDS = 600


class FileInfo(NamedTuple):
    path: str
    size: int
    version: str
    """Changes whenever the file does."""
    modified: float


class FileChangedError(JobFailedError):
    pass


class FileSystem(abc.ABC):
    @abc.abstractmethod
    def stat(self, path: str) -> FileInfo | None:
        """None if there is no such file."""

    @abc.abstractmethod
    def files_in(self, folder: str, *, recursive: bool = True) -> list[FileInfo]: ...

    @abc.abstractmethod
    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        """Raises ``FileChangedError`` if the file no longer has that version."""

    @abc.abstractmethod
    def read_whole(self, path: str) -> bytes: ...

    @abc.abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """The file appears at once and whole."""

    @abc.abstractmethod
    def create(self, path: str, scratch: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """As ``write``, for a file too large for memory. ``scratch`` is a folder nearby that is deleted later."""

    @abc.abstractmethod
    def delete(self, path: str) -> None: ...

    @abc.abstractmethod
    def delete_folder(self, folder: str) -> None: ...

    @abc.abstractmethod
    def replace_folder(self, folder: str, staged: str) -> None:
        """Give a folder the files of another, and then a ``_SUCCESS`` file. It is safe to repeat."""

    def shown(self, path: str) -> str:
        """The path as the user would write it."""
        return path

    def is_within(self, path: str, shown: str) -> bool:
        """Whether a file is, or is in, what a user has written as a path or a URL."""
        own, other = (_canonical(one) for one in (self.shown(path), shown))
        return f"{own}/".startswith(f"{other}/")

    def open(self, file: FileInfo) -> IO[bytes]:
        return io.BufferedReader(_RangeReader(self, file), _READ_AHEAD_BYTES)

    def changed(self, file: FileInfo) -> FileChangedError:
        return FileChangedError(
            f"{self.shown(file.path)} was changed or deleted while the pool was running. "
            "A retry of the task starts from the files as they are then."
        )


class _RangeReader(io.RawIOBase):
    def __init__(self, filesystem: FileSystem, file: FileInfo) -> None:
        self._filesystem = filesystem
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._file.size, self._position + len(buffer))
        data = self._filesystem.read(self._file, self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class Disk(FileSystem):
    def stat(self, path: str) -> FileInfo | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        version = f"{found.st_size}-{found.st_mtime_ns}"
        return None if stat.S_ISDIR(found.st_mode) else FileInfo(path, found.st_size, version, found.st_mtime)

    def files_in(self, folder: str, *, recursive: bool = True) -> list[FileInfo]:
        if not os.path.isdir(folder):
            return []
        found = []
        for path in [os.path.join(folder, name) for name in os.listdir(folder)]:
            if file := self.stat(path):
                found.append(file)
            elif recursive:
                found += self.files_in(path)
        return found

    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), open(file.path, "rb") as opened:
            opened.seek(start)
            data = opened.read(stop - start)
            if self.stat(file.path) == file:
                return data
        raise self.changed(file)

    def read_whole(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def write(self, path: str, content: bytes) -> None:
        self.append(draft := draft_in(os.path.dirname(path)), content)
        os.replace(draft, path)

    @contextlib.contextmanager
    def create(self, path: str, scratch: str) -> Iterator[IO[bytes]]:
        self.append(draft := draft_in(scratch), b"")
        with open(draft, "wb") as file:
            yield file
        self.commit(draft, path)

    def append(self, path: str, content: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(content)

    def commit(self, draft: str, path: str) -> None:
        # After a power cut, the name must not be on the disk without the content.
        with open(draft, "ab") as file:
            os.fsync(file.fileno())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.replace(draft, path)

    def delete(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def replace_folder(self, folder: str, staged: str) -> None:
        Path(staged, SUCCESS_FILE).touch()
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder, draft_in(os.path.dirname(staged)))
        os.rename(staged, folder)


class ObjectStore(FileSystem):
    """One bucket. Its paths are the objects' keys."""

    def __init__(self, root: str, access: Mapping[str, Any]) -> None:
        """``root`` is as in ``s3://conn_id@bucket``."""
        self.root = root
        self._access = access

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectStore, (self.root, self._access)

    @functools.cached_property
    def bucket(self) -> Bucket:
        provide_root_certificates()
        outage = Outage(self.root, say)
        return Bucket(_canonical(self.root), self._access, outage.with_limit(_OUTAGE_SECONDS, 0))

    def stat(self, path: str) -> FileInfo | None:
        found = self.bucket.head(path) if path and not path.endswith("/") else None
        return _info_of(found) if found else None

    def files_in(self, folder: str, *, recursive: bool = True) -> list[FileInfo]:
        files = list(map(_info_of, self.bucket.objects(folder.strip("/"), recursive=recursive)))
        # Some tools, and accounts with a hierarchical namespace, have an empty object for each folder.
        folders = {folder.strip("/"), *(posixpath.dirname(file.path) for file in files)}
        return [file for file in files if file.size or file.path not in folders]

    def read(self, file: FileInfo, start: int, stop: int) -> bytes:
        try:
            data, found = self.bucket.get_range(file.path, start, stop)
        except StoreError as error:
            if error.lacks_object or (not error.is_transient and self.stat(file.path) != file):
                raise self.changed(file) from None
            raise
        if _info_of(found).version != file.version:
            raise self.changed(file)
        return data

    def read_whole(self, path: str) -> bytes:
        return self.bucket.get_bytes(path)

    def write(self, path: str, content: bytes) -> None:
        self.bucket.put_bytes(path, content)

    @contextlib.contextmanager
    def create(self, path: str, scratch: str) -> Iterator[IO[bytes]]:
        # An upload from a file can be repeated after an outage, which one from a stream cannot.
        with tempfile.NamedTemporaryFile(prefix="distjob-") as file:
            yield file
            file.flush()
            self.bucket.put_file(path, Path(file.name))

    def delete(self, path: str) -> None:
        self.bucket.delete([path])

    def delete_folder(self, folder: str) -> None:
        self.bucket.delete(self.bucket.sizes(folder))

    def replace_folder(self, folder: str, staged: str) -> None:
        self.delete(f"{folder}/{SUCCESS_FILE}")
        self.bucket.delete(file.path for file in self.files_in(folder))
        parts = [posixpath.basename(file.path) for file in self.files_in(staged)]
        in_parallel(lambda name: self.bucket.copy(f"{staged}/{name}", f"{folder}/{name}"), parts)
        self.write(f"{folder}/{SUCCESS_FILE}", b"")

    def shown(self, path: str) -> str:
        return f"{self.root}/{path}"


def locate(given: str, access: Mapping[str, Any]) -> tuple[FileSystem, str]:
    """The file system of a path or a URL, and the path in it. A slash at the end is kept."""
    if not names.is_url(given):
        return Disk(), os.path.join(os.getcwd(), given)
    scheme, _, bucket, *key = given.split("/", 3)
    return ObjectStore(f"{scheme}//{bucket}", access), "".join(key)


def draft_in(folder: str) -> str:
    return f"{folder}/.draft-{os.urandom(8).hex()}"


def in_parallel(function: Any, values: Iterable[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(PARALLEL_REQUESTS)
    try:
        return list(pool.map(function, values))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _canonical(shown: str) -> str:
    """A path without links, or a URL as a storage client takes it."""
    if not names.is_url(shown):
        return os.path.realpath(shown)
    scheme, _, bucket, *key = shown.rstrip("/").split("/", 3)
    return "/".join([f"{names.STORE_SERVICES[scheme.rstrip(':')]}:/", bucket.rpartition("@")[2], *key])


def _info_of(found: Mapping[str, Any]) -> FileInfo:
    # Azure puts an ETag in quotes in a header, but not in a listing.
    version = (found["e_tag"] or "").strip('"')
    return FileInfo(found["path"], found["size"], version, int(found["last_modified"].timestamp()))
