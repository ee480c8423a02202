"""Which GPUs this machine has, and which each node gets."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.job import JobSpec

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class Share(NamedTuple):
    devices: list[str]
    by_role: dict[str, int]
    """GPUs for each node. The nodes of a role that is not here see them all."""
    reserve: bool


def share_gpus(spec: JobSpec) -> Share:
    """``gpu_count`` reserves devices. Without it, the machine's are split evenly, if there are enough to go round."""
    asked = {role.name: role.gpu_count for role in spec.roles if role.gpu_count is not None}
    wanted = sum(role.replicas * asked.get(role.name, 0) for role in spec.roles)
    if asked and not wanted:
        return Share([], asked, reserve=False)
    devices = visible_gpus(spec.options.envs.get(_VISIBLE, os.environ.get(_VISIBLE)))
    nodes = sum(role.replicas for role in spec.roles)
    if wanted > len(devices):
        raise InvalidJobError(
            f"gpu_count is {max(asked.values())}, so the job's {nodes} node(s) need {wanted} GPU(s), and this machine "
            f"shows {len(devices)}. Lower gpu_count or num_nodes, or set conn_id to a cluster."
        )
    if asked:
        return Share(devices, asked, reserve=True)
    each = len(devices) // nodes
    return Share(devices, {role.name: each for role in spec.roles} if each else {}, reserve=False)


def visible_gpus(visible: str | None) -> list[str]:
    if visible is not None:
        return [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []
