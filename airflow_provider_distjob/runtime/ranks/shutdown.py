"""Prepares a rank for Python's own shutdown, which joins its threads, runs exit handlers and finalizes objects."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Callable

from airflow_provider_distjob.runtime.protocol import environment, exit_codes
from airflow_provider_distjob.runtime.ranks import api, identity, mpi_variables

_FAILED_MPI_RANK_SECONDS = 10

_exit_codes: dict[int, int] = {}
"""By process id, since a forked child inherits it."""


class StopRequested(SystemExit):
    """Ends a rank that was told to stop, as SIGTERM would have, but with its ``finally`` blocks run."""

    def __init__(self) -> None:
        super().__init__(exit_codes.STOPPED)


def install() -> None:
    """Call this before the user's code runs. Exit handlers run in reverse order, so ours comes after theirs."""
    atexit.register(_after_exit_handlers)


def begin(exit_code: int) -> None:
    """Say that the rank's work is over. From here on, the node agent kills the rank if it hangs."""
    api.step_monitor().note_exit()
    flush_open_files()
    _exit_codes[os.getpid()] = exit_code
    api.send("exiting", code=exit_code, pid=os.getpid(), finalizing=False)
    # No agent is the parent of an MPI rank. A successful one must also wait in MPI_Finalize for the others.
    if exit_code and mpi_variables.is_mpi_rank():
        timer = threading.Timer(_FAILED_MPI_RANK_SECONDS, _exit_now)
        timer.daemon = True
        timer.start()


def check_at_exit(why_failed: Callable[[], str]) -> None:
    """Fail a rank of a job that is about to succeed, if the function then gives a reason."""
    pid = os.getpid()

    def check() -> None:
        if os.getpid() == pid and not _exit_codes.get(pid) and (reason := why_failed()):
            print(f"[distjob] {reason}", file=sys.stderr)
            api.send("error", summary=reason)
            _exit_now()

    if identity.job_variable(environment.NONCE):
        atexit.register(check)


def flush_open_files() -> None:
    """Python does not promise to close a file that is still referenced at exit, and a killed rank closes none."""
    for kinds in (logging.Handler,), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
        # isinstance would read __class__, which runs code in the lazy proxies that some libraries use.
        for item in [one for one in gc.get_objects() if issubclass(type(one), kinds)]:
            with contextlib.suppress(Exception):
                item.flush()


def _after_exit_handlers() -> None:
    exit_code = _exit_codes.get(os.getpid())
    if exit_code == 0:
        api.send("exiting", code=0, pid=os.getpid(), finalizing=True)
    # MPI_Finalize comes next. In a failed rank it would wait for ever for the ranks that are waiting for this one.
    if exit_code and mpi_variables.is_mpi_rank():
        _exit_now()


def _exit_now() -> None:
    flush_open_files()
    os._exit(1)
