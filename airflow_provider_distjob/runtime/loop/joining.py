"""How a rank learns which group to train in: from its node's agent, or once and for all from its variables."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.elastic.membership import PAUSED, READY, STARTED
from airflow_provider_distjob.runtime.loop import group as groups
from airflow_provider_distjob.runtime.loop.group import CollectiveError, Group, RoundEndedError
from airflow_provider_distjob.runtime.protocol import environment, sockets
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.protocol.rank_link import RankReport, RoundView
from airflow_provider_distjob.runtime.ranks import api, identity
from airflow_provider_distjob.runtime.ranks.shutdown import StopRequested

_SIGNAL_SECONDS = 0.05
_STUCK_SECONDS = 2
_MAX_ERROR = 300


class FixedRounds:
    """One round for the life of the process. A failed collective call fails the rank, as it does without the loop."""

    joins_running_job = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_stopping = False

    @property
    def wants_pause(self) -> bool:
        return self._is_stopping

    @contextlib.contextmanager
    def catching_stop(self) -> Iterator[None]:
        """In the block, SIGTERM ends the rank only when its step is over."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note_stop(number: int, frame: Any) -> None:
            self._is_stopping = True
            if callable(earlier):
                earlier(number, frame)

        earlier = signal.signal(signal.SIGTERM, note_stop)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGTERM) is note_stop:
                signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)

    def join(self, save: Callable[[], None]) -> Group:
        """The group of the next round. ``save`` is called if this rank is to write a checkpoint first."""
        if not dist.is_initialized():
            if api.world_size() == 1:
                groups.make_default(None)
            else:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                backend = "nccl" if self._device.type == "cuda" else "gloo"
                dist.init_process_group(backend, rank=api.rank(), world_size=api.world_size())
        return Group(dist.group.WORLD, dist.get_rank(), dist.get_world_size(), self._device, self.check)

    def share(self, group: Group | None) -> None:
        """Let the user's own collective calls use this group. With None, they involve no other rank."""

    def note_ready(self) -> None:
        """The rank has the job's state."""

    def leave(self, group: Group | None, error: Exception | None, save: Callable[[], None]) -> None:
        """End the round. ``error`` is None if all ranks have agreed to pause after a step."""
        if error and not self._is_stopping:
            raise error
        if api.is_master():
            save()
        raise StopRequested

    def check(self) -> None:
        """Raise ``RoundEndedError`` if the step that is under way cannot be finished."""

    def await_lease(self) -> None:
        """Return once it is certain that the job has not gone on without this rank."""

    def may_write(self) -> bool:
        return True


class AgentRounds(FixedRounds):
    def __init__(self, device: torch.device, link: str) -> None:
        super().__init__(device)
        port, token, is_standby = link.split()
        self.joins_running_job = is_standby == "1"
        self._view = RoundView()
        self._changed = threading.Condition()
        self._round = 0
        self._group: Group | None = None
        self._last_group: Group | None = None
        self._shared: Group | None = None
        self._training_thread = threading.get_ident()
        self._stuck_since = math.inf
        self._report = RankReport(api.local_rank(), 0, STARTED)
        self._connection = sockets.connect(LOOPBACK, int(port), timeout=30)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection.sendall(f"{token}\n{json.dumps(self._report)}\n".encode())
        threading.Thread(target=self._listen, name="distjob-rounds", daemon=True).start()
        groups.make_default(None)

    @property
    def wants_pause(self) -> bool:
        return self._is_stopping or self._view.is_halting

    def join(self, save: Callable[[], None]) -> Group:
        while not self._can_join(view := self._view):
            self._tell(round=view.round, state=PAUSED, is_stopping=self._is_stopping)
            if view.first_rank == 0 and not self._report.local_rank and (view.is_waiting or self._is_stopping):
                save()
            if self._report.is_stopping:
                raise StopRequested
            with self._changed:
                self._changed.wait_for(lambda: self._view is not view, _SIGNAL_SECONDS)
        self._round = view.round
        self._tell(round=view.round, state=STARTED, collective_error="")
        local_rank = self._report.local_rank
        place = identity.RankIdentity((view.first_rank or 0) + local_rank, view.world_size, local_rank)
        identity.change(place)
        api.send("rank")
        self._group = groups.form(view.round, place.rank, place.world_size, view.store, self._device, self.check)
        return self._group

    def share(self, group: Group | None) -> None:
        # Replacing the default group shuts it down.
        if group is not self._shared:
            groups.make_default(group)
            self._shared = group

    def note_ready(self) -> None:
        # Closing the last group any earlier could cut off a peer that was still in its last step.
        self._last_group = None
        self._tell(state=READY, holds_state=True)

    def leave(self, group: Group | None, error: Exception | None, save: Callable[[], None]) -> None:
        if group and error:
            group.abandon()
        self._group, self._last_group = None, group or self._last_group
        if error is None:
            self._report = self._report._replace(finished_round=self._round)
        elif isinstance(error, CollectiveError):
            self._report = self._report._replace(collective_error=str(error).partition("\n")[0][:_MAX_ERROR] or "?")

    def check(self) -> None:
        view = self._view
        if view.is_broken or view.round != self._round:
            raise RoundEndedError

    def await_lease(self) -> None:
        while not self.may_write():
            self.check()
            if self._is_stopping:
                raise RoundEndedError
            with self._changed:
                self._changed.wait(_SIGNAL_SECONDS)

    def may_write(self) -> bool:
        return time.monotonic() < self._view.lease_until

    def _can_join(self, view: RoundView) -> bool:
        """A round that is being halted is joined too, since the ranks that saw it begin are waiting for this one."""
        return view.round > self._round and not view.is_broken and not self._is_stopping

    def _tell(self, **changes: Any) -> None:
        if (report := self._report._replace(**changes)) != self._report:
            self._report = report
            self._connection.sendall(json.dumps(report).encode() + b"\n")

    def _listen(self) -> None:
        with contextlib.suppress(OSError), self._connection.makefile("rb") as lines:
            for line in lines:
                with self._changed:
                    self._view = RoundView(*json.loads(line))
                    self._changed.notify_all()
                if (group := self._group) and self._view.is_broken:
                    group.abort()
                if self._is_stuck():
                    say("A collective call outside the loop waits for a lost rank.")
                    break
        # Without its agent the rank belongs to no job, and would keep its GPU.
        os.kill(os.getpid(), signal.SIGKILL)

    def _is_stuck(self) -> bool:
        """Whether the user's own collective call waits in a broken group. Nothing can interrupt it there."""
        frame = sys._current_frames().get(self._training_thread)
        is_waiting = frame is not None and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        is_stuck = is_waiting and self._group is not None and self._view.is_broken
        self._stuck_since = min(self._stuck_since, time.monotonic()) if is_stuck else math.inf
        return time.monotonic() - self._stuck_since > _STUCK_SECONDS


_has_linked = threading.Event()


def rounds_of_this_rank(device: torch.device) -> FixedRounds:
    link = identity.job_variable(environment.AGENT_LINK)
    if not link or not identity.is_started_by_agent():
        if identity.job_variable(environment.SIZE_FILE) and api.is_master():
            say(
                "A launcher has started these ranks, so they are restarted from a checkpoint whenever the "
                "nodes change. To keep them running, start the script with python."
            )
        return FixedRounds(device)
    if _has_linked.is_set():
        raise RuntimeError("An elastic job can have one ElasticLoop. Call its batches() once for each phase.")
    if dist.is_initialized():
        raise RuntimeError(
            "ElasticLoop makes a new process group whenever the nodes change, and there is one already. "
            "Remove the call to init_process_group()."
        )
    _has_linked.set()
    return AgentRounds(device, link)
