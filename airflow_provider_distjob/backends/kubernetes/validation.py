"""Checks a job's options against what Kubernetes and the chosen kind support."""

import re
from typing import Any

from airflow_provider_distjob.backends import containerless
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, ControllerKind, ResourceKind
from airflow_provider_distjob.backends.kubernetes.render import as_written, pod
from airflow_provider_distjob.backends.kubernetes.render.addresses import needs_all_pods
from airflow_provider_distjob.backends.kubernetes.render.as_written import MIN_TTL_SECONDS
from airflow_provider_distjob.backends.kubernetes.render.manifests import CRASHES_ALLOWED
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec

_OURS_IN_POD = ("restartPolicy", "subdomain", "hostname")
_OURS_IN_CONTAINER = ("command", "args", "startupProbe")


def check(spec: JobSpec, namespace: str, kind: ResourceKind = PLAIN) -> list[str]:
    options = spec.options
    templates = [options.pod_template, *(role.pod_template for role in spec.roles)]
    problems = list(dict.fromkeys(problem for template in templates for problem in _template_problems(template)))
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
        problems.append(f"namespace is {namespace!r}, but must be lower-case letters, digits and hyphens.")
    if not all(role.image for role in spec.roles):
        problems.append("image is missing. Give one that has the job's libraries.")
    if options.runtime_env and not spec.needs(Capability.RAY_CLUSTER):
        problems.append("a runtime_env needs Ray. Use a distjob_ray connection, or set framework to ray.")
    output = spec.pool.get("output_path")
    if output and "output_path" not in spec.data_stores and not pod.is_on_a_volume(spec, spec.roles[0], output):
        problems.append(
            f"output_path is {output!r}, which is on no volume of the job and would end with its pod. "
            "Use an object store, or a path on a volume from datas in job."
        )
    problems += _scheduling_problems(spec, kind)
    problems += _setup_problems(spec, kind)
    if options.sync_mode == "rsync" and not options.sync_image and pod.is_restricted(spec):
        problems.append("sync_image is missing. The default installs rsync as root, and this job does not run as root.")
    if options.ttl_seconds_after_finished is not None and not kind.has_ttl:
        problems.append(f"ttl_seconds_after_finished: a {kind.name} has no such setting. Use clean_pod_policy.")
    if options.ttl_seconds_after_finished is not None and options.ttl_seconds_after_finished < MIN_TTL_SECONDS:
        problems.append(
            f"ttl_seconds_after_finished is {options.ttl_seconds_after_finished}, which would delete the job before "
            f"its task has read the verdict. Use {MIN_TTL_SECONDS} or more, or clean_pod_policy All."
        )
    paths = [*options.datas.values(), *options.data_dirs.values(), *options.config_files.values()]
    for path in sorted({path for path in paths if paths.count(path) > 1 or f"{path}/".startswith("/distjob/")}):
        problems.append(f"{path} is taken, by another mount or by the job's own files. Use another path.")
    refuse("The job, on Kubernetes", problems)

    if options.manifest and isinstance(kind, ControllerKind):
        return _notes_on_manifest(spec, kind)
    notes = ["No effect on Kubernetes: azureml."] if options.azureml else []
    if options.service_account and kind.sets_launchers_account:
        notes.append(f"service_account applies to the workers only: a {kind.name}'s launcher gets one of its own.")
    is_loose = spec.requirements and spec.installs_packages and not spec.requirements.is_locked
    if is_loose and (not needs_all_pods(spec) or not kind.host("job", spec.roles[0].name, 0)):
        notes.append(
            "This job's pods cannot agree on the versions of its requirements. Pin them all, or use a uv.lock."
        )
    if spec.checkpoint_store and spec.definition.has_replaceable_workers:
        notes.append("Only the driver's checkpoint_dir() is uploaded, and not that of Ray's workers.")
    if not pod.checkpoint_root(spec) and not spec.checkpoint_store and not spec.pool:
        why = f"checkpoint_root {spec.checkpoint_root} is on no volume of the job" if spec.checkpoint_root else ""
        notes.append(
            f"checkpoint_dir() is scratch space that ends with each pod{why and f', since {why}'}. To keep "
            "checkpoints, set checkpoint_root to an object store, or to a path on a shared volume from datas."
        )
    return notes


def _setup_problems(spec: JobSpec, kind: ResourceKind) -> list[str]:
    """Requirements and checkpoints in an object store are the work of the node agent, so every pod must run it."""
    if not spec.needs_setup:
        return []
    wanted = "requirements" if spec.installs_packages else "an object store as checkpoint_root"
    if not kind.starts_our_script:
        return [f"a {kind.name} starts its own pods, so it cannot have {wanted}. Use another kubernetes_kind."]
    problems = [
        f"the role {name} runs its image's entry point, so it cannot have {wanted}. Give it a command."
        for name in containerless.entry_point_roles(spec)
    ]
    if spec.checkpoint_store and not needs_all_pods(spec):
        problems.append("a checkpoint in an object store needs all pods, and min_available does not. Remove one.")
    return problems


def _scheduling_problems(spec: JobSpec, kind: ResourceKind) -> list[str]:
    options = spec.options
    if kind.is_volcano_gang(spec):
        remedy = "Use another kubernetes_kind, or another scheduler."
        return [] if kind.takes_volcano else [f"scheduler_name: a {kind.name} cannot be a Volcano gang here. {remedy}"]
    problems = ["min_available is for Volcano. Set scheduler_name to volcano."] if options.min_available else []
    if options.queue and not kind.takes_kueue:
        problems.append(f"queue: Kueue does not admit a {kind.name}. Use another kubernetes_kind, or Volcano.")
    if options.queue and kind is PLAIN and len(spec.roles) > 1:
        problems.append("queue: Kueue would admit each role's Job alone. Use a kubernetes_kind that it admits whole.")
    return problems


def _notes_on_manifest(spec: JobSpec, kind: ControllerKind) -> list[str]:
    manifest, _, _, notes = as_written.prepare(spec, kind, "job")
    if kind.restarts_for_ever(manifest["spec"]):
        notes.append(f"The manifest sets no limit on restarts, so the task ends it after {CRASHES_ALLOWED} of a pod.")
    return notes


def _template_problems(template: Any) -> list[str]:
    spec, metadata = template.get("spec", {}), template.get("metadata", {})
    containers = spec.get("containers", []) if isinstance(spec, dict) else None
    is_shaped = isinstance(containers, list) and all(isinstance(one, dict) for one in [metadata, *containers])
    if template.keys() - {"metadata", "spec"} or not is_shaped:
        return ["pod_template must look like {metadata: {...}, spec: {containers: [{...}], ...}}, each part optional."]
    labels = metadata.get("labels", {})
    ours = [f"spec.{field}" for field in _OURS_IN_POD if field in spec]
    our_labels = (names.JOB_LABEL, names.ROLE_LABEL, names.MANAGED_BY[0])
    ours += [label for label in our_labels if labels is None or label in labels]
    problems = []
    for container in containers or ():
        if container.get("name", names.CONTAINER) == names.CONTAINER:
            ours += [field for field in _OURS_IN_CONTAINER if field in container]
            ours += [field for field in ("env", "volumeMounts", "resources") if container.get(field, ()) is None]
        elif "image" not in container:
            problems.append(f"pod_template: the job's container is named {names.CONTAINER}, not {container['name']}.")
    return problems + [f"pod_template sets {field}, on which the job depends. Remove it." for field in ours]
