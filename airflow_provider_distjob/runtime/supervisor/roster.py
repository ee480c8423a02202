"""A supervisor's record of the nodes that an elastic job has had. The nodes find each other through it."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterable
from typing import Any

from airflow_provider_distjob.frameworks.layout import Address
from airflow_provider_distjob.runtime.elastic.membership import node_id
from airflow_provider_distjob.runtime.protocol import environment

_SHORT_LIFE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 60


class Roster:
    def __init__(self) -> None:
        self.replaced: collections.Counter[str] = collections.Counter()
        """How many nodes of each name have been lost."""
        self._nodes: dict[str, tuple[int, Address | None]] = {}
        self._started_at: dict[str, float] = {}
        self._pauses: dict[str, float] = {}
        self._due_at: dict[str, float] = {}
        self._empty_since: float | None = None

    @property
    def is_started(self) -> bool:
        return bool(self._nodes)

    @property
    def seconds_without_members(self) -> float:
        return 0 if self._empty_since is None else time.monotonic() - self._empty_since

    def add(self, name: str, contact: Address) -> dict[str, str]:
        """Returns the new node's variables."""
        self._started_at[name] = time.monotonic()
        return {
            environment.NODE_ID: self._enter(name, contact),
            environment.EARLIER_NODES: str(self.replaced[name]),
        }

    def strike_off(self, name: str) -> None:
        self._enter(name, None)

    def note_lost(self, name: str) -> None:
        """A node is replaced at once, unless the ones before it have kept dying as they started."""
        now = time.monotonic()
        pause = self._pauses.get(name, 0) if now - self._started_at.get(name, now) < _SHORT_LIFE_SECONDS else 0
        self._due_at[name], self._pauses[name] = now + pause, min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
        self.replaced[name] += 1

    def note_members(self, has_any: bool) -> None:
        if has_any:
            self._empty_since = None
        elif self.replaced and self._empty_since is None:
            self._empty_since = time.monotonic()

    def may_start(self, name: str) -> bool:
        return time.monotonic() >= self._due_at.get(name, 0)

    def oldest(self, names: Iterable[str]) -> str | None:
        return min(names, key=lambda name: self._started_at.get(name, 0), default=None)

    def to_dict(self) -> dict[str, Any]:
        return {"nodes": {node_id(name, number): contact for name, (number, contact) in self._nodes.items()}}

    def _enter(self, name: str, contact: Address | None) -> str:
        number = self._nodes[name][0] + 1 if name in self._nodes else 1
        self._nodes[name] = number, contact
        return node_id(name, number)
