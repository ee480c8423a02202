"""Finds and stops every process that a job started, on Linux and macOS."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from airflow_provider_distjob.runtime.protocol import environment

PROC = "/proc"
_START_TIME = 19
_CPU_TIMES = slice(11, 15)  # The process's own, and those of the children that it has waited for.
_SHELLS = (b"sh", b"bash", b"dash", b"ash", b"zsh", b"ksh")


def owner_mark(nonce: str, replica_name: str = "") -> str:
    """The mark that one node's processes inherit. Without a node, the prefix that all of the job's marks share."""
    return f"{nonce}/{replica_name}/" if replica_name else f"{nonce}/"


class _ProcessInfo(NamedTuple):
    pid: int
    started: bytes
    parent: int
    group: int
    marked: bool
    program: bytes
    cpu_seconds: float
    is_suspended: bool

    @property
    def identity(self) -> tuple[int, bytes]:
        """The kernel reuses process ids, so an id names one process only together with its start time."""
        return self.pid, self.started


class ProcessTree:
    """The processes that carry an owner's mark, those in its process groups, and their descendants.

    A process group is not enough: torchrun, for one, gives each worker a session of its own.
    """

    def __init__(self, owner: str, groups: Collection[int] = ()) -> None:
        """``groups`` are process groups that belong to the job now. Each is forgotten once it has no known process."""
        self._mark = f"{environment.OWNER}={owner}".encode()
        self._groups = set(groups)
        self._known = {entry.identity for entry in self._entries() if entry.group in groups} if groups else set()
        self._terminated: set[tuple[int, bytes]] = set()
        self._initial: set[tuple[int, bytes]] = set()

    def stop_step(self, *, force: bool) -> bool:
        """Move the stop along, and say whether any process is left. Call it until none is.

        Only the topmost processes get SIGTERM, so that a trainer can checkpoint with its data loaders still
        alive. Their children get it in turn, if they are left behind. A shell's children count as topmost, since a
        shell holds a trapped signal back until its command has ended.
        """
        members = self._members()

        def is_topmost(entry: _ProcessInfo) -> bool:
            parent = members.get(entry.parent)
            return parent is None or (os.path.basename(parent.program) in _SHELLS and is_topmost(parent))

        # A process that a shell starts after SIGTERM is its trap at work, perhaps saving a checkpoint, so it is spared.
        self._initial = self._initial or set(self._known)
        for entry in members.values():
            is_due = entry.identity in self._initial or entry.parent not in members
            if force:
                _signal(entry, signal.SIGKILL)
            elif entry.identity not in self._terminated and is_topmost(entry) and is_due:
                self._terminated.add(entry.identity)
                _signal(entry, signal.SIGTERM)
        return bool(members)

    def cpu_seconds(self) -> float:
        return sum(entry.cpu_seconds for entry in self._members().values())

    def suspended(self) -> list[tuple[int, bytes]]:
        """The processes that a signal has stopped. One that a debugger holds is not among them."""
        return [entry.identity for entry in self._members().values() if entry.is_suspended]

    def identify(self, pid: int) -> tuple[int, bytes] | None:
        """The id and start time of one process, or None if it has ended or is not in this tree."""
        entry = self._members().get(pid)
        return entry.identity if entry else None

    def kill_member(self, identity: tuple[int, bytes]) -> None:
        for entry in self._members().values():
            if entry.identity == identity:
                _signal(entry, signal.SIGKILL)

    def kill(self, timeout: float = 10) -> None:
        deadline = time.monotonic() + timeout
        while self.stop_step(force=True) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _entries(self) -> list[_ProcessInfo]:
        read = _read_proc if _has_proc() else _read_ps
        return [entry for entry in read(self._mark) if entry.pid != os.getpid()]

    def _members(self) -> dict[int, _ProcessInfo]:
        entries = self._entries()
        # A group's id cannot be reused while a process is in it, or while this process has that id itself.
        self._groups &= {os.getpid(), *(entry.group for entry in entries if entry.identity in self._known)}
        members = {e.pid: e for e in entries if e.marked or e.group in self._groups or e.identity in self._known}
        while children := {e.pid: e for e in entries if e.parent in members and e.pid not in members}:
            members.update(children)
        self._known = {entry.identity for entry in members.values()}
        return members


def _has_proc() -> bool:
    return os.path.exists(f"{PROC}/self/environ")


def _signal(entry: _ProcessInfo, number: int) -> None:
    # Reading the whole table takes a while on a busy machine, and the process may have ended since.
    if _has_proc() and _read_stat(entry.pid)[_START_TIME:][:1] != [entry.started]:
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(entry.pid, number)


def _read_proc(mark: bytes) -> Iterator[_ProcessInfo]:
    for pid in map(int, filter(str.isdigit, os.listdir(PROC))):
        fields = _read_stat(pid)
        # A zombie counts as alive while its other threads are exiting, since it still holds its ports.
        if fields and (fields[0] != b"Z" or int(fields[17]) > 1):
            marked = b"\0" + mark in b"\0" + _read(f"{PROC}/{pid}/environ")
            program = _read(f"{PROC}/{pid}/cmdline").partition(b"\0")[0]
            cpu_seconds = sum(map(int, fields[_CPU_TIMES])) / os.sysconf("SC_CLK_TCK")
            family = int(fields[1]), int(fields[2])
            yield _ProcessInfo(pid, fields[_START_TIME], *family, marked, program, cpu_seconds, fields[0] == b"T")


def _read_stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the program's name, or an empty list if the process is gone."""
    return _read(f"{PROC}/{pid}/stat").rpartition(b")")[2].split()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _read_ps(mark: bytes) -> Iterator[_ProcessInfo]:
    names = ("pid", "ppid", "pgid", "state", "time", "lstart", "command")
    command = ["/bin/ps", "axeww", *(word for name in names for word in ("-o", f"{name}="))]
    # In the C locale, a start time is always five words.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env={"LC_ALL": "C"}) as ps:
        rows = [row.split(None, 10) for row in ps.communicate()[0].splitlines()]
    for pid, parent, group, state, cpu_time, *started, words in (row for row in rows if len(row) == 11):
        if pid.isdigit() and int(pid) != ps.pid and not state.startswith(b"Z"):
            marked = b" " + mark in words
            # The time is 01:02:03 on Linux and 62:03.45 on macOS. Days, which come before a dash, are left out.
            parts = reversed(cpu_time.rpartition(b"-")[2].split(b":"))
            seconds = sum(float(part) * 60**place for place, part in enumerate(parts))
            family, is_suspended = (int(parent), int(group)), state.startswith(b"T")
            yield _ProcessInfo(int(pid), b" ".join(started), *family, marked, words.split()[0], seconds, is_suspended)
