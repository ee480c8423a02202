"""Hooks for a rank that is a Python script: report its exception, and close its process group on exit."""

from __future__ import annotations

import atexit
import os
import sys
from types import TracebackType

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.ranks import mpi_variables
from airflow_provider_distjob.runtime.ranks.api import send
from airflow_provider_distjob.runtime.ranks.labelling import identity


def install_if_rank() -> None:
    """Install the hooks, unless a rank started this Python or a shell captures its output."""
    try:
        writes_to_log = identity(1) == identity(2) or "DISTJOB_HOSTS" in os.environ
        if "RANK" not in os.environ or environment.INSIDE_RANK in os.environ or not writes_to_log:
            return
    except OSError:
        return
    os.environ[environment.INSIDE_RANK] = "1"
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        atexit.unregister(_close_gloo_group)
        send("error", **describe_exception(error))
        previous(kind, error, traceback)
        if mpi_variables.is_mpi_rank():
            # Exit at once, because MPI_Finalize would wait for ever for the ranks that are waiting for this one.
            sys.stdout.flush()
            os._exit(1)

    sys.excepthook = hook
    atexit.register(_close_gloo_group)


def close_process_group(only_backend: str | None = None) -> None:
    """Shut down a process group that the user's code left open, which can otherwise abort a finished rank."""
    if has_process_group() and only_backend in (None, sys.modules["torch.distributed"].get_backend()):
        sys.modules["torch.distributed"].destroy_process_group()


def has_process_group() -> bool:
    """This is safe to call while another thread is still importing torch."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


def _close_gloo_group() -> None:
    # Only Gloo's group is closed. NCCL's shutdown can wait for ever for a peer, and no timer can be started at exit.
    close_process_group("gloo")
