"""Builds the pod template of one role."""

import copy
import math
import posixpath
from collections.abc import Iterable
from typing import Any

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, kind_of
from airflow_provider_distjob.backends.kubernetes.render import sidecars
from airflow_provider_distjob.backends.kubernetes.render.addresses import framework_env
from airflow_provider_distjob.backends.kubernetes.render.merging import merge
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.frameworks.layout import RoleReplica
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.spec.fields import without_empty
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.secrets import SecretReference

SIZE = "/distjob/size"
WORK = "/distjob/work"
HOME = "/distjob/home"
USER_ID = 65532
PASSWD = f"root:x:0:0::/root:/bin/sh\ndistjob:x:{USER_ID}:{USER_ID}::{HOME}:/bin/sh\n"
_NODE_EXIT_SECONDS = 4
_ALIVE_FILE = f"{names.SCRATCH}/.alive"
# This probe tells a pod that still waits for its peers from one that trains. It never fails the pod, since the task
# enforces the time limits.
_STARTUP_PROBE = {
    "exec": {"command": ["/bin/sh", "-c", f"test -e {names.SCRATCH}/.started"]},
    "periodSeconds": 1,
    "timeoutSeconds": 10,
    "failureThreshold": 10**8,
}


def _liveness_probe(node_seconds: float) -> dict[str, Any]:
    """Kills a frozen pod, well after its job has left it out, so that it is replaced."""
    period = math.ceil(node_seconds / 2)
    timing = {"periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": 4, "terminationGracePeriodSeconds": 1}
    return {"exec": {"command": ["/bin/sh", "-c", f"rm {_ALIVE_FILE}"]}, **timing}


def secret_key(env_name: str) -> str:
    return f"env-{env_name}"


def is_on_a_volume(spec: JobSpec, role: Role, path: str) -> bool:
    """Whether the path is on a volume that the user has mounted."""
    template = merge(merge({}, spec.options.pod_template), role.pod_template)
    containers = template.get("spec", {}).get("containers", [])
    own = [one for one in containers if one.get("name", names.CONTAINER) == names.CONTAINER]
    mounts = [mount.get("mountPath", "") for container in own for mount in container.get("volumeMounts", [])]
    mounts += [*spec.options.datas.values(), *spec.options.data_dirs.values()]
    return any(f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(mount)}/") for mount in mounts)


def checkpoint_root(spec: JobSpec) -> str | None:
    """The checkpoint root, or None if it is on no mounted volume and so would not outlast the pod."""
    lasts = spec.checkpoint_root and spec.roles and is_on_a_volume(spec, spec.master_role, spec.checkpoint_root)
    return posixpath.normpath(spec.checkpoint_root or "") if lasts else None


def is_restricted(spec: JobSpec) -> bool:
    """Whether the job's pods run as an unprivileged user. sshd, host paths and RDMA need more privileges."""
    needs_privileges = spec.uses_ssh or spec.options.data_dirs or spec.options.enable_rdma
    return bool(spec.function or spec.code) and not needs_privileges


def checkpoint_dir(submission: Submission) -> str:
    root = checkpoint_root(submission.spec)
    return posixpath.join(root, submission.checkpoint_key) if root else f"{names.SCRATCH}/checkpoints"


def template(
    submission: Submission, plan: Plan, role: Role, metadata: dict[str, Any], file_names: Iterable[str]
) -> dict[str, Any]:
    spec, options, kind = submission.spec, submission.spec.options, kind_of(submission.ref)
    argv = plan.processes(RoleReplica(plan.role(role.name), 0))[0].argv if kind.starts_our_script else []
    # An entry point expects the image's own working directory.
    needs_folder = (argv and not role.keeps_image_working_dir) or (options.sync_mode and not options.sync_dir)
    usual_folder = "/root" if needs_folder else None
    folder = role.working_dir or (WORK if spec.function or spec.code else usual_folder)
    volumes, mounts = _storage(submission, role, file_names, folder)
    container = without_empty(
        {
            "name": names.CONTAINER,
            "image": role.image,
            "command": argv and ["/bin/sh", f"{names.FILES}/start.sh"],
            "args": [names.escaped(argument) for argument in argv or role.args],
            "workingDir": folder,
            "env": _env(submission, plan, role, add_framework_env=kind.starts_our_script and not argv),
            "resources": _resources(spec, role),
            "volumeMounts": mounts,
            # Most controllers' Services hide an unready pod, which could then never meet its peers.
            "startupProbe": argv and (kind is PLAIN or spec.definition.has_replaceable_workers) and _STARTUP_PROBE,
            "livenessProbe": plan.elastic and kind.heals and _liveness_probe(plan.elastic.node_seconds),
            "securityContext": options.enable_rdma and {"capabilities": {"add": ["IPC_LOCK"]}},
        }
    )
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "subdomain": kind is PLAIN and submission.ref.submission,
        "terminationGracePeriodSeconds": math.ceil(spec.stop_seconds) + _NODE_EXIT_SECONDS,
        "volumes": volumes,
        **_scheduling(spec, role),
        "serviceAccountName": options.service_account,
        "schedulerName": options.scheduler_name,
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
    }
    if is_restricted(spec):
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        pod["securityContext"] = {
            "runAsNonRoot": True,
            **dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"], USER_ID),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    if role.gpu_topology:
        topology = {"gpu-topology": submission.ref.submission, "gpu-topology-replica": str(role.replicas)}
        metadata["labels"].update(topology)
        pod["hostNetwork"] = True
        # A host port keeps two workers off the same machine, where their sshd would collide.
        container["ports"] = [{"containerPort": role.port, "hostPort": role.port}]
    merged: dict[str, Any] = {
        "metadata": metadata,
        "spec": {**without_empty(pod), "enableServiceLinks": False, "containers": [container]},
    }
    for users in (options.pod_template, role.pod_template):
        merged = merge(merged, users)
    merged = copy.deepcopy(merged)
    _apply_after_template(merged["spec"], spec, role, _sync_dir(spec, folder))
    merged["spec"]["containers"][0]["name"] = kind.container_of(role.name)
    return merged


def placement(spec: JobSpec, role: Role) -> dict[str, Any]:
    """The parts of a role's pod spec that decide where it can be scheduled."""
    ours = {**_scheduling(spec, role), "containers": [{"name": names.CONTAINER, "resources": _resources(spec, role)}]}
    merged: dict[str, Any] = merge(merge({"spec": ours}, spec.options.pod_template), role.pod_template)["spec"]
    return {**merged, **_device_tolerations(merged)}


def _devices(pod: dict[str, Any]) -> list[str]:
    resources = pod["containers"][0].get("resources", {})
    return sorted(filter(names.is_device, {**resources.get("requests", {}), **resources.get("limits", {})}))


def _device_tolerations(pod: dict[str, Any]) -> dict[str, Any]:
    """A pool of GPU nodes is usually tainted with its resource's name.

    Most clusters add the toleration when a pod is admitted. Adding it here lets the count of free capacity know that.
    """
    given = pod.get("tolerations", [])
    named = {one.get("key") for one in given}
    added = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in _devices(pod) if name not in named]
    return without_empty({"tolerations": given + added})


def _sync_dir(spec: JobSpec, working_dir: str | None) -> str:
    return spec.options.sync_dir or posixpath.join(working_dir or "", "code")


def _scheduling(spec: JobSpec, role: Role) -> dict[str, Any]:
    shared = {"tolerations": spec.options.tolerations, "priorityClassName": spec.options.priority}
    return without_empty({"nodeSelector": role.node_selectors, **shared})


def _apply_after_template(pod: dict[str, Any], spec: JobSpec, role: Role, code_folder: str) -> None:
    """Apply the settings that depend on what the user's template has changed."""
    container = pod["containers"][0]
    pod.update(_device_tolerations(pod))
    # Schedulers that share GPUs give NVIDIA's devices other names, so any device but a network card may be one.
    has_gpu = any(not name.startswith("rdma/") for name in _devices(pod))
    sets_devices = any(one["name"] == "NVIDIA_VISIBLE_DEVICES" for one in container["env"])
    manages_gpus_itself = pod.get("resourceClaims") or sets_devices
    if not has_gpu and not manages_gpus_itself:
        # CUDA images otherwise see every GPU of the machine, other jobs' included.
        container["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    own_user = container.get("securityContext", {}).get("runAsUser")
    if 0 in (own_user, pod.get("securityContext", {}).get("runAsUser")):
        pod.get("securityContext", {}).pop("runAsNonRoot", None)
    if (own_user or pod.get("securityContext", {}).get("runAsUser")) == USER_ID and is_restricted(spec):
        # The image's /etc/passwd lacks this user, and Java and ssh do not start without an entry.
        _mount_file(pod["volumes"], container["volumeMounts"], "passwd", "/etc/passwd")
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    ours = [sidecars.sync(spec.options, container, code_folder)] if spec.options.sync_mode else []
    if spec.options.enable_tensorboard and role == spec.master_role:
        if pod.get("hostNetwork"):
            raise InvalidJobError("enable_tensorboard would be open to all on the host's network. Remove one of them.")
        ours.append(sidecars.tensorboard(spec.options, container))
    if ours:
        pod["initContainers"] = merge(ours, pod.get("initContainers", []))


def gpu_resource(spec: JobSpec, role: Role) -> str:
    return "aliyun.com/gpu" if role.gpu_topology else spec.options.gpu_resource or names.NVIDIA_GPU


def _resources(spec: JobSpec, role: Role) -> dict[str, Any]:
    devices = {
        gpu_resource(spec, role): role.gpu_count and str(role.gpu_count),
        "rdma/hca": spec.options.enable_rdma and "1",
    }
    limits = {"cpu": role.cpu_limit or role.cpu, "memory": role.memory_limit or role.memory}
    requests = {"cpu": role.cpu, "memory": role.memory}
    return without_empty(
        {"requests": without_empty({**requests, **devices}), "limits": without_empty({**limits, **devices})}
    )


def _env(submission: Submission, plan: Plan, role: Role, *, add_framework_env: bool) -> list[dict[str, Any]]:
    """The container's variables. ``add_framework_env`` adds the framework's, for an entry point that we cannot wrap."""
    spec, kind = submission.spec, kind_of(submission.ref)
    plain = {
        **({"HOME": HOME, "USER": "distjob"} if is_restricted(spec) else {}),
        **({environment.LOG_DIR: spec.options.log_dir} if spec.options.has_log_dir else {}),
        **submission.env(role, checkpoint_dir(submission)),
        environment.ROLE: role.name,
        environment.SCRATCH: names.SCRATCH,
        **({environment.SIZE_FILE: f"{SIZE}/size.json"} if spec.size and spec.size.leader_replica else {}),
    }
    env: dict[str, dict[str, Any]] = {name: {"value": names.escaped(value)} for name, value in plain.items()}
    for name, field in {environment.INDEX: kind.index_field, environment.IP: "status.podIP"}.items():
        env[name] = {"valueFrom": {"fieldRef": {"fieldPath": field}}}
    if plan.elastic and kind.heals:
        counts = [f"{environment.EARLIER_NODES}_{number}" for number in range(len(names.FAILURE_ANNOTATIONS))]
        for name, key in zip(counts, names.FAILURE_ANNOTATIONS, strict=True):
            env[name] = {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}}
        env[environment.EARLIER_NODES] = {"value": " ".join(f"$({name})" for name in counts)}
        env[environment.ALIVE_FILE] = {"value": _ALIVE_FILE}
    variables = framework_env(plan, plan.role(role.name)) if add_framework_env else {}
    for name, value in variables.items():
        if isinstance(value, str):
            env[name] = {"value": names.escaped(value)}
        elif value.first:
            # Kubernetes can put the pod's index in a variable, but cannot add to it, so this variable is left out. Only
            # torch.distributed has no other variable that counts within a role.
            if name == "NODE_RANK" and spec.needs(Capability.MASTER_ADDRESS) and not kind.sets_node_rank:
                raise InvalidJobError(
                    f"The role {role.name} runs an entry point, which cannot be told its rank. Give a command."
                )
        else:
            env[name] = {"value": f"{names.escaped(value.before)}$({environment.INDEX}){names.escaped(value.after)}"}
    for name in {**spec.options.secret_envs, **submission.secrets}:
        secret, key = names.secret(submission.ref.submission), secret_key(name)
        reference = SecretReference.parse(spec.options.secret_envs[name]) if name in spec.options.secret_envs else None
        if reference and reference.source == "kubernetes":
            secret, key = reference.name, reference.key
        env[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    return [{"name": name, **source} for name, source in env.items()]


def _storage(
    submission: Submission, role: Role, file_names: Iterable[str], folder: str | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    spec, options = submission.spec, submission.spec.options
    items = [{"key": name, "path": name} for name in file_names]
    files = {"secretName": names.secret(submission.ref.submission), "items": items}
    by_path: dict[str, tuple[str, dict[str, Any]]] = {
        names.FILES: ("distjob-files", {"secret": files}),
        # Without a size limit, /dev/shm may grow to the pod's memory limit.
        "/dev/shm": ("distjob-shm", {"emptyDir": without_empty({"medium": "Memory", "sizeLimit": options.shm_size})}),
    }
    if spec.size and spec.size.leader_replica:
        field = {"fieldPath": f"metadata.annotations['{names.SIZE_ANNOTATION}']"}
        by_path[SIZE] = ("distjob-size", {"downwardAPI": {"items": [{"path": "size.json", "fieldRef": field}]}})
    empty = {
        "work": (spec.function or spec.code) and WORK,
        "home": (spec.function or spec.code) and HOME,
        "scratch": names.SCRATCH,
        "code": options.sync_mode and _sync_dir(spec, folder),
        "logs": options.has_log_dir and not is_on_a_volume(spec, role, options.log_dir) and options.log_dir,
    }
    by_path.update({path: (f"distjob-{name}", {"emptyDir": {}}) for name, path in without_empty(empty).items()})
    claims = options.datas if role.mounts_claims else {}
    for number, (claim, path) in enumerate(claims.items()):
        by_path[path] = (f"data-{number}", {"persistentVolumeClaim": {"claimName": claim}})
    for number, (host_path, path) in enumerate(options.data_dirs.items()):
        # Without a type, Kubernetes would create a misspelt folder as an empty one.
        by_path[path] = (f"host-{number}", {"hostPath": {"path": host_path, "type": "Directory"}})
    mounts = [{"name": name, "mountPath": path} for path, (name, _) in by_path.items()]
    volumes = [{"name": name, **source} for name, source in by_path.values()]
    for number, path in enumerate(options.config_files.values()):
        _mount_file(volumes, mounts, f"config-{number}", path)
    return volumes, mounts


def _mount_file(volumes: list[dict[str, Any]], mounts: list[dict[str, Any]], key: str, path: str) -> None:
    """Mount one file of the job's Secret. Each gets its own volume, since a TrainJob mounts a volume only once."""
    secret = {"secretName": volumes[0]["secret"]["secretName"], "items": [{"key": key, "path": key}]}
    volumes.append({"name": f"distjob-{key}", "secret": secret})
    mounts.append({"name": f"distjob-{key}", "mountPath": path, "subPath": key})
