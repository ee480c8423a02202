"""Recognises a rank that MPI or Horovod started."""

import os

# The variables of Open MPI, of MPICH and Intel MPI, and of Horovod's own launcher, in that order.
_NAMES = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "HOROVOD_RANK"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "HOROVOD_LOCAL_RANK"),
}


def is_mpi_rank() -> bool:
    return "DISTJOB_HOSTS" in os.environ and any(name in os.environ for name in _NAMES["RANK"])


def copy_to_standard_names() -> None:
    for standard, launchers in _NAMES.items():
        if is_mpi_rank() and (found := [os.environ[name] for name in launchers if name in os.environ]):
            os.environ[standard] = found[0]
