"""Spark: a standalone cluster of the job's own, whose master runs beside the driver. ``spark.sh`` does both sides."""

from __future__ import annotations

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


def check(roles: Sequence[RolePlan]) -> list[str]:
    return one_process_each(roles, "Spark")


def ranks(replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
    return (0,) if replica.role.decides else ()


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
    driver, executor, master = layout.role("driver"), layout.role("executor"), layout.addresses["driver"][0]
    properties = {
        "spark.master": f"spark://{master.host}:{master.port}",
        "spark.driver.host": master.host,
        "spark.driver.memory": driver.settings["memory"],
        "spark.driver.cores": driver.settings["cores"],
        "spark.executor.memory": executor.settings["memory"],
        "spark.executor.cores": executor.settings["cores"],
        "spark.cores.max": str(executor.replicas * int(executor.settings["cores"])),
        # Work starts when every executor is there, and not on whichever comes first.
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "600s",
        "spark.master.rest.enabled": "false",
    }
    env = {
        "DISTJOB_SPARK_PROPERTIES": "\n".join(f"{name} {value}" for name, value in properties.items()),
        "DISTJOB_SPARK_MASTER": properties["spark.master"],
        "DISTJOB_SPARK_CORES": executor.settings["cores"],
        "DISTJOB_SPARK_MEMORY": executor.settings["memory"],
        "DISTJOB_PYTHON": layout.python,
        **({"SPARK_LOCAL_IP": LOOPBACK} if master.host == LOOPBACK else {}),
    }
    argv = [
        "/bin/sh",
        f"{layout.library}/spark.sh",
        *(["driver", *driver.argv] if replica.role is driver else ["executor"]),
    ]
    return single_process(argv, env, node_number(replica, [driver]), world_size=1)
