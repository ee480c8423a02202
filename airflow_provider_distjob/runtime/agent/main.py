"""Starts the agent of one node. Usage: ``python -m <this module> PLAN_FILE REPLICA [--supervised]``"""

import sys
from dataclasses import replace
from pathlib import Path

from airflow_provider_distjob.frameworks.layout import RoleReplica
from airflow_provider_distjob.runtime.agent.elastic_node import ElasticNodeAgent
from airflow_provider_distjob.runtime.agent.node import NodeAgent
from airflow_provider_distjob.runtime.agent.process_tree import owner_mark
from airflow_provider_distjob.runtime.protocol.plan import Plan


def main(plan_file: str, name: str, *flags: str) -> int:
    plan = Plan.from_json(Path(plan_file).read_text())
    replica, supervised = plan.replica(name), "--supervised" in flags
    if plan.setup and plan.definition.has_replaceable_workers and not replica.role.decides:
        # A checkpoint is whole when every node has given its part, so nodes that come and go have none.
        plan = replace(plan, setup=replace(plan.setup, checkpoints=None))
    agent: NodeAgent
    if plan.elastic:
        agent = ElasticNodeAgent(plan, plan.elastic, replica, supervised=supervised)
    else:
        agent = NodeAgent(plan, replica, plan.processes(replica), owner_mark(plan.nonce, name), supervised=supervised)
    if plan.setup and plan.processes(RoleReplica(replica.role, 0)):
        from airflow_provider_distjob.runtime.setup.node_setup import NodeSetup, members_of

        agent.setup = NodeSetup(agent, plan, plan.setup, members_of)
    return agent.run()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
