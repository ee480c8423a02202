"""What is free on this machine."""

from __future__ import annotations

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
from airflow_provider_distjob.runtime.supervisor.leases import Leases
from airflow_provider_distjob.sizing.core import Amounts, Node


def cpus_of(role: Role) -> float:
    """Nothing limits a node's cores here, so one that names none is reckoned at one for each rank on a CPU."""
    computes = (role.decides or role.launched_by) and role.name != "launcher" and not role.gpu_count
    return amounts_of(role).cpus or role.processes * bool(computes)


def this_machine(home: RootFolder) -> Node:
    home.create()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    devices = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    # Asked for more than there are, it holds none and names the free ones.
    free_gpus = Leases(home.leases).take_gpus(devices, len(devices) + 1)
    taken = sum(_cpus_held(folder) for folder in home.jobs() if folder.is_alive())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    free = Amounts(max(0, cores - taken), len(free_gpus), _available_memory() or memory)
    return Node(socket.gethostname(), free, Amounts(cores, len(devices), memory))


def _cpus_held(folder: JobFolder) -> float:
    cpus = (read_json(folder.settings) or {}).get("cpus_by_role", {})
    nodes = (read_json(folder.status) or {}).get("replicas", [])
    return float(sum(cpus.get(one["name"].rpartition("-")[0], 0) for one in nodes if "finished_at" not in one))


def _available_memory() -> int | None:
    """Only Linux says."""
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text()):
            return int(found[1]) * 1024
    return None
