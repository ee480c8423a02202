"""Builds the Kubernetes objects that make up a job."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import POD_GROUPS, Object
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, base, kind_of
from airflow_provider_distjob.backends.kubernetes.render import annotations, as_written, pod, sidecars
from airflow_provider_distjob.backends.kubernetes.render.addresses import plan_with_addresses
from airflow_provider_distjob.backends.kubernetes.status.views import JobRecord, RoleRecord
from airflow_provider_distjob.frameworks.layout import RoleReplica
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.spec.fields import without_empty
from airflow_provider_distjob.spec.size import ElasticState

DEFAULT_TTL_SECONDS = 7 * 24 * 60 * 60
"""A finished job is deleted even if Airflow never comes back, but only after any likely outage is over."""

CRASHES_ALLOWED = 6
"""The restart limit for a manifest that sets none. It is the default of a Kubernetes Job."""


def render(submission: Submission, files: Mapping[str, bytes]) -> list[Object]:
    """All of the job's objects, in the order to create them. The first workload will own those after it."""
    spec, name, kind = submission.spec, submission.ref.submission, kind_of(submission.ref)
    if spec.options.manifest and isinstance(kind, base.ControllerKind):
        return _user_objects(submission, kind)
    plan = plan_with_addresses(submission)
    job, deadline_name = _workload_input(submission, plan, files)
    workloads = kind.workloads(job)
    replica_specs = kind.replica_specs(workloads[0].spec) if isinstance(kind, base.ControllerKind) else []
    for entry in replica_specs:
        _label_pods(submission, entry)
    record = _record(submission, plan, {entry.role: entry for entry in replica_specs}, deadline_name)
    lead, *others = (_workload(submission, workload, record) for workload in workloads)
    for item in (lead, *others):
        labels = item["metadata"]["labels"]
        if job.waits_for_kueue:
            labels[names.KUEUE_LABEL] = spec.options.queue
        if spec.scalable_role and labels.get(names.ROLE_LABEL, record.growing) == record.growing:
            _annotate_size(item, spec.size)

    supporting = []
    if kind is PLAIN:
        # A peer's name must resolve before its pod is ready.
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {names.JOB_LABEL: name}}
        supporting.append(_object(submission, name, "v1", "Service", spec=service))
    if kind is PLAIN and not all(role.decides for role in spec.roles) and not record.replaces_workers:
        working = {"clusterIP": "None", "selector": {names.JOB_LABEL: name, names.DECIDES_LABEL: "true"}}
        supporting.append(_object(submission, names.ready_deciders(name), "v1", "Service", spec=working))
    if record.pod_group:
        group = {"minMember": job.gang_size, "queue": spec.options.queue or "default"}
        group.update(without_empty({"priorityClassName": spec.options.priority}))
        supporting.append(_object(submission, record.pod_group, POD_GROUPS.api_version, "PodGroup", spec=group))
    secret_values = {pod.secret_key(env): value.encode() for env, value in submission.secrets.items()}
    data = {key: base64.b64encode(content).decode() for key, content in {**files, **secret_values}.items()}
    # The Secret comes last. No container starts without it, so an interrupted submit never leaves a job half running.
    secret = _object(submission, names.secret(name), "v1", "Secret", immutable=True, data=data)
    return [lead, *supporting, *others, secret]


def owner_reference(lead: Mapping[str, Any], uid: str) -> Object:
    return {"apiVersion": lead["apiVersion"], "kind": lead["kind"], "name": lead["metadata"]["name"], "uid": uid}


def owned_by(item: Mapping[str, Any], lead: Mapping[str, Any], uid: str) -> Object:
    return {**item, "metadata": {**item["metadata"], "ownerReferences": [owner_reference(lead, uid)]}}


def _pod_group(submission: Submission) -> str | None:
    """Kubeflow's controllers make a gang only if they were started for that, and then put the pods in their own."""
    kind = kind_of(submission.ref)
    name = names.pod_group(submission.ref.submission, has_controller=kind is not PLAIN)
    return name if kind.needs_pod_group(submission.spec) else None


def _workload_input(
    submission: Submission, plan: Plan, files: Mapping[str, bytes]
) -> tuple[base.WorkloadInput, str | None]:
    """Build the pod templates. Also returns the name of the limit that the deadline enforces."""
    spec, options, kind = submission.spec, submission.spec.options, kind_of(submission.ref)
    limits = {
        "execution_timeout": spec.limits.execution_timeout,
        "active_deadline_seconds": options.active_deadline_seconds,
    }
    seconds, limit = min(((value, name) for name, value in limits.items() if value), default=(0, None))
    pods = []
    for role in spec.roles:
        metadata = _metadata(submission)
        metadata["labels"].update({names.ROLE_LABEL: role.name, names.DECIDES_LABEL: str(role.decides).lower()})
        metadata["annotations"] = {**annotations.defaults(pod.placement(spec, role)), **metadata["annotations"]}
        if group := _pod_group(submission):
            metadata["annotations"]["scheduling.k8s.io/group-name"] = group
            metadata["annotations"]["scheduling.volcano.sh/queue-name"] = options.queue or "default"
        template = pod.template(submission, plan, role, metadata, files)
        if seconds and not kind.has_deadline:
            template["spec"]["activeDeadlineSeconds"] = math.ceil(seconds)
        pods.append((role, template))
    ttl = DEFAULT_TTL_SECONDS if options.ttl_seconds_after_finished is None else options.ttl_seconds_after_finished
    for_kueue = bool(options.queue) and not kind.is_volcano_gang(spec)
    return base.WorkloadInput(submission.ref.submission, spec, pods, math.ceil(seconds) or None, ttl, for_kueue), limit


def _record(
    submission: Submission, plan: Plan, replica_specs: Mapping[str, base.ReplicaSpec], deadline_name: str | None
) -> JobRecord:
    spec, options, kind, roles = submission.spec, submission.spec.options, kind_of(submission.ref), []
    replaced = spec.scalable_role if spec.definition.has_replaceable_workers else None
    for role_plan in plan.roles:
        ranks, entry = plan.ranks(RoleReplica(role_plan, 0)), replica_specs.get(role_plan.name)
        roles.append(
            RoleRecord(
                name=role_plan.name,
                replicas=role_plan.replicas,
                decides=role_plan.decides,
                expendable=entry.expendable if entry else bool(replaced and replaced.name == role_plan.name),
                is_numbered=entry.is_numbered if entry else True,
                first_rank=ranks[0] if ranks else 0,
                ranks_each=len(ranks),
            )
        )
    master = submission.spec.master_role.name
    host = kind.host(submission.ref.submission, master, 0) or "<the pod's address>"
    return JobRecord(
        ref=submission.ref,
        roles=roles,
        fewest_pods=spec.definition.fewest_workers(plan.roles) or options.min_available,
        growing=spec.scalable_role.name if spec.size and spec.scalable_role else None,
        replaces_workers=replaced is not None,
        fixed_workers=plan.elastic.others if plan.elastic else 0,
        heals=bool(plan.elastic and kind.heals),
        controller_decides=not kind.starts_our_script,
        crashes_allowed=0,
        pod_group=_pod_group(submission),
        deadline_name=deadline_name,
        clean_pod_policy=options.clean_pod_policy,
        ttl=options.ttl_seconds_after_finished,
        tensorboard=(f"{master}-0", f"{host}:{sidecars.TENSORBOARD_PORT}") if options.enable_tensorboard else None,
    )


def _user_objects(submission: Submission, kind: base.ControllerKind) -> list[Object]:
    manifest, replica_specs, companions, _ = as_written.prepare(submission.spec, kind, submission.ref.submission)
    for entry in replica_specs:
        _label_pods(submission, entry)
    growing, size = kind.elasticity(manifest["spec"]) or (None, None)
    counts = {entry.role: entry.replicas for entry in replica_specs}
    record = JobRecord(
        ref=submission.ref,
        growing=growing,
        fixed_workers=size.workers - counts[growing] if growing and size and size.workers else 0,
        roles=[
            RoleRecord(
                name=entry.role,
                replicas=entry.replicas,
                decides=entry.decides,
                expendable=entry.expendable,
                is_numbered=entry.is_numbered,
                has_other_work=entry.has_other_work,
            )
            for entry in replica_specs
        ],
        fewest_pods=kind.fewest_pods(manifest["spec"]),
        controller_decides=True,
        crashes_allowed=CRASHES_ALLOWED if kind.restarts_for_ever(manifest["spec"]) else None,
        clean_pod_policy="None",
    )
    item = _workload(submission, base.Workload(submission.ref.submission, manifest["spec"]), record)
    _annotate_size(item, size)
    users, ours = base.child_dict(manifest, "metadata"), item["metadata"]
    merged = {key: _with_users(ours[key], base.child_dict(users, key)) for key in ("labels", "annotations")}
    merged["labels"].pop(names.ROLE_LABEL, None)  # It marks the Jobs that we render.
    before = [as_written.companion(one, ours["namespace"], is_dry_run=submission.is_dry_run) for one in companions]
    return [*before, {**item, "metadata": {**users, **ours, **merged}}]


def _annotate_size(item: Object, size: ElasticState | None) -> None:
    if size:
        item["metadata"]["annotations"][names.SIZE_ANNOTATION] = json.dumps(size.to_dict())


def _label_pods(submission: Submission, entry: base.ReplicaSpec) -> None:
    ours = _metadata(submission)
    ours["labels"][names.ROLE_LABEL] = entry.role
    ours["annotations"][names.CONTAINER_ANNOTATION] = entry.container
    if not entry.is_numbered:
        ours["annotations"][names.UNNUMBERED_ANNOTATION] = "true"
    elif entry.pods_per_job:
        ours["annotations"][names.PODS_PER_JOB_ANNOTATION] = str(entry.pods_per_job)
    for key, marks in ours.items():
        entry.metadata[key] = _with_users(marks, base.child_dict(entry.metadata, key))


def _with_users(ours: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """The user's own labels stand, since a Service or a policy may select by them."""
    return {**ours, **users, **{key: value for key, value in ours.items() if key.startswith("distjob/")}}


def _workload(submission: Submission, workload: base.Workload, record: JobRecord) -> Object:
    kind = kind_of(submission.ref)
    item = _object(submission, workload.name, kind.resource.api_version, kind.api_kind, spec=workload.spec)
    item["metadata"]["labels"].update(without_empty({names.ROLE_LABEL: workload.role}))
    item["metadata"]["annotations"][names.RECORD_ANNOTATION] = json.dumps(record.to_dict())
    return item


def _metadata(submission: Submission) -> dict[str, dict[str, str]]:
    options = submission.spec.options
    origin = {f"distjob/{key.replace('_', '-')}": value for key, value in submission.origin.items() if value != "-1"}
    labels = {key: names.label_value(value) for key, value in origin.items()}
    labels.update([names.MANAGED_BY, (names.JOB_LABEL, submission.ref.submission)])
    return {"labels": {**options.labels, **labels}, "annotations": {**options.annotations, **origin}}


def _object(submission: Submission, name: str, api_version: str, kind: str, **content: Any) -> Object:
    place = {"name": name, "namespace": submission.ref.location["namespace"]}
    return {"apiVersion": api_version, "kind": kind, "metadata": {**place, **_metadata(submission)}, **content}
