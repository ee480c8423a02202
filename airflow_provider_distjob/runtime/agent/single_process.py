"""Runs the node agent for one process that the backend has placed and given its variables, as Azure ML does.

Usage: ``python -m airflow_provider_distjob.runtime.agent.single_process GRACE_PERIOD COMMAND...``
"""

import os
import sys

from airflow_provider_distjob.frameworks.layout import Process, RolePlan, RoleReplica
from airflow_provider_distjob.runtime.agent.node import NodeAgent
from airflow_provider_distjob.runtime.agent.process_tree import owner_mark
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import Plan


def main(grace_period: str, *argv: str) -> int:
    rank = int(os.environ.get("RANK", "-1"))
    replica = RoleReplica(RolePlan(os.environ[environment.ROLE], 1, 1, argv), int(os.environ[environment.INDEX]))
    plan = Plan([replica.role], sys.executable, "", {}, "", os.environ[environment.NONCE], float(grace_period))
    # The mark includes the rank, so that stopping this process spares the other ranks on the same node.
    owner = owner_mark(plan.nonce, f"{replica.name}.{rank}")
    return NodeAgent(plan, replica, [Process(argv, {}, None if rank < 0 else rank)], owner, supervised=False).run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
