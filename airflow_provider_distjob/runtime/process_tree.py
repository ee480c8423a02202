"""Finds and stops every process that a job started, on Linux and macOS."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from airflow_provider_distjob.runtime import environment

PROC = "/proc"
_SHELLS = (b"sh", b"bash", b"dash", b"ash", b"zsh", b"ksh")


class _Entry(NamedTuple):
    pid: int
    parent: int
    group: int
    marked: bool
    program: bytes


class ProcessTree:
    """The processes that carry an owner's mark, those in its process groups, and their descendants.

    A process group is not enough: torchrun, for one, gives each worker a session of its own.
    """

    def __init__(self, owner: str, groups: Collection[int] = ()) -> None:
        self._mark = f"{environment.OWNER}={owner}".encode()
        self._groups = groups
        self._known: set[int] = set()
        self._asked: set[int] = set()
        self._first: set[int] = set()

    def stop_step(self, *, force: bool) -> bool:
        """Move the stop along, and say whether any process is left. Call it until none is.

        Only the topmost processes get SIGTERM, so that a trainer can checkpoint with its data loaders still
        alive. Their children get it in turn, if they are left behind. A shell's children count as topmost, since a
        shell holds a trapped signal back until its command has ended.
        """
        members = self._members()

        def is_topmost(entry: _Entry) -> bool:
            parent = members.get(entry.parent)
            return parent is None or (os.path.basename(parent.program) in _SHELLS and is_topmost(parent))

        # What a shell starts once it has been asked is its trap's work, such as saving a checkpoint.
        self._first = self._first or set(members)
        for pid, entry in members.items():
            if force:
                _signal(pid, signal.SIGKILL)
            elif pid not in self._asked and is_topmost(entry) and (pid in self._first or entry.parent not in members):
                self._asked.add(pid)
                _signal(pid, signal.SIGTERM)
        return bool(members)

    def kill(self, patience: float = 10) -> None:
        deadline = time.monotonic() + patience
        while self.stop_step(force=True) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _members(self) -> dict[int, _Entry]:
        read = _read_proc if os.path.exists(f"{PROC}/self/environ") else _read_ps
        entries = [entry for entry in read(self._mark) if entry.pid != os.getpid()]
        members = {e.pid: e for e in entries if e.marked or e.group in self._groups or e.pid in self._known}
        while True:
            children = {e.pid: e for e in entries if e.parent in members and e.pid not in members}
            if not children:
                self._known = set(members)
                return members
            members.update(children)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _read_proc(mark: bytes) -> Iterator[_Entry]:
    for name in filter(str.isdigit, os.listdir(PROC)):
        fields = _read(f"{PROC}/{name}/stat").rpartition(b")")[2].split()
        # A zombie whose other threads are still exiting has not yet let go of its ports.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            marked = b"\0" + mark in b"\0" + _read(f"{PROC}/{name}/environ")
            yield _Entry(
                int(name), int(fields[1]), int(fields[2]), marked, _read(f"{PROC}/{name}/cmdline").partition(b"\0")[0]
            )


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _read_ps(mark: bytes) -> Iterator[_Entry]:
    columns = [word for name in ("pid", "ppid", "pgid", "state", "command") for word in ("-o", f"{name}=")]
    with subprocess.Popen(["/bin/ps", "axeww", *columns], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as ps:
        rows = ps.communicate()[0].splitlines()
    for row in rows:
        fields = row.split(None, 4)
        if len(fields) == 5 and fields[0].isdigit() and int(fields[0]) != ps.pid and not fields[3].startswith(b"Z"):
            yield _Entry(int(fields[0]), int(fields[1]), int(fields[2]), b" " + mark in fields[4], fields[4].split()[0])
