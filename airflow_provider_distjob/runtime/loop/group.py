"""The ranks of one round, and collective calls among them that can be given up.

A collective call waits for a frozen peer until its timeout, and Gloo cannot abort one. So nothing here blocks in one:
calls are started and then polled, and a group that is given up is left behind with the calls that it still has.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import datetime
import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.protocol import sockets

_FORMING_TIMEOUT = datetime.timedelta(minutes=5)
_CALL_TIMEOUT = datetime.timedelta(hours=2)
"""Ranks may wait long while one of them evaluates. A lost peer is noticed by the agents, and a hang by the task."""
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0001, 0.01
_BACKEND_NAME = "distjob"

_abandoned: list[Group] = []
_stores: dict[int, Any] = {}

# A forked data loader must not collect an old group or loader of its parent's, whose threads it does not have.
os.register_at_fork(after_in_child=gc.freeze)


class RoundEndedError(Exception):
    """The round is over, so the rank gives up what it was doing."""


class CollectiveError(RuntimeError):
    """A collective call has failed, most likely since a peer is gone."""


class Group:
    def __init__(self, backend: Any, rank: int, size: int, device: torch.device, check: Callable[[], None]) -> None:
        """``check`` raises ``RoundEndedError`` once there is no point in waiting."""
        self.backend = backend
        self.rank = rank
        self.size = size
        self.device = device
        self._check = check
        self._calls: list[Any] = []
        self._is_aborted = False

    def start_sum(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with _as_collective_error():
                self._calls.append(self.backend.allreduce([tensor]))

    def start_broadcast(self, tensor: torch.Tensor, source: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = source
        with _as_collective_error():
            self._calls.append(self.backend.broadcast([tensor], options))

    def wait(self) -> None:
        """Wait for all calls that have been started."""
        while self._calls:
            with _as_collective_error():
                _poll(self._calls[0].is_completed, self._check)
                self._calls[0].wait()
            del self._calls[0]
        if self._is_aborted:
            raise RoundEndedError  # An aborted call counts as complete.

    def abort(self) -> None:
        """End NCCL's kernels, which would hold up all other work on the GPU. Any thread may call this."""
        if self.device.type == "cuda" and not self._is_aborted:
            self._is_aborted = True
            self.backend.abort()

    def abandon(self) -> None:
        self.abort()
        # Deleting a group would wait for its calls.
        _abandoned[:] = [one for one in (*_abandoned, self) if not all(call.is_completed() for call in one._calls)]


def form(
    number: int, rank: int, size: int, meet_at: Sequence[Any], device: torch.device, check: Callable[[], None]
) -> Group:
    """Connect to the other ranks of a round."""
    host, port = meet_at
    if rank == 0 and port not in _stores:
        listener = sockets.listen(LOOPBACK if host == LOOPBACK else "", port)
        _stores[port] = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
    outcome: list[Any] = []
    given_up = threading.Event()

    def still_wanted() -> None:
        if given_up.is_set():
            raise RoundEndedError

    def connect() -> None:
        try:
            _poll(lambda: _accepts(host, port), still_wanted)
            store = dist.PrefixStore(f"round-{number}", dist.TCPStore(host, port, timeout=_FORMING_TIMEOUT))
            # The backend would block until all ranks have come, and one of them may never do so.
            store.add("arrived", 1)
            _poll(lambda: store.add("arrived", 0) >= size, still_wanted)
            outcome.append(_make_backend(store, rank, size, device))
        except Exception as error:
            outcome.append(error)

    threading.Thread(target=connect, name="distjob-connect", daemon=True).start()
    try:
        _poll(lambda: bool(outcome), check)
    finally:
        given_up.set()
    if isinstance(outcome[0], Exception):
        raise CollectiveError(str(outcome[0])) from outcome[0]
    return Group(outcome[0], rank, size, device, check)


def make_default(group: Group | None) -> None:
    """Have ``torch.distributed`` use this group. With None, the rank is alone in it."""
    if dist.is_initialized():
        dist.destroy_process_group()
    hook = sys.excepthook
    if group and group.backend:
        devices = [group.device.type]
        dist.Backend.register_backend(_BACKEND_NAME, lambda *_: group.backend, devices=devices)
        dist.init_process_group(_BACKEND_NAME, store=dist.HashStore(), rank=group.rank, world_size=group.size)
        dist.Backend.register_backend(_BACKEND_NAME, lambda *_: None, devices=devices)
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    # Each call wraps the hook once more, to put the rank before a traceback.
    sys.excepthook = hook


def _make_backend(store: Any, rank: int, size: int, device: torch.device) -> Any:
    if device.type != "cuda":
        backend = dist.ProcessGroupGloo(store, rank, size, _FORMING_TIMEOUT)
    else:
        # With 2, NCCL's watchdog aborts the communicator after an error, and not the process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        # PyTorch takes an error for the end of the process, and first dumps its flight recorder. For that, the watchdog
        # sleeps for a minute after each failed call, and its monitor for eight. The next round would wait for both.
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0")
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0  # Only then can a call that is still connecting be aborted.
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
        backend.allreduce([torch.zeros(1, device=device)])  # The first call connects.
    backend._set_default_timeout(_CALL_TIMEOUT)
    return backend


def _accepts(host: str, port: int) -> bool:
    """The store's own client would wait ever longer between attempts, and log each of them."""
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def _poll(is_done: Callable[[], bool], check: Callable[[], None]) -> None:
    began = time.monotonic()
    while not is_done():
        check()
        time.sleep(min(_SHORTEST_POLL_SECONDS + (time.monotonic() - began) / 50, _LONGEST_POLL_SECONDS))


@contextlib.contextmanager
def _as_collective_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CollectiveError(str(error)) from error


@atexit.register
def _close() -> None:
    if dist.is_initialized() and dist.get_backend() == _BACKEND_NAME:
        dist.destroy_process_group()
    # Python would otherwise delete them as it exits, and wait for their calls.
    for kept in (*_abandoned, *_stores.values()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
