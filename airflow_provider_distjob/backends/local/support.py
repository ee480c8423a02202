"""What a job may ask for on this machine."""

from __future__ import annotations

import os
import re
import shutil

from airflow_provider_distjob.backends.bundle import code_files
from airflow_provider_distjob.backends.local.gpus import share_gpus
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks import WIRINGS
from airflow_provider_distjob.frameworks.base import LOOPBACK, Address, Layout, Replica
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import SecretReference

MAX_PROCESSES = 256
_NO_EFFECT = (
    *("image", "image_pull_secrets", "memory", "shm_size", "labels", "annotations", "node_selectors", "tolerations"),
    *("priority", "enable_rdma", "namespace", "service_account", "queue", "scheduler_name", "pod_template"),
    *("kubernetes_kind", "azureml", "ttl_seconds_after_finished", "clean_pod_policy", "min_available"),
    *("sync_image", "tensorboard_image", "task_images", "task_memory", "task_port", "ssh_port", "worker_image"),
    *("ps_image", "enable_gpu_topology", "enable_mount_pvc_on_launcher"),
)
_NO_EFFECT_OF_A_ROLE = ("image", "memory", "memory_limit", "selectors", "port", "pod_template")


def search_path(python: str) -> str:
    """So that ``python``, ``torchrun`` and ``mpirun`` in a command are the job's own."""
    folder = os.path.dirname(os.path.abspath(shutil.which(python) or python))
    return os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])


def check(spec: JobSpec, python: str) -> list[str]:
    options = spec.options
    if options.manifest:
        raise InvalidJobError(f"The job is a {options.manifest['kind']} manifest. Set conn_id to a Kubernetes cluster.")
    problems = [
        f"{name} places files at a path inside a container, and there is none here. "
        "Read them where they are, ship them with code, or set conn_id to a cluster."
        for name in options.given("datas", "config_files")
    ]
    for host_path, path in options.data_dirs.items():
        if os.path.normpath(host_path) != os.path.normpath(path):
            problems.append(f"data_dirs cannot show {host_path} as {path} here. Use the same path on both sides.")
        elif not os.path.exists(path):
            problems.append(f"data_dirs names {path}, which does not exist here. Create it.")
    for name, reference in options.secret_envs.items():
        if SecretReference.parse(reference).source == "kubernetes":
            problems.append(f"secret_envs[{name!r}] is a Kubernetes Secret. Here, use variable: or conn:.")
    for folder in sorted({role.working_dir for role in spec.roles if role.working_dir}):
        if not os.path.isdir(folder):
            problems.append(f"working_dir is {folder!r}, which is no folder here. Create it or leave it out.")
    problems += _missing_programs(spec, python) + _needs_a_container(spec, python)
    if not shutil.which(python):
        problems.append(f"python is {python!r}, which is no program here. Give the path of an interpreter.")
    processes = sum(role.replicas * role.processes for role in spec.roles)
    if processes > MAX_PROCESSES:
        problems.append(f"it has {processes:,} ranks and the limit is {MAX_PROCESSES}. Set conn_id to a cluster.")
    refuse("The job, on this machine", problems)
    share_gpus(spec)
    code_files(spec)

    of_roles = [f"{role.name}_{name}" for role in spec.roles for name in _NO_EFFECT_OF_A_ROLE]
    unused = options.given(*(name for name in dict.fromkeys([*_NO_EFFECT, *of_roles]) if hasattr(options, name)))
    unused += [
        f"{name} of {role}" for role, own in options.roles.items() for name in own if name in _NO_EFFECT_OF_A_ROLE
    ]
    notes = [f"No effect on this machine: {', '.join(unused)}."] if unused else []
    if any(role.cpu or role.cpu_limit for role in spec.roles) and spec.wiring != "spark":
        notes.append("On this machine cpu sets the number of threads (OMP_NUM_THREADS) and is not a limit.")
    return notes


def _missing_programs(spec: JobSpec, python: str) -> list[str]:
    options = spec.options
    wanted = {"sync_mode": options.sync_mode, "enable_tensorboard": options.enable_tensorboard and "tensorboard"}
    return [
        f"{option} needs the program {program}, which is not on the job's PATH. Install it."
        for option, program in wanted.items()
        if isinstance(program, str) and not shutil.which(program, path=options.envs.get("PATH", search_path(python)))
    ]


def _needs_a_container(spec: JobSpec, python: str) -> list[str]:
    shapes = spec.shapes(python)
    layout = Layout(shapes, python, "", {role.name: [Address(LOOPBACK, 0)] * role.replicas for role in shapes})
    problems = [
        f"the role {role.name} runs its image's entry point, and there is no image here. Give it a command."
        for role in shapes
        if any(not process.argv for process in WIRINGS[spec.wiring].wire(Replica(role, 0), layout))
    ]
    for role in spec.roles:
        if parts := re.findall(r"'(initContainers|volumes|envFrom|valueFrom)':", repr(role.pod_template)):
            problems.append(f"the role {role.name} has {parts[0]}, which needs a pod. Set conn_id to a cluster.")
    return problems
