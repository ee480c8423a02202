"""Builds the Kubernetes objects that make up a job."""

import base64
import copy
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import Object
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, base, kind_of
from airflow_provider_distjob.backends.kubernetes.render import pod, sidecars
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

_DO_NOT_DISRUPT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


def render(submission: Submission, files: Mapping[str, bytes]) -> list[Object]:
    """All of the job's objects, in the order to create them. The first will own the others."""
    spec, name, kind = submission.spec, submission.ref.submission, kind_of(submission.ref)
    if spec.options.manifest and isinstance(kind, base.CustomResourceKind):
        return [_user_manifest(submission, kind)]
    plan = plan_with_addresses(submission)
    job, deadline_name = _workload_input(submission, plan, files)
    workloads = kind.workloads(job)
    replica_specs = kind.replica_specs(workloads[0].spec) if isinstance(kind, base.CustomResourceKind) else []
    for entry in replica_specs:
        _label_pods(submission, entry)
    record = _record(submission, plan, {entry.role for entry in replica_specs if entry.expendable}, deadline_name)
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
    if kind is PLAIN and not all(role.decides for role in spec.roles):
        working = {"clusterIP": "None", "selector": {names.JOB_LABEL: name, names.DECIDES_LABEL: "true"}}
        supporting.append(_object(submission, names.ready_deciders(name), "v1", "Service", spec=working))
    if kind is PLAIN and spec.options.scheduler_name == names.VOLCANO:
        group = {"minMember": job.gang_size, "queue": spec.options.queue or "default"}
        group.update(without_empty({"priorityClassName": spec.options.priority}))
        supporting.append(_object(submission, name, "scheduling.volcano.sh/v1beta1", "PodGroup", spec=group))
    secret_values = {pod.secret_key(env): value.encode() for env, value in submission.secrets.items()}
    data = {key: base64.b64encode(content).decode() for key, content in {**files, **secret_values}.items()}
    # The Secret comes last. No container starts without it, so an interrupted submit never leaves a job half running.
    secret = _object(submission, names.secret(name), "v1", "Secret", immutable=True, data=data)
    return [lead, *supporting, *others, secret]


def owned_by(item: Mapping[str, Any], lead: Mapping[str, Any], uid: str) -> Object:
    owner = {"apiVersion": lead["apiVersion"], "kind": lead["kind"], "name": lead["metadata"]["name"], "uid": uid}
    return {**item, "metadata": {**item["metadata"], "ownerReferences": [owner]}}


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
        metadata["annotations"] = {**_DO_NOT_DISRUPT, **metadata["annotations"]}
        if kind is PLAIN and options.scheduler_name == names.VOLCANO:
            metadata["annotations"]["scheduling.k8s.io/group-name"] = submission.ref.submission
        template = pod.template(submission, plan, role, metadata, files)
        if seconds and not kind.has_deadline:
            template["spec"]["activeDeadlineSeconds"] = math.ceil(seconds)
        pods.append((role, template))
    ttl = DEFAULT_TTL_SECONDS if options.ttl_seconds_after_finished is None else options.ttl_seconds_after_finished
    for_kueue = bool(options.queue) and not kind.is_volcano_gang(spec)
    return base.WorkloadInput(submission.ref.submission, spec, pods, math.ceil(seconds) or None, ttl, for_kueue), limit


def _record(submission: Submission, plan: Plan, expendable: set[str], deadline_name: str | None) -> JobRecord:
    options, kind, roles = submission.spec.options, kind_of(submission.ref), []
    for role_plan in plan.roles:
        ranks = plan.ranks(RoleReplica(role_plan, 0))
        roles.append(
            RoleRecord(
                name=role_plan.name,
                replicas=role_plan.replicas,
                decides=role_plan.decides,
                expendable=role_plan.name in expendable,
                first_rank=ranks[0] if ranks else 0,
                ranks_each=len(ranks),
            )
        )
    master = submission.spec.master_role.name
    host = kind.host(submission.ref.submission, master, 0) or "<the pod's address>"
    return JobRecord(
        ref=submission.ref,
        roles=roles,
        fewest_pods=options.min_available,
        growing=plan.elastic and plan.elastic.role,
        fixed_workers=plan.elastic.others if plan.elastic else 0,
        controller_decides=not kind.starts_our_script,
        crashes_allowed=0,
        deadline_name=deadline_name,
        clean_pod_policy=options.clean_pod_policy,
        ttl=options.ttl_seconds_after_finished,
        tensorboard=(f"{master}-0", f"{host}:{sidecars.TENSORBOARD_PORT}") if options.enable_tensorboard else None,
    )


def _user_manifest(submission: Submission, kind: base.CustomResourceKind) -> Object:
    manifest: Object = copy.deepcopy(submission.spec.options.manifest)
    replica_specs = replica_specs_of(manifest, kind)
    for entry in replica_specs:
        _label_pods(submission, entry)
    growing, size = kind.elasticity(manifest["spec"]) or (None, None)
    counts = {entry.role: entry.replicas for entry in replica_specs}
    record = JobRecord(
        ref=submission.ref,
        growing=growing,
        fixed_workers=size.workers - counts[growing] if growing and size and size.workers else 0,
        roles=[
            RoleRecord(name=s.role, replicas=s.replicas, decides=s.decides, expendable=s.expendable)
            for s in replica_specs
        ],
        fewest_pods=kind.fewest_pods(manifest["spec"]),
        controller_decides=True,
        crashes_allowed=CRASHES_ALLOWED if kind.restarts_for_ever(manifest["spec"]) else None,
        clean_pod_policy="None",
    )
    item = _workload(submission, base.Workload(submission.ref.submission, manifest["spec"]), record)
    _annotate_size(item, size)
    users, ours = base.child_dict(manifest, "metadata"), item["metadata"]
    merged = {key: {**base.child_dict(users, key), **ours[key]} for key in ("labels", "annotations")}
    return {**item, "metadata": {**users, **ours, **merged}}


def _annotate_size(item: Object, size: ElasticState | None) -> None:
    if size:
        item["metadata"]["annotations"][names.SIZE_ANNOTATION] = json.dumps(size.to_dict())


def replica_specs_of(manifest: Object, kind: base.CustomResourceKind) -> Sequence[base.ReplicaSpec]:
    """Find the roles of a user's manifest. The CRDs accept almost anything, so the needed fields are checked here."""
    try:
        replica_specs = kind.replica_specs(manifest["spec"])
    except KeyError as error:
        kind.refuse(f"its spec lacks {error.args[0]}.")
    except (TypeError, ValueError, AttributeError, IndexError):
        kind.refuse("each role of its spec needs a whole number of replicas, and a template with a container.")
    has_work = any(entry.decides and entry.replicas for entry in replica_specs)
    if not has_work or any(entry.replicas < 0 for entry in replica_specs):
        kind.refuse("it needs a replica of a role that does the work, and no count below 0.")
    return replica_specs


def _label_pods(submission: Submission, entry: base.ReplicaSpec) -> None:
    ours = _metadata(submission)
    ours["labels"][names.ROLE_LABEL] = entry.role
    ours["annotations"][names.CONTAINER_ANNOTATION] = entry.container
    for key, marks in ours.items():
        entry.metadata[key] = {**marks, **base.child_dict(entry.metadata, key), **_only_ours(marks)}


def _only_ours(marks: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in marks.items() if key.startswith("distjob/") or key == names.MANAGED_BY[0]}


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
