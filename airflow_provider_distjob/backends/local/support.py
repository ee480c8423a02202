"""What a job may ask for on this machine."""

from __future__ import annotations

import os
import shutil

from airflow_provider_distjob.backends.bundle import code_files
from airflow_provider_distjob.backends.local.gpus import share_gpus
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import SecretReference

MAX_PROCESSES = 256
_NO_EFFECT = (
    *("image", "image_pull_secrets", "memory", "shm_size", "labels", "annotations", "node_selectors", "tolerations"),
    *("priority", "enable_rdma", "namespace", "service_account", "queue", "scheduler_name", "pod_template"),
    *("kubernetes_kind", "azureml", "ttl_seconds_after_finished", "clean_pod_policy"),
)


def check(spec: JobSpec, python: str) -> list[str]:
    options = spec.options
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
    if options.working_dir and not os.path.isdir(options.working_dir):
        problems.append(f"working_dir is {options.working_dir!r}, which is no folder here. Create it or leave it out.")
    if not shutil.which(python):
        problems.append(f"python is {python!r}, which is no program here. Give the path of an interpreter.")
    processes = sum(role.replicas * role.processes for role in spec.roles)
    if processes > MAX_PROCESSES:
        problems.append(f"it has {processes:,} ranks and the limit is {MAX_PROCESSES}. Set conn_id to a cluster.")
    refuse("The job, on this machine", problems)
    share_gpus(spec)
    code_files(spec)

    notes = [f"No effect on this machine: {', '.join(unused)}."] if (unused := options.given(*_NO_EFFECT)) else []
    if options.cpu:
        notes.append("On this machine cpu sets the number of threads (OMP_NUM_THREADS) and is not a limit.")
    return notes
