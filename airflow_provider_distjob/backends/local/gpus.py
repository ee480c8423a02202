"""Which GPUs this machine has, and which each node gets."""

import os
import subprocess
from typing import NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.job import JobSpec

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class GpuAllocation(NamedTuple):
    devices: list[str]
    by_role: dict[str, int]
    """The number of GPUs for each node of a role. The nodes of a role that is not listed see all GPUs."""
    reserve: bool


def allocate_gpus(spec: JobSpec) -> GpuAllocation:
    """``gpu_count`` reserves devices. Without it, the machine's GPUs are split evenly if there are enough."""
    asked = {role.name: role.gpu_count for role in spec.roles if role.gpu_count is not None}
    wanted = sum(role.replicas * asked.get(role.name, 0) for role in spec.roles)
    open_roles = [role for role in spec.roles if role.name not in asked]
    if not wanted and not open_roles:
        return GpuAllocation([], asked, reserve=False)
    devices = visible_gpus(spec.options.envs.get(_VISIBLE, os.environ.get(_VISIBLE)))
    if wanted > len(devices):
        nodes = sum(role.replicas for role in spec.roles if asked.get(role.name))
        raise InvalidJobError(
            f"gpu_count is {max(asked.values())}, so the job's {nodes} node(s) need {wanted} GPU(s), and this machine "
            f"shows {len(devices)}. Lower gpu_count or num_nodes, or set conn_id to a cluster."
        )
    each = 0 if wanted else len(devices) // sum(role.replicas for role in open_roles)
    if each and spec.size and spec.scalable_role:
        # Leave GPUs for the nodes that a resize may add.
        each = max(1, min(each, len(devices) // spec.size.max_nodes)) if spec.options.max_workers else each
    by_role = {**{role.name: each for role in open_roles if each or wanted}, **asked}
    # On one machine the launcher starts the ranks itself, so it gets the GPUs of its workers.
    for role in spec.roles:
        if role.launched_by and role.name in by_role:
            by_role.update({role.launched_by: role.replicas * by_role[role.name], role.name: 0})
        elif role.launched_by:
            del by_role[role.launched_by]
    return GpuAllocation(devices, by_role, reserve=bool(wanted))


def visible_gpus(visible: str | None) -> list[str]:
    if visible is not None:
        return [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
