"""What a job may ask for on Kubernetes, and the rights that running it takes."""

from __future__ import annotations

import asyncio
import re
from typing import Any

from airflow_provider_distjob.backends.kubernetes import names, pod
from airflow_provider_distjob.backends.kubernetes.api import (
    JOBS,
    POD_GROUPS,
    POD_LOGS,
    PODS,
    SECRETS,
    SERVICES,
    Api,
    RefusedError,
    Resource,
)
from airflow_provider_distjob.backends.kubernetes.render import VOLCANO
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec

MIN_TTL_SECONDS = 60
RIGHTS = {
    JOBS: ("create", "list", "watch", "patch", "delete"),
    PODS: ("list", "watch", "delete"),
    POD_LOGS: ("get",),
    SERVICES: ("create",),
    SECRETS: ("create",),
}
_OURS_IN_POD = ("restartPolicy", "subdomain", "hostname")
_OURS_IN_CONTAINER = ("command", "args", "startupProbe")


def check(spec: JobSpec, namespace: str) -> list[str]:
    options, problems = spec.options, _template_problems(spec.options.pod_template)
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        problems.append(f"namespace is {namespace!r}, but must be lower-case letters, digits and hyphens.")
    if not all(role.image for role in spec.roles):
        problems.append("image is missing. Give one that has the job's libraries.")
    if (options.kubernetes_kind or "job").lower() != "job":
        problems.append(f"kubernetes_kind is {options.kubernetes_kind!r}, and this release creates only plain Jobs.")
    if options.queue and options.scheduler_name != VOLCANO and len(spec.roles) > 1:
        problems.append("queue: Kueue would admit each role's Job alone. Use a kubernetes_kind that it admits whole.")
    if options.ttl_seconds_after_finished is not None and options.ttl_seconds_after_finished < MIN_TTL_SECONDS:
        problems.append(
            f"ttl_seconds_after_finished is {options.ttl_seconds_after_finished}, which would delete the job before "
            f"its task has read the verdict. Use {MIN_TTL_SECONDS} or more, or clean_pod_policy All."
        )
    paths = [*options.datas.values(), *options.data_dirs.values(), *options.config_files.values()]
    for path in sorted({path for path in paths if paths.count(path) > 1 or f"{path}/".startswith("/distjob/")}):
        problems.append(f"{path} is taken, by another mount or by the job's own files. Use another path.")
    refuse("The job, on Kubernetes", problems)

    notes = ["No effect on Kubernetes: azureml."] if options.azureml else []
    if not pod.checkpoint_root(spec):
        why = f"checkpoint_root {spec.checkpoint_root} is on no volume of the job" if spec.checkpoint_root else ""
        notes.append(
            f"checkpoint_dir() is scratch space that ends with each pod{why and f', since {why}'}. To keep "
            "checkpoints, mount a shared volume with datas and set checkpoint_root to a path on it."
        )
    return notes


def _template_problems(template: Any) -> list[str]:
    spec, metadata = template.get("spec", {}), template.get("metadata", {})
    containers = spec.get("containers", []) if isinstance(spec, dict) else None
    is_shaped = isinstance(containers, list) and all(isinstance(one, dict) for one in [metadata, *containers])
    if template.keys() - {"metadata", "spec"} or not is_shaped:
        return ["pod_template must look like {metadata: {...}, spec: {containers: [{...}], ...}}, each part optional."]
    labels = metadata.get("labels", {})
    ours = [f"spec.{field}" for field in _OURS_IN_POD if field in spec]
    ours += [
        label for label in (names.JOB_LABEL, names.ROLE_LABEL, names.MANAGED_BY[0]) if labels is None or label in labels
    ]
    problems = []
    for container in containers or ():
        if container.get("name", names.CONTAINER) == names.CONTAINER:
            ours += [field for field in _OURS_IN_CONTAINER if field in container]
            ours += [field for field in ("env", "volumeMounts", "resources") if container.get(field, ()) is None]
        elif "image" not in container:
            problems.append(f"pod_template: the job's container is named {names.CONTAINER}, not {container['name']}.")
    return problems + [f"pod_template sets {field}, on which the job depends. Remove it." for field in ours]


async def check_rights(api: Api, namespace: str, *, volcano: bool = False) -> None:
    """Ask first: a job that could be started but not followed or stopped would be an orphan."""

    async def lacks(verb: str, resource: Resource) -> str | None:
        name, _, part = resource.name.partition("/")
        wanted = {"namespace": namespace, "verb": verb, "group": resource.group, "resource": name, "subresource": part}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        try:
            review = await api.request("create", path, "an access review", {"spec": {"resourceAttributes": wanted}})
        except RefusedError as error:
            if error.status == 401:
                raise
            return None
        return None if review["status"]["allowed"] else f"{verb} {resource}"

    rights = {**RIGHTS, **({POD_GROUPS: ("create",)} if volcano else {})}
    answers = await asyncio.gather(
        *(lacks(verb, resource) for resource, verbs in rights.items() for verb in verbs), return_exceptions=True
    )
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    if missing := [answer for answer in answers if isinstance(answer, str)]:
        raise BackendError(
            f"In the namespace {namespace}, the connection may not {', '.join(missing)}. "
            "Add that to its Role, or check the namespace's name."
        )
