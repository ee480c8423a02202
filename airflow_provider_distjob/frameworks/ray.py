"""Ray: one driver, which brings its own workers."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_provider_distjob.frameworks.api import (
    Layout,
    Process,
    RolePlan,
    RoleReplica,
    one_process_each,
    single_process,
)


def check(roles: Sequence[RolePlan]) -> list[str]:
    return one_process_each(roles, "a Ray driver")


def ranks(replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
    return (0,)


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
    argv = [layout.python, "-m", "airflow_provider_distjob.runtime.ray.local_cluster", *replica.role.argv]
    return single_process(argv, replica.role.settings, rank=0, world_size=1)
