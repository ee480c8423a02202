"""Recognises a rank that MPI, Horovod or DeepSpeed started."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

# For Open MPI, MPICH and Intel MPI, Horovod's own launcher, and DeepSpeed's.
_NAMES = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "HOROVOD_LOCAL_RANK"),
}
_MARKS = (*_NAMES["RANK"], "CROSS_RANK")


def is_mpi_rank() -> bool:
    return "DISTJOB_HOSTS" in os.environ and any(name in os.environ for name in _NAMES["RANK"])


def adopt_launchers_numbers() -> None:
    for ours, theirs in _NAMES.items() if is_mpi_rank() else ():
        if found := [os.environ[name] for name in theirs if name in os.environ]:
            os.environ[ours] = found[0]


def writes_to_launcher() -> bool:
    """Whether this process's output is still the rank's own, and not, say, captured by a shell."""
    if "DISTJOB_HOSTS" not in os.environ or not any(name in os.environ for name in _MARKS):
        return False
    with contextlib.suppress(OSError):
        rank = os.getpid()
        while _is_marked(parent := int(Path(f"/proc/{rank}/stat").read_bytes().rpartition(b")")[2].split()[1])):
            rank = parent
        return os.path.samestat(os.fstat(1), os.stat(f"/proc/{rank}/fd/1"))
    return False


def _is_marked(pid: int) -> bool:
    try:
        variables = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
    except OSError:
        return False
    return any(f"\0{name}=".encode() in variables for name in _MARKS)
