"""Hooks for a rank that is a Python script: report its exception, and close its process group on exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from traceback import walk_stack
from types import TracebackType

from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.ranks import api, shutdown
from airflow_provider_distjob.runtime.ranks.process_group import close_process_group


def install(*, is_launched: bool) -> None:
    previous, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        is_uncaught = _has_main_program_ended()
        if is_uncaught:
            atexit.unregister(_close_gloo_group)
        is_reported = is_uncaught and os.getpid() == pid and not _discards_errors()
        if is_reported:
            api.send("error", **describe_exception(error), launched=is_launched)
        previous(kind, error, traceback)
        if is_reported:
            shutdown.begin(1)

    sys.excepthook = hook
    atexit.register(_close_gloo_group)
    shutdown.install()


def _has_main_program_ended() -> bool:
    """Libraries and users also call the hook, to print an exception that the program then outlives."""
    *_, (outermost, _) = walk_stack(sys._getframe())
    is_in_program = outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    return threading.current_thread() is threading.main_thread() and not is_in_program


def _discards_errors() -> bool:
    """True for a probe that is expected to fail, such as ``python -c "import apex" 2>/dev/null``."""
    try:
        return os.path.samestat(os.fstat(2), os.stat(os.devnull))
    except OSError:
        return True


def _close_gloo_group() -> None:
    # Only Gloo's group is closed. NCCL's shutdown can wait for ever for a peer, and no timer can be started at exit.
    close_process_group("gloo")
