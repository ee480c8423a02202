"""Paces a trigger to the triggerer's log channel, a blocking socket that another process empties."""

from __future__ import annotations

import array
import asyncio
import fcntl
import termios
import time

import structlog

from airflow_provider_distjob._airflow.sdk import in_triggerer

_LITTLE_BYTES = 4096
_PATIENCE_SECONDS = 30


async def until_log_has_room() -> None:
    """A write to the full socket would block every trigger, and lines still in it when a trigger ends are dropped."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while in_triggerer() and _backlog() > _LITTLE_BYTES and time.monotonic() < give_up:
        await asyncio.sleep(0.01)


def _backlog() -> int:
    size = array.array("i", [0])
    try:
        fcntl.ioctl(structlog.get_config()["logger_factory"].io, termios.TIOCOUTQ, size)
    except (AttributeError, OSError, TypeError, ValueError):
        return 0  # Another version of Airflow, or a system that cannot tell.
    return size[0]
