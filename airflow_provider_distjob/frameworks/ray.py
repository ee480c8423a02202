"""Ray: one driver, which starts its own workers on a Ray cluster. Where the backend has none, the job brings one."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import Layout, Process, RolePlan, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory
from airflow_provider_distjob.sizing.quantities import parse_quantity

DRIVER, WORKER, HEAD = "driver", "worker", "head"
"""The driver's node is the head too, unless a controller wants a head of its own."""

CPUS_VARIABLE = "DISTJOB_RAY_CPUS"
"""How many CPUs to give a Ray cluster that is started just for this job."""
RUNTIME_ENV_VARIABLE = "DISTJOB_RAY_RUNTIME_ENV"
"""The job's ``runtime_env`` as JSON, for the driver of such a cluster."""

_HEAD_CPUS = 2
_HEAD_MEMORY = ("2Gi", "8Gi")


class Ray(FrameworkDefinition):
    title = "a Ray driver"
    needs = frozenset({Capability.RAY_CLUSTER})
    role_names = (DRIVER, WORKER)
    applies_options = ("cpu",)
    kubernetes_kinds = ("RayJob",)

    def roles(self, job: RoleFactory) -> list[Role]:
        driver = _with_runtime_env(job.with_processes(job.role(DRIVER, replicas=1)), job)
        settings = {CPUS_VARIABLE: str(math.ceil(parse_quantity(driver.cpu)))} if driver.cpu else {}
        return job.runnable([replace(driver, settings=settings)], allow_entry_point=False)

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        argv = [layout.python, "-m", "airflow_provider_distjob.runtime.ray.local_cluster", *replica.role.argv]
        return self.single_process(replica, layout, argv, replica.role.settings)

    def with_own_cluster(self) -> FrameworkDefinition:
        return _RAY_CLUSTER

    def variant(self, roles: Sequence[Role | RolePlan]) -> FrameworkDefinition:
        return _RAY_CLUSTER if any(role.name == WORKER for role in roles) else self


class RayCluster(Ray):
    """``num_nodes`` workers, and a small head that offers Ray no resources, so that no task can bring it down."""

    has_replaceable_workers = True

    def roles(self, job: RoleFactory) -> list[Role]:
        options = job.options
        cpu = options.cpu and min(options.cpu, str(_HEAD_CPUS), key=parse_quantity)
        memory = options.memory and sorted([options.memory, *_HEAD_MEMORY], key=parse_quantity)[1]
        driver = job.role(DRIVER, replicas=1, cpu=cpu, memory=memory, gpu_count=0, node_selectors={}, port=6379)
        worker = job.without_command(job.role(WORKER, runs_function=False, decides=False))
        driver = replace(_with_runtime_env(driver, job), settings={"min_nodes": str(options.min_workers or "")})
        return job.runnable([driver, worker], allow_entry_point=False)

    def fewest_workers(self, roles: Sequence[RolePlan]) -> int:
        driver, worker, *_ = roles
        return min(worker.replicas, int(driver.settings["min_nodes"] or worker.replicas))

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        module = "airflow_provider_distjob.runtime.ray.cluster_node"
        return self.single_process(replica, layout, [layout.python, "-m", module, *replica.role.argv], {})


def _with_runtime_env(driver: Role, job: RoleFactory) -> Role:
    given = job.options.runtime_env
    return replace(driver, envs={**driver.envs, RUNTIME_ENV_VARIABLE: json.dumps(given)}) if given else driver


FRAMEWORK = Ray()
_RAY_CLUSTER = RayCluster()
