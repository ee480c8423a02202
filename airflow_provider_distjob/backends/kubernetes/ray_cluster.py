"""Gives a Ray job the nodes of a cluster of its own, sized for its actors if it is a pool."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow_provider_distjob.backends.kubernetes.kinds import ResourceKind
from airflow_provider_distjob.frameworks.api import FrameworkDefinition
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse
from airflow_provider_distjob.sizing.core import Amounts, Node, slots
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.spec.job import JobSpec

_OBJECT_STORE_SHARE = 0.25
_RAYS_OWN_BYTES = 2**30


def with_nodes(spec: JobSpec, definition: FrameworkDefinition, kind: ResourceKind) -> JobSpec:
    driver, worker = definition.roles(RoleFactory(spec.options, has_function=spec.function is not None))
    if spec.pool:
        worker = _sized_for_actors(worker, spec.pool)
        # A pool can work on any number of nodes, so it does not leave the first ones idle. Unlike Ray Train, it has
        # no use for the dashboard.
        driver = replace(driver, settings={"min_nodes": str(spec.options.min_workers or 1), "no_dashboard": "yes"})
    roles = kind.with_controller_roles([driver, replace(worker, settings=_ray_settings(worker))])
    return spec.model_copy(update={"roles": tuple(roles)})


def _offered(worker: Role) -> Amounts:
    """What Ray may give out on a worker. It counts whole cores, and its object store is in the pod's memory too."""
    memory = int(parse_quantity(worker.memory or "0")) * (1 - _OBJECT_STORE_SHARE)
    return Amounts(math.ceil(parse_quantity(worker.cpu or "0")), worker.gpu_count or 0, int(memory))


def _ray_settings(worker: Role) -> dict[str, str]:
    """Ray would otherwise count the whole machine's resources wherever no limit shows in the container."""
    cpus, gpus, memory = _offered(worker)
    store = int(parse_quantity(worker.memory or "0")) - int(memory)
    flags = {"--num-cpus": cpus, "--memory": memory, "--object-store-memory": store}
    settings = {"--num-gpus": str(gpus), **{name: str(value) for name, value in flags.items() if value}}
    return settings if "OMP_NUM_THREADS" in worker.envs else {**settings, "shares_cores": "yes"}


def _sized_for_actors(worker: Role, pool: Mapping[str, Any]) -> Role:
    """What the job does not say of its nodes follows from what the actors need."""
    need = Amounts(pool.get("cpus", 1), pool.get("gpus", 0), pool.get("memory", 0))
    per_gpu = math.floor(round(1 / need.gpus, 6)) if 0 < need.gpus < 1 else 1 / (need.gpus or 1)
    filling_gpus = need.gpus and max(1, math.floor((worker.gpu_count or math.ceil(need.gpus)) * per_gpu))
    actors = math.ceil(
        pool.get("num_workers_per_node") or pool.get("num_workers", 0) / worker.replicas or filling_gpus or 1
    )
    memory = actors * need.memory / (1 - _OBJECT_STORE_SHARE) + _RAYS_OWN_BYTES
    gpus = math.ceil(round(actors / per_gpu + pool.get("reserved_gpus", 0), 6)) if need.gpus else None
    worker = replace(
        worker,
        cpu=worker.cpu
        or worker.cpu_limit
        or str(math.ceil(round(actors * need.cpus + pool.get("reserved_cpus", 0), 6)) or 1),
        gpu_count=gpus if worker.gpu_count is None else worker.gpu_count,
        memory=worker.memory or worker.memory_limit or (f"{math.ceil(memory / 2**20)}Mi" if need.memory else None),
    )
    offered = _offered(worker)
    if not slots([Node("", offered, offered)], need)[0]:
        refuse(
            f"an actor needs {need}, but a node offers {offered}. "
            "Raise cpu, gpu_count or memory in job, or leave them out."
        )
    return worker
