"""Writes what a node of an elastic job knows of the membership to its log. Every node does, since any may be lost."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.runtime.agent.output import NodeLog
from airflow_provider_distjob.runtime.elastic.membership import Membership
from airflow_provider_distjob.runtime.protocol import messages
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

_DOWNTIME_FIELDS = (
    *("first_began_at", "began_at", "paused_seconds", "paused_at", "missing_node_seconds", "missing_nodes"),
)


class MembershipLog:
    def __init__(self, nonce: str, output: NodeLog) -> None:
        self._nonce = nonce
        self._output = output
        self._size_report: Mapping[str, Any] = {}
        self._downtime: Mapping[str, Any] = {}
        self._round = b""
        self._last_event_at = 0.0

    def say(self, text: str) -> None:
        self._output.write(f"[distjob] {text}\n".encode())

    def disown_ranks(self) -> None:
        """Tell watchers to disregard the errors and the result of the ranks that this log has shown so far."""
        self._output.write(self._encode("halted", {"time": time.time()}))

    def note_round(self, membership: Membership, ranks: Sequence[int], master: str) -> None:
        span = [ranks[0], len(ranks)] if ranks else None
        self._round = self._encode("round", {"time": membership.began_at, "master": master, "ranks": span})
        self._repeat()

    def note_changes(self, membership: Membership, size_report: Mapping[str, Any]) -> None:
        for at, kind, text in membership.events:
            if at > self._last_event_at:
                self._last_event_at = at
                body = {"time": at, "kind": kind, "text": job_redactor()(text), "losses": membership.losses}
                self._output.write(self._encode("event", body))
        downtime = {name: getattr(membership, name) for name in _DOWNTIME_FIELDS}
        if (size_report, downtime) != (self._size_report, self._downtime):
            self._size_report, self._downtime = size_report, downtime
            self._repeat()

    def _repeat(self) -> None:
        downtime = self._encode("downtime", self._downtime) if self._downtime.get("first_began_at") else b""
        size = self._encode("size", self._size_report) if self._size_report else b""
        self._output.repeat(self._round + downtime + size)

    def _encode(self, kind: str, body: Mapping[str, Any]) -> bytes:
        return b"".join(messages.encode(self._nonce, kind, dict(body)))
