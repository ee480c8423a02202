"""Counts the GPUs that a job asks for, from which its GPU hours are worked out."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_distjob.backends.api import Backend, Capability, SharesGpus
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import GpuRequest

_COUNT_KEYS = ("replicas", "parallelism", "numNodes", "instances")
_ACCELERATOR = re.compile(r"[\w.-]+/(gpu|tpu|gaudi|neuron|mig-[\w.]+)")


async def gpu_request(backend: Backend, spec: JobSpec) -> GpuRequest | None:
    """None if the job may use GPUs that it has not asked for."""
    if spec.options.manifest:
        groups = list(_pod_groups(spec.options.manifest, 1))
        per_worker = max(groups, default=(0, 0))[1]
    else:
        groups = [(role.replicas, role.gpu_count or 0) for role in spec.roles]
        per_worker = (spec.scalable_role and spec.scalable_role.gpu_count) or 0
    total = sum(count * gpus for count, gpus in groups)
    is_ray_driver = spec.needs(Capability.RAY_CLUSTER) and not spec.pool
    if not total and (is_ray_driver or (not spec.pool and await _has_unrequested_gpus(backend, spec))):
        return None
    if spec.size and spec.size.workers and not spec.size.is_pool:
        return GpuRequest(fixed=total - per_worker * spec.size.workers, per_worker=per_worker)
    return GpuRequest(fixed=total)


async def _has_unrequested_gpus(backend: Backend, spec: JobSpec) -> bool:
    return isinstance(backend, SharesGpus) and await backend.has_unrequested_gpus(spec)


def _pod_groups(part: Any, count: int) -> Iterator[tuple[int, int]]:
    """The number of copies of each container that has GPUs, and its GPUs. Every kind nests counts around resources."""
    if isinstance(part, list):
        for item in part:
            yield from _pod_groups(item, count)
    if not isinstance(part, Mapping):
        return
    count *= next((_whole_number(part[key]) for key in _COUNT_KEYS if key in part), 1)
    amounts = [one for key in ("requests", "limits") if isinstance(one := part.get(key), Mapping)]
    if isinstance(gpu := part.get("gpu"), Mapping):  # A SparkApplication's.
        amounts.append({gpu.get("name"): gpu.get("quantity")})
    asked = {name: number for one in amounts for name, number in one.items() if _ACCELERATOR.fullmatch(str(name))}
    if gpus := sum(map(_whole_number, asked.values())):
        yield count, gpus
    yield from _pod_groups([value for key, value in part.items() if key != "initContainers"], count)


def _whole_number(value: Any) -> int:
    return int(value) if str(value).isdecimal() else 0
