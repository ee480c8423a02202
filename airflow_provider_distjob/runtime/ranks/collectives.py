"""Tells from another thread whether a rank is waiting for its peers. No collective is wrapped, so none gets slower."""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import re
import sys
import threading
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from airflow_provider_distjob.runtime.ranks import import_hooks

_LIBRARY_MODULES = re.compile(
    r"torch\.distributed\.distributed_c10d|horovod\.\w+\.mpi_ops|.*\.runtime\.loop\.(group|joining)"
)
_LIBRARY_DEPTH = 4
# A call into native code, such as mpi4py's, has no frame of its own, so only the calling line shows it.
_COLLECTIVE_CALL = re.compile(
    r"(?i)\b(all_?reduce|all_?gather|all_?to_?all|reduce_?scatter|barrier|bcast|broadcast|comm\.\w+)\w*\("
)
# DistributedDataParallel waits inside the backward pass. With GPUs, a rank waits wherever it first needs a value.
_IMPLICIT_WAIT = re.compile(r"run_backward\(|\.(item|cpu|tolist|wait)\(\)|synchronize\(|block_until_ready\(")
_MAX_GROUPS = 16
_C10D = "torch.distributed.distributed_c10d"
_POINT_TO_POINT_CALLS = ("send", "recv", "isend", "irecv", "monitored_barrier")

_has_used_point_to_point = threading.Event()


def is_in_collective(frame: FrameType, depth: int | None = _LIBRARY_DEPTH) -> bool:
    """``depth`` is how many of the innermost frames count. With None, all do."""
    innermost = itertools.islice(walk_stack(frame), depth)
    is_in_library = any(_LIBRARY_MODULES.fullmatch(str(one.f_globals.get("__name__"))) for one, _ in innermost)
    return is_in_library or _line_has(_COLLECTIVE_CALL, frame.f_code.co_filename, frame.f_lineno)


def may_be_waiting(frame: FrameType) -> bool:
    return is_in_collective(frame) or _line_has(_IMPLICIT_WAIT, frame.f_code.co_filename, frame.f_lineno)


def started_counts() -> dict[str, int]:
    """How many collectives this rank has started in each of PyTorch's process groups. Gloo and NCCL count them."""
    counts = {}
    world = getattr(sys.modules.get(_C10D), "_world", None)
    for group, name in list(getattr(world, "pg_names", {}).items())[:_MAX_GROUPS]:
        with contextlib.suppress(AttributeError, RuntimeError, ValueError):
            if not _has_used_point_to_point.is_set() or "nccl" in sys.modules[_C10D].get_backend(group):
                counts[name] = group._get_sequence_number_for_group()
    return counts


def notice_point_to_point_calls() -> None:
    """Gloo counts these calls too, so after one a rank's count says nothing about who waits for whom."""

    def note_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not _has_used_point_to_point.is_set():
            _has_used_point_to_point.set()
        return original(*args, **kwargs)

    for name in _POINT_TO_POINT_CALLS:
        import_hooks.intercept(_C10D, name, note_call)


@functools.lru_cache(maxsize=4096)
def _line_has(pattern: re.Pattern[str], filename: str, number: int | None) -> bool:
    return bool(pattern.search(linecache.getline(filename, number or 0)))
