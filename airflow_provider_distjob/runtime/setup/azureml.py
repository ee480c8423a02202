"""Adds a job's setup to the agent of a process that Azure ML has placed, from the variables that Azure gives it."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from airflow_provider_distjob.frameworks.layout import Address, RoleReplica
from airflow_provider_distjob.runtime.agent.node import NodeAgent
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.setup.node_setup import NodeSetup
from airflow_provider_distjob.runtime.storage.manifests import Member

_PORTS = range(20_000, 29_000)
"""Below the ports that the kernel hands out, and apart from those of Azure and of the frameworks."""


def add_setup(agent: NodeAgent, plan: Plan, library: Path) -> None:
    """In ``plan``, every process counts as a node: first those that train, then any parameter servers."""
    assert plan.setup
    if os.environ.get("RANK") == "-1":
        replica = RoleReplica(plan.roles[1], int(os.environ[environment.INDEX]))
    else:
        # A process that is a launcher has no rank, and is the only one on its node.
        replica = RoleReplica(plan.roles[0], int(os.environ.get("RANK") or os.environ["NODE_RANK"]))
    port = _PORTS[int(plan.nonce, 16) % len(_PORTS)]
    address = Address(_first_host(), port) if plan.needs_start_barrier else None
    placed = dataclasses.replace(plan, library=str(library), rendezvous_address=address)
    members = [Member(one.name, int(one.role.decides), one.role.decides) for one in plan.replicas]
    agent.gang, agent.setup = (placed, replica), NodeSetup(agent, placed, plan.setup, lambda _: members)


def _first_host() -> str:
    workers = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {}).get("worker")
    return str(workers[0].rpartition(":")[0]) if workers else os.environ["MASTER_ADDR"]
