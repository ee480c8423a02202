"""The process that holds the tests' Ray cluster. It needs only Ray, so that it can run with any version of it.

Usage: ``python ray_holder.py DASHBOARD_PORT AGENT_PORT TRIES_TO_START_A_NODE``
"""

import json
import os
import sys
from unittest import mock

from ray.cluster_utils import Cluster


def hold(dashboard_port, agent_port, tries):
    small = {"object_store_memory": 200 * 2**20}
    head = {"num_cpus": 1, "include_dashboard": True, "dashboard_port": dashboard_port, "dashboard_host": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**head, **small, "dashboard_agent_listen_port": agent_port})
    nodes = {}

    def add(resources, variables, tries_left=tries):
        try:
            with mock.patch.dict(os.environ, variables):
                node = cluster.add_node(**resources, **small, dashboard_agent_listen_port=0)
        except Exception:
            # A raylet aborts if its agents take over 15 seconds to start, which happens on a busy machine.
            if tries_left == 1:
                raise
            return add(resources, variables, tries_left - 1)
        nodes[node.node_id] = node
        return node.node_id

    def lose(node_id):
        cluster.remove_node(nodes.pop(node_id), allow_graceful=False)

    def drain(node_id):
        from ray._raylet import GcsClient

        preemption = 2
        GcsClient(address=cluster.gcs_address).drain_node(node_id, preemption, "a spot node", 0)

    print("answer ready", flush=True)
    for command, *arguments in map(json.loads, sys.stdin):
        try:
            print("answer", {"add": add, "lose": lose, "drain": drain}[command](*arguments), flush=True)
        except Exception as error:
            # If this process ended, the cluster would end too, and a task would keep waiting for it to come back.
            print("error", repr(error), flush=True)


if __name__ == "__main__":
    hold(*map(int, sys.argv[1:]))
