"""The folder through which a local job's supervisor and its watchers communicate."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from pathlib import Path
from typing import Any

VERSION = 1
SIZE_FILE, NODES_FILE = "size.json", "nodes.json"


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ref = path / "ref.json"
        self.plan = path / "plan.json"
        self.settings = path / "settings.json"
        self.status = path / "status.json"
        self.stop_request = path / "stop.json"
        self.shipped_files = path / "shipped.json"
        self.lock = path / "lock"
        """Locked by the supervisor and every node agent, so the kernel unlocks it when the last of them ends."""
        self.library = path / "lib"
        self.ready = path / "ready"
        self.supervisor_log = path / "supervisor.log"
        self.reserve = path / "reserve"
        """Reserves disk space, so that the final status can be written even if the disk fills up."""
        self.size = path / SIZE_FILE
        self.nodes = path / NODES_FILE

    def size_revision(self, revision: int) -> Path:
        return self.path / f"size-{revision}.json"

    def started(self, replica_name: str) -> Path:
        return self.path / f"{replica_name}.started"

    def log(self, replica_name: str) -> Path:
        return self.path / f"{replica_name}.log"

    def exists(self) -> bool:
        """False only if the folder is certainly gone. Any other file system error counts as True."""
        try:
            self.lock.stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return True

    def is_alive(self) -> bool:
        try:
            with self.lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock on ``path``, or None if someone else holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def read_json(path: Path) -> dict[str, Any] | None:
    try:
        data: dict[str, Any] = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    return data


def write_json(path: Path, data: dict[str, Any], *, only_if_new: bool = False) -> None:
    """Write a file in one step, so that no reader sees half of it."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("w") as file:
            json.dump({"version": VERSION, **data}, file)
            file.flush()
            os.fsync(file.fileno())
        if only_if_new:
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        else:
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
