"""Volcano: tasks that know each other's hosts, with the variables of Volcano's env, svc and pytorch plugins."""

from __future__ import annotations

import dataclasses

from airflow_provider_distjob.frameworks import pytorch
from airflow_provider_distjob.frameworks.api import Layout, Process, RoleReplica

check = pytorch.check
ranks = pytorch.ranks


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
    env = {"VC_TASK_INDEX": str(replica.number)}
    for task, addresses in layout.addresses.items():
        prefix = f"VC_{task.upper().replace('-', '_')}"
        env[f"{prefix}_HOSTS"] = ",".join(address.host for address in addresses)
        env[f"{prefix}_PORTS"] = ",".join(str(address.port) for address in addresses)
        env[f"{prefix}_NUM"] = str(len(addresses))
    return [dataclasses.replace(process, env={**process.env, **env}) for process in pytorch.wire(replica, layout)]
