"""The pod template of one role. Pure."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from airflow_provider_distjob.backends.base import Submission
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.spec.job import JobSpec, Role
from airflow_provider_distjob.spec.secrets import SecretReference

FILES = "/distjob/files"
SCRATCH = "/distjob/scratch"
WORK = "/distjob/work"
HOME = "/distjob/home"
STARTED_FILE = f"{SCRATCH}/.started"
USER_ID = 65532
_NODE_EXIT_SECONDS = 4
_MERGE_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}


def secret_key(env_name: str) -> str:
    return f"env-{env_name}"


def checkpoint_root(spec: JobSpec) -> str | None:
    """The root, if it is on a volume that the job mounts. Anywhere else it would not outlast the pod."""
    if not spec.checkpoint_root:
        return None
    template: Any = spec.options.pod_template
    own = [
        one
        for one in template.get("spec", {}).get("containers", [])
        if one.get("name", names.CONTAINER) == names.CONTAINER
    ]
    mounts = [mount.get("mountPath", "") for container in own for mount in container.get("volumeMounts", [])]
    root = posixpath.normpath(spec.checkpoint_root)
    mounts += [*spec.options.datas.values(), *spec.options.data_dirs.values()]
    return root if any(f"{root}/".startswith(f"{posixpath.normpath(mount)}/") for mount in mounts) else None


def checkpoint_dir(submission: Submission) -> str:
    root = checkpoint_root(submission.spec)
    return posixpath.join(root, submission.checkpoint_key) if root else f"{SCRATCH}/checkpoints"


def template(
    submission: Submission, role: Role, argv: Sequence[str], metadata: Mapping[str, Any], file_names: Iterable[str]
) -> dict[str, Any]:
    spec, options = submission.spec, submission.spec.options
    brings_code = bool(spec.function or spec.code)
    restricted = brings_code and not options.data_dirs and not options.enable_rdma
    resources = _filled(
        {
            "cpu": role.cpu,
            "memory": role.memory,
            "nvidia.com/gpu": role.gpu_count and str(role.gpu_count),
            "rdma/hca": options.enable_rdma and "1",
        }
    )
    volumes, mounts = _storage(submission, file_names, brings_code)
    container = {
        "name": names.CONTAINER,
        "image": role.image,
        "command": ["/bin/sh", f"{FILES}/start.sh"],
        "args": [_escaped(argument) for argument in argv],
        "workingDir": options.working_dir or (WORK if brings_code else "/root"),
        "env": _env(submission, role, restricted),
        "resources": resources and {"requests": resources, "limits": dict(resources)},
        "volumeMounts": mounts,
        # It tells a pod that waits for its peers from one that trains. It never gives up: the task has the limits.
        "startupProbe": {
            "exec": {"command": ["/bin/sh", "-c", f"test -e {STARTED_FILE}"]},
            "periodSeconds": 1,
            "timeoutSeconds": 10,
            "failureThreshold": 10**8,
        },
        "securityContext": options.enable_rdma and {"capabilities": {"add": ["IPC_LOCK"]}},
    }
    pod = {
        "restartPolicy": "Never",
        "subdomain": submission.ref.submission,
        "terminationGracePeriodSeconds": math.ceil(spec.grace_period) + _NODE_EXIT_SECONDS,
        "volumes": volumes,
        "nodeSelector": options.node_selectors,
        "tolerations": options.tolerations,
        "priorityClassName": options.priority,
        "serviceAccountName": options.service_account,
        "schedulerName": options.scheduler_name,
        "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
    }
    if restricted:
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        pod["securityContext"] = {
            "runAsNonRoot": True,
            **dict.fromkeys(["runAsUser", "runAsGroup", "fsGroup"], USER_ID),
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        }
    own = {
        "metadata": dict(metadata),
        "spec": {**_filled(pod), "enableServiceLinks": False, "containers": [_filled(container)]},
    }
    merged: dict[str, Any] = merge(own, options.pod_template)
    _finish(merged["spec"])
    return merged


def merge(base: Any, over: Any, field: str = "") -> Any:
    """Dicts merge, and None removes a key. Lists of named things merge by name; other lists are replaced."""
    if isinstance(base, dict) and isinstance(over, dict):
        merged = {**base, **{key: merge(base.get(key), value, key) for key, value in over.items()}}
        # A variable or a volume has one source.
        if field in ("env", "volumes"):
            merged = dict(over)
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field, "name")
    if field == "containers" and isinstance(over, list):
        over = [{"name": names.CONTAINER, **item} for item in over]
    if isinstance(base, list) and isinstance(over, list) and all(isinstance(i, dict) and key in i for i in base + over):
        by_key = {item[key]: item for item in base}
        return list({**by_key, **{item[key]: merge(by_key.get(item[key]), item, field) for item in over}}.values())
    return over


def _finish(pod: dict[str, Any]) -> None:
    """What depends on the user's template."""
    container = pod["containers"][0]
    has_gpu = any(name.startswith("nvidia.com/") for name in container.get("resources", {}).get("limits", {}))
    has_own_say = pod.get("resourceClaims") or any(one["name"] == "NVIDIA_VISIBLE_DEVICES" for one in container["env"])
    if not has_gpu and not has_own_say:
        # CUDA images otherwise see every GPU of the machine, other jobs' included.
        container["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    own_user = container.get("securityContext", {}).get("runAsUser")
    if 0 in (own_user, pod.get("securityContext", {}).get("runAsUser")):
        pod.get("securityContext", {}).pop("runAsNonRoot", None)
    if pod.get("hostNetwork"):
        pod.setdefault("dnsPolicy", "ClusterFirstWithHostNet")


def _env(submission: Submission, role: Role, restricted: bool) -> list[dict[str, Any]]:
    # The image has no entry for this user, and torch asks for its name and its home.
    plain = {**({"HOME": HOME, "USER": "distjob"} if restricted else {}), **submission.env(checkpoint_dir(submission))}
    index = {"fieldRef": {"fieldPath": f"metadata.annotations['{names.INDEX_ANNOTATION}']"}}
    env: dict[str, dict[str, Any]] = {name: {"value": _escaped(value)} for name, value in plain.items()}
    env.update(DISTJOB_ROLE={"value": role.name}, DISTJOB_INDEX={"valueFrom": index})
    for name, text in submission.spec.options.secret_envs.items():
        source, secret, key = SecretReference.parse(text)
        if source != "kubernetes":
            secret, key = submission.ref.submission, secret_key(name)
        env[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    return [{"name": name, **source} for name, source in env.items()]


def _storage(
    submission: Submission, file_names: Iterable[str], brings_code: bool
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    options = submission.spec.options
    items = [{"key": name, "path": name} for name in file_names]
    by_path: dict[str, tuple[str, dict[str, Any]]] = {
        FILES: ("distjob-files", {"secret": {"secretName": submission.ref.submission, "items": items}}),
        # With no size, it may grow to the pod's memory limit.
        "/dev/shm": ("distjob-shm", {"emptyDir": _filled({"medium": "Memory", "sizeLimit": options.shm_size})}),
    }
    empty = [*([WORK, HOME] if brings_code else []), SCRATCH]
    by_path.update({path: (f"distjob-{posixpath.basename(path)}", {"emptyDir": {}}) for path in empty})
    for number, (claim, path) in enumerate(options.datas.items()):
        by_path[path] = (f"data-{number}", {"persistentVolumeClaim": {"claimName": claim}})
    for number, (host_path, path) in enumerate(options.data_dirs.items()):
        # Without a type, a misspelt folder would be created empty.
        by_path[path] = (f"host-{number}", {"hostPath": {"path": host_path, "type": "Directory"}})
    mounts = [{"name": name, "mountPath": path} for path, (name, _) in by_path.items()]
    for number, path in enumerate(options.config_files.values()):
        mounts.append({"name": "distjob-files", "mountPath": path, "subPath": f"config-{number}"})
    return [{"name": name, **source} for name, source in by_path.values()], mounts


def _escaped(text: str) -> str:
    """Kubernetes would expand ``$(NAME)``, and turns each ``$$`` into ``$``."""
    return text.replace("$", "$$")


def _filled(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
