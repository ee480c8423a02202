"""The objects that make up a job. Pure."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.backends.base import Submission
from airflow_provider_distjob.backends.kubernetes import names, pod
from airflow_provider_distjob.backends.kubernetes.payload import placed_plan
from airflow_provider_distjob.backends.kubernetes.views import JobRecord
from airflow_provider_distjob.frameworks.base import Replica, RoleShape
from airflow_provider_distjob.spec.job import Role

DEFAULT_TTL_SECONDS = 7 * 24 * 60 * 60
"""A finished job goes away even if Airflow never comes back, but not before an outage would be over."""

VOLCANO = "volcano"
_NOT_TO_BE_MOVED = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}


def render(submission: Submission, files: Mapping[str, bytes]) -> list[dict[str, Any]]:
    """The first object is a Job, which is to own all the others."""
    spec, name = submission.spec, submission.ref.submission
    shapes = placed_plan(submission).roles
    lead, *other_jobs = (_job(submission, role, shape, files) for role, shape in zip(spec.roles, shapes, strict=True))
    secret_values = {pod.secret_key(env): value.encode() for env, value in submission.secrets.items()}
    data = {key: base64.b64encode(content).decode() for key, content in {**files, **secret_values}.items()}
    # A peer's name must resolve before anything listens on it.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {names.JOB_LABEL: name}}
    objects = [
        _object(submission, "v1", "Service", spec=service),
    ]
    if spec.options.scheduler_name == VOLCANO:
        group = {"minMember": sum(role.replicas for role in spec.roles), "queue": spec.options.queue or "default"}
        group.update({"priorityClassName": spec.options.priority} if spec.options.priority else {})
        objects.append(_object(submission, "scheduling.volcano.sh/v1beta1", "PodGroup", spec=group))
    # No container starts without the Secret, so a submit that is cut short never leaves a job running in part.
    return [lead, *objects, *other_jobs, _object(submission, "v1", "Secret", immutable=True, data=data)]


def owned_by(item: Mapping[str, Any], job_name: str, job_uid: str) -> dict[str, Any]:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job_name, "uid": job_uid}
    return {**item, "metadata": {**item["metadata"], "ownerReferences": [owner]}}


def _metadata(submission: Submission) -> dict[str, dict[str, str]]:
    options = submission.spec.options
    origin = {f"distjob/{key.replace('_', '-')}": value for key, value in submission.origin.items() if value != "-1"}
    labels = {key: names.label_value(value) for key, value in origin.items()}
    labels.update([names.MANAGED_BY, (names.JOB_LABEL, submission.ref.submission)])
    return {"labels": {**options.labels, **labels}, "annotations": {**options.annotations, **origin}}


def _object(submission: Submission, api_version: str, kind: str, **content: Any) -> dict[str, Any]:
    place = {"name": submission.ref.submission, "namespace": submission.ref.location["namespace"]}
    return {"apiVersion": api_version, "kind": kind, "metadata": {**place, **_metadata(submission)}, **content}


def _job(submission: Submission, role: Role, shape: RoleShape, files: Mapping[str, bytes]) -> dict[str, Any]:
    options, ref = submission.spec.options, submission.ref
    pod_metadata = _metadata(submission)
    pod_metadata["labels"][names.ROLE_LABEL] = role.name
    pod_metadata["annotations"] = {**_NOT_TO_BE_MOVED, **pod_metadata["annotations"]}
    if options.scheduler_name == VOLCANO:
        pod_metadata["annotations"]["scheduling.k8s.io/group-name"] = ref.submission

    ttl = options.ttl_seconds_after_finished
    job = _object(submission, "batch/v1", "Job")
    job["spec"] = {
        "completionMode": "Indexed",
        "completions": role.replicas,
        "parallelism": role.replicas,
        # One pod cannot rejoin its peers, so nothing is restarted alone.
        "backoffLimit": 0,
        # The Job then records an eviction, which outlives the evicted pod.
        "podFailurePolicy": {
            "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
        },
        "ttlSecondsAfterFinished": DEFAULT_TTL_SECONDS if ttl is None else ttl,
        "template": pod.template(submission, role, shape.argv, pod_metadata, files),
    }
    deadlines = {
        "execution_timeout": submission.spec.limits.execution_timeout,
        "active_deadline_seconds": options.active_deadline_seconds,
    }
    seconds, deadline_name = min(((value, name) for name, value in deadlines.items() if value), default=(0, None))
    if seconds:
        job["spec"]["activeDeadlineSeconds"] = math.ceil(seconds)
    if options.queue and options.scheduler_name != VOLCANO:
        job["metadata"]["labels"][names.KUEUE_LABEL] = options.queue
        job["spec"]["suspend"] = True

    ranks = submission.plan("python").ranks(Replica(shape, 0))
    record = JobRecord(
        ref=ref,
        decides=role.decides,
        first_rank=ranks[0] if ranks else 0,
        ranks_each=len(ranks),
        deadline_name=deadline_name,
        clean_pod_policy=options.clean_pod_policy,
        keeps_ttl=ttl is not None or options.clean_pod_policy == "None",
    )
    job["metadata"]["name"] = names.role_job(ref, role.name)
    job["metadata"]["labels"][names.ROLE_LABEL] = role.name
    job["metadata"]["annotations"][names.RECORD_ANNOTATION] = json.dumps(record.to_dict())
    return job
