"""The points at which a node agent lets a job's setup act. Most jobs have none, and then these do nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from airflow_provider_distjob.frameworks.layout import Process
from airflow_provider_distjob.runtime.agent.child import ChildProcess
from airflow_provider_distjob.runtime.agent.output import NodeLog
from airflow_provider_distjob.runtime.protocol.plan import Plan


class SetupError(Exception):
    """The node has failed, through no fault of its ranks. The message says why."""


class SetupHost(Protocol):
    """What a setup needs from the node agent."""

    output: NodeLog

    def start_step(self, process: Process) -> ChildProcess:
        """Start a process whose output goes to the node's log, and which is stopped with the node."""

    def wait(self, *, even_if_stopping: bool = False) -> None:
        """Forward output for a moment. Unless ``even_if_stopping``, this does not return once the node must stop."""


class SetupHooks:
    def prepare(self) -> dict[str, Any]:
        """Do what this node can do alone. Returns what the other nodes must follow if this one is the leader."""
        return {}

    def follow(self, leader: Mapping[str, Any]) -> None:
        """Take over what the leader's ``prepare`` returned."""

    def restore(self) -> None:
        """Called before ranks are started that will join a round later."""

    def begin_round(self, layout: Plan, place: str, number: int, *, keeps_ranks: bool) -> None:
        """Called before ranks are started, and when the nodes of a job change under running ranks.

        ``place`` is the name that this node has in ``layout``.
        """

    def adapt(self, process: Process) -> Process:
        return process

    def poll(self) -> None:
        """Called often. It must not block."""

    def excuses_failure(self) -> bool:
        """Whether a process that serves the ranks has failed only after they had all succeeded.

        A server often crashes when its clients leave. That comes too late to count, unless an upload delays their exit.
        """
        return False

    def note_stop(self) -> None:
        """Called before the node's processes are told to stop."""

    def finish_round(self, children: Sequence[ChildProcess]) -> None:
        """Called when they have all ended."""

    def close(self) -> None:
        """Called before the agent exits."""
