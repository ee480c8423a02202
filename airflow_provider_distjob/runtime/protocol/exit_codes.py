"""Python reports a death by signal N as the exit code -N, and a shell reports it as 128 + N."""

from __future__ import annotations


def signal_of(code: int | None) -> int | None:
    """The number of the signal that an exit code stands for, if any."""
    if code is None or 0 <= code <= 128:
        return None
    return -code if code < 0 else code - 128
