"""Keeps a trigger from logging faster than the triggerer's supervisor reads.

Logs travel over a blocking socket. Airflow offers no flow control for it, so this asks the kernel for its backlog.
"""

import array
import asyncio
import fcntl
import termios
import time

import structlog

from airflow_provider_distjob._airflow.sdk import in_triggerer

_MAX_BACKLOG_BYTES = 4096
_MAX_WAIT_SECONDS = 30


async def until_log_has_room() -> None:
    """Wait for the socket to drain. A full one blocks every trigger, and a finished trigger's backlog is dropped."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while in_triggerer() and _backlog() > _MAX_BACKLOG_BYTES and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def _backlog() -> int:
    size = array.array("i", [0])
    try:
        fcntl.ioctl(structlog.get_config()["logger_factory"].io, termios.TIOCOUTQ, size)
    except (AttributeError, OSError, TypeError, ValueError):
        return 0  # This version of Airflow logs in another way, or the operating system lacks the ioctl.
    return size[0]
