"""Estimates the free capacity of this machine."""

import contextlib
import os
import re
import socket
from pathlib import Path

from airflow_provider_distjob.backends.capacity import amounts_of
from airflow_provider_distjob.backends.local.gpus import visible_gpus
from airflow_provider_distjob.backends.local.root_folder import RootFolder
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.runtime.protocol.job_folder import JobFolder, read_json
from airflow_provider_distjob.runtime.supervisor.leases import GpuLeases
from airflow_provider_distjob.sizing.core import Amounts, Node


def cpus_of(role: Role) -> float:
    """The CPUs that a node counts as using. Without ``cpu``, that is one for each rank that has no GPU."""
    computes = (role.decides or role.launched_by) and role.name != "launcher" and not role.gpu_count
    return amounts_of(role).cpus or (role.processes if computes else 0)


def this_machine(root_folder: RootFolder) -> Node:
    root_folder.create()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    devices = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    # Asking for more GPUs than exist leases none, and returns the free ones.
    free_gpus = GpuLeases(root_folder.leases).take(devices, len(devices) + 1)
    taken = sum(_cpus_held(folder) for folder in root_folder.jobs() if folder.is_alive())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    free = Amounts(max(0, cores - taken), len(free_gpus), _available_memory() or memory)
    return Node(socket.gethostname(), free, Amounts(cores, len(devices), memory))


def _cpus_held(folder: JobFolder) -> float:
    cpus = (read_json(folder.settings) or {}).get("cpus_by_role", {})
    nodes = (read_json(folder.status) or {}).get("replicas", [])
    return float(sum(cpus.get(one["name"].rpartition("-")[0], 0) for one in nodes if "finished_at" not in one))


def _available_memory() -> int | None:
    """The available memory in bytes. Only Linux reports it."""
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            return int(found[1]) * 1024
    return None
