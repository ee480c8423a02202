"""Checks that the backends without Kubernetes pods share."""

import os
from collections.abc import Collection

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Address, Layout, RoleReplica
from airflow_provider_distjob.spec.fields import mappings_in
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import SecretReference

_NO_EFFECT = (
    *("image", "image_pull_secrets", "memory", "shm_size", "labels", "annotations", "node_selectors", "tolerations"),
    *("priority", "enable_rdma", "namespace", "service_account", "queue", "scheduler_name", "pod_template"),
    *("kubernetes_kind", "azureml", "ttl_seconds_after_finished", "clean_pod_policy", "min_available"),
    *("sync_image", "tensorboard_image", "task_images", "task_memory", "task_port", "ssh_port", "worker_image"),
    *("ps_image", "enable_gpu_topology", "enable_mount_pvc_on_launcher", "gpu_resource"),
)
_NO_EFFECT_OF_A_ROLE = ("image", "memory", "memory_limit", "selectors", "port", "pod_template")
_REMEDY = "set conn_id to a Kubernetes cluster"


def problems(spec: JobSpec) -> list[str]:
    """The problems with a job whose nodes are plain processes, as on this machine and on Ray."""
    options, found = spec.options, pod_only_problems(spec)
    found += [
        f"{name} places files at a path inside a container, and there is none here. "
        f"Read them where they are, ship them with code, or {_REMEDY}."
        for name in options.given("datas", "config_files", "sync_dir")
    ]
    for host_path, path in options.data_dirs.items():
        if os.path.normpath(host_path) != os.path.normpath(path):
            found.append(f"data_dirs cannot show {host_path} as {path} here. Use the same path on both sides.")
    return found


def pod_only_problems(spec: JobSpec) -> list[str]:
    if spec.options.manifest:
        raise InvalidJobError(f"The job is a {spec.options.manifest['kind']} manifest, so {_REMEDY}.")
    found = secret_problems(spec)
    for name in entry_point_roles(spec):
        found.append(f"the role {name} runs its image's entry point, which is not used here. Give a command.")
    for role in spec.roles:
        keys = {key for part in mappings_in(role.pod_template) for key in part}
        if parts := sorted(keys & {"initContainers", "volumes", "envFrom", "valueFrom"}):
            found.append(f"the role {role.name} has {parts[0]}, which needs a pod, so {_REMEDY}.")
    return found


def secret_problems(spec: JobSpec) -> list[str]:
    return [
        f"secret_envs[{name!r}] is a Kubernetes Secret. Here, use variable: or conn:."
        for name, reference in spec.options.secret_envs.items()
        if SecretReference.parse(reference).source == "kubernetes"
    ]


def entry_point_roles(spec: JobSpec) -> list[str]:
    """The names of the roles that run their image's own entry point."""
    roles = spec.role_plans()
    layout = Layout(roles, "python", "", {role.name: [Address(LOOPBACK, 0)] * role.replicas for role in roles})
    processes = {role.name: spec.definition.processes(RoleReplica(role, 0), layout) for role in roles}
    return [name for name, own in processes.items() if not all(process.argv for process in own)]


def unused(spec: JobSpec, but: Collection[str] = ()) -> list[str]:
    """The placement options that were given but have no effect. ``but`` names those that this backend does use."""
    options, of_a_role = spec.options, [name for name in _NO_EFFECT_OF_A_ROLE if name not in but]
    candidates = [*_NO_EFFECT, *(f"{role.name}_{name}" for role in spec.roles for name in of_a_role)]
    but = [*but, *spec.definition.applies_options]
    names = options.given(*(name for name in dict.fromkeys(candidates) if hasattr(options, name) and name not in but))
    if spec.definition.with_own_cluster() and options.given("worker_count"):
        names.append("num_nodes")
    if spec.definition.with_own_cluster() and "worker" in options.roles:
        names.append("the role worker")
    return names + [f"{name} of {role}" for role, given in options.roles.items() for name in given if name in of_a_role]
