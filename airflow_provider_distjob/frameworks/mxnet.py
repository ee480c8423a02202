"""MXNet: servers and workers that meet at a scheduler, or a tuner with its tracker and servers."""

from __future__ import annotations

import json
from collections.abc import Sequence

from airflow_provider_distjob.frameworks.api import (
    LOOPBACK,
    Layout,
    Process,
    RolePlan,
    RoleReplica,
    node_number,
    one_process_each,
    single_process,
)

SERVER_KEY = "tuner-server-key"
# A scheduler exits with 0 even when a worker has died, and a controller takes that for the job's success.
_OUTLAST_THE_WORKERS = '"$@" || exit; while sleep 3600; do :; done'


def check(roles: Sequence[RolePlan]) -> list[str]:
    return one_process_each(roles, "MXNet")


def ranks(replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
    rank = node_number(replica, [role for role in roles if role.decides])
    return () if rank is None else (rank,)


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
    role, addresses = replica.role, layout.addresses
    config = {
        "cluster": {name: [{"url": host, "port": port} for host, port in own] for name, own in addresses.items()},
        "labels": {one.name: one.settings.get(SERVER_KEY, "") for one in layout.roles},
        "task": {"type": role.name, "index": replica.number},
    }
    env = {"MX_CONFIG": json.dumps(config, separators=(",", ":"))}
    if "scheduler" in addresses:
        scheduler = addresses["scheduler"][0]
        env.update(
            DMLC_ROLE=role.name,
            DMLC_PS_ROOT_URI=scheduler.host,
            DMLC_PS_ROOT_PORT=str(scheduler.port),
            DMLC_NUM_SERVER=str(len(addresses.get("server", ()))),
            DMLC_NUM_WORKER=str(len(addresses.get("worker", ()))),
        )
        env.update({"DMLC_NODE_HOST": LOOPBACK} if scheduler.host == LOOPBACK else {"DMLC_USE_KUBERNETES": "1"})
        env.update({"DMLC_WORKER_ID": str(replica.number)} if role.name == "worker" else {})
    argv = role.argv
    if role.name in ("scheduler", "server"):
        # Importing MXNet is what starts either.
        argv = argv or [layout.python, "-c", "import mxnet"]
    if role.name == "scheduler":
        argv = ["/bin/sh", "-c", _OUTLAST_THE_WORKERS, "sh", *argv]
    deciding = [one for one in layout.roles if one.decides]
    return single_process(argv, env, node_number(replica, deciding), sum(one.replicas for one in deciding))
