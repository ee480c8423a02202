"""TensorFlow: every node reads the cluster, and its own place in it, from ``TF_CONFIG``."""

from __future__ import annotations

import json
from collections.abc import Sequence

from airflow_provider_distjob.frameworks.api import (
    Layout,
    Process,
    RolePlan,
    RoleReplica,
    node_number,
    one_process_each,
    single_process,
)


def check(roles: Sequence[RolePlan]) -> list[str]:
    return one_process_each(roles, "TensorFlow")


def ranks(replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
    rank = node_number(replica, _trainers(roles))
    return () if rank is None else (rank,)


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
    # The evaluator only reads checkpoints. In the cluster, the others would wait for it to answer.
    cluster = {
        role: [f"{host}:{port}" for host, port in addresses]
        for role, addresses in layout.addresses.items()
        if role != "evaluator"
    }
    config = {"cluster": cluster, "task": {"type": replica.role.name, "index": replica.number}, "environment": "cloud"}
    trainers = _trainers(layout.roles)
    env = {"TF_CONFIG": json.dumps(config, separators=(",", ":"))}
    return single_process(replica.role.argv, env, node_number(replica, trainers), sum(one.replicas for one in trainers))


def _trainers(roles: Sequence[RolePlan]) -> list[RolePlan]:
    return [role for name in ("chief", "worker") for role in roles if role.name == name]
