"""Ray: one driver, which brings its own workers."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_provider_distjob.frameworks.base import Layout, Process, Replica, RoleShape, lone_process, one_process_each


def check(roles: Sequence[RoleShape]) -> list[str]:
    return one_process_each(roles, "a Ray driver")


def ranks(replica: Replica, roles: Sequence[RoleShape]) -> Sequence[int]:
    return (0,)


def wire(replica: Replica, layout: Layout) -> list[Process]:
    argv = [layout.python, "-m", "airflow_provider_distjob.runtime.private_ray", *replica.role.argv]
    return lone_process(argv, replica.role.settings, rank=0, world_size=1)
