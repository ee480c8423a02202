"""Spark: a standalone cluster for this job alone, whose master runs beside the driver. ``spark.sh`` starts both."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Layout, Process, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse
from airflow_provider_distjob.sizing.quantities import parse_quantity

_DAEMON_MEBIBYTES = 384


class Spark(FrameworkDefinition):
    title = "Spark"
    needs = frozenset({Capability.PEER_ADDRESSES, Capability.LAUNCHER})
    role_names = ("driver", "executor")
    applies_options = ("cpu", "memory")
    kubernetes_kinds = ("SparkApplication", "VolcanoJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        options = job.options
        if options.jar and options.command:
            refuse("there is both a jar and a command. Give the application's arguments as arguments.")
        main_class = ["--class", options.main_class] if options.main_class else []
        command = ["spark-submit", *main_class, options.jar, *options.arguments] if options.jar else None
        driver = job.role("driver", replicas=1, command=command, gpu_count=0, port=7077)
        executor = job.role("executor", replicas=options.executor_replicas, runs_function=False, decides=False)
        roles = [
            _with_heap(driver, options.driver_cpu_request, options.driver_memory_request),
            _with_heap(job.without_command(executor), options.executor_cpu_request, options.executor_memory_request),
        ]
        return job.runnable([job.with_processes(role) for role in roles], allow_entry_point=False)

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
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
        side = ["driver", *driver.argv] if replica.role is driver else ["executor"]
        return self.single_process(replica, layout, ["/bin/sh", f"{layout.library}/spark.sh", *side], env)


def jvm_memory(text: str) -> str:
    """The amount in Spark's notation, in which ``500m`` is 500 MiB. A Kubernetes quantity is accepted too."""
    jvm = re.fullmatch(r"(\d+)([kmgt])b?", text.strip(), re.IGNORECASE)
    mebibytes = int(parse_quantity(f"{jvm[1]}{jvm[2].upper()}i" if jvm else text.strip()) / 2**20)
    if mebibytes < 450:
        raise ValueError('must be an amount of memory of at least Spark\'s 450m, such as "500m" or "4g"')
    return f"{mebibytes // 1024}g" if mebibytes % 1024 == 0 else f"{mebibytes}m"


def _with_heap(role: Role, cores: int | None, heap: str | None) -> Role:
    try:
        heap = heap or jvm_memory(role.memory or "1g")
    except ValueError as error:
        refuse(f"memory is {role.memory!r}, but {error}.")
    mebibytes = int(heap[:-1]) * (1024 if heap[-1] == "g" else 1)
    # Add Spark's own allowance for a JVM's overhead, and room for the master or worker daemon beside it.
    total = mebibytes + max(384, mebibytes // 10) + _DAEMON_MEBIBYTES
    settings = {"cores": str(cores or math.ceil(parse_quantity(role.cpu or "1"))), "memory": heap}
    return replace(role, cpu=str(cores or role.cpu or 1), memory=f"{total}Mi", settings=settings)


FRAMEWORK = Spark()
