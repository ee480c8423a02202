"""Reads the free resources on each node of the Ray cluster that this process is connected to."""

from collections.abc import Mapping

from airflow_provider_distjob.sizing.core import Amounts, Node

HEAD_MARK = "node:__internal_head__"


def live_nodes(*, ignore_head_node: bool = False) -> list[Node]:
    import ray

    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    try:
        from ray._private.state import available_resources_per_node

        free = available_resources_per_node()
    except (ImportError, AttributeError):
        # Ray has no public API for free resources by node. With totals instead, some actors may stay pending.
        free = totals
    nodes = [
        Node(node_id, amounts_in(free.get(node_id, {})), amounts_in(total), HEAD_MARK in total)
        for node_id, total in totals.items()
    ]
    return [node for node in nodes if not (ignore_head_node and node.is_head)]


def amounts_in(resources: Mapping[str, float]) -> Amounts:
    return Amounts(*(resources.get(name, 0) for name in ("CPU", "GPU", "memory")))
