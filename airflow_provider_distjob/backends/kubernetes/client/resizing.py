"""Stores a job's new size on its objects, and scales them to it."""

import contextlib
import json
import math
import shlex
import time

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.objects import JobObjects
from airflow_provider_distjob.backends.kubernetes.client.rest import (
    POD_GROUPS,
    PODS,
    SCALE_INS,
    SCALE_OUTS,
    Object,
    RefusedError,
)
from airflow_provider_distjob.backends.kubernetes.kinds.training_job import TrainingJobKind
from airflow_provider_distjob.backends.kubernetes.status.elastic import reporter
from airflow_provider_distjob.backends.kubernetes.status.views import JobView, PodView, conditions_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.size import ElasticState, ElasticStatus

_KUEUE_ALLOWS_RESIZING = "kueue.x-k8s.io/elastic-job"


class ResizableJobObjects(JobObjects):
    async def apply(self, wanted: ElasticState) -> None:
        item, job = await self._size_holder()
        if not (item and job and job.size) or job.stop_text or job.finished_at or job.failure:
            return
        size = job.size
        if wanted.revision == size.revision + 1:
            if job.queue and item["metadata"]["annotations"].get(_KUEUE_ALLOWS_RESIZING) != "true":
                raise InvalidJobError(
                    f"{job.submission} cannot be resized: Kueue has admitted it at one size, in the queue {job.queue}, "
                    "and would stop it. Run it in a namespace with no default queue."
                )
            size, count = wanted, (wanted.nodes or 0) - job.record.fixed_workers
            body = {**_size_patch(item, size), "spec": self._kind.scaled(item["spec"], job.record.growing or "", count)}
            await self._client.call("patch", self._kind.resource, self._namespace, job.name, body)
        await self._resize_gang(job, size)
        if isinstance(self._kind, TrainingJobKind):
            await self._request_from_et_operator(item, job, size)
            # et-operator runs the host-change script, so the job itself must not.
            size = size.model_copy(update={"changes": ()})
        await self._annotate_pod(job, size)

    async def with_controller_status(self, elastic: ElasticStatus, job: JobView) -> ElasticStatus:
        """Add et-operator's progress, which it reports only on its ScaleIn or ScaleOut object."""
        if not isinstance(self._kind, TrainingJobKind) or not (change := elastic.size.pending):
            return elastic
        resource = SCALE_OUTS if change.after > change.before else SCALE_INS
        query = {"fieldSelector": f"metadata.name={_request_name(job, elastic.size)}"}
        requests = [one async for one in self._client.items(resource, self._namespace, **query)]
        phase = (requests[0].get("status") or {}).get("phase") if requests else None
        if phase == "ScaleFailed":
            condition = conditions_of(requests[0], "True").get(phase)
            reason = f"et-operator says: {condition and condition.message}"
            return elastic.model_copy(update={"reason": reason, "hopeless": True})
        if phase == "ScaleSucceeded":
            return elastic
        return elastic.model_copy(update={"running": None, "reason": elastic.reason or "et-operator is not done"})

    async def _size_holder(self) -> tuple[Object | None, JobView | None]:
        async for item in self._client.items(self._kind.resource, self._namespace, labelSelector=self._selector):
            if (job := self._kind.view(item)).size:
                return item, job
        return None, None

    async def _resize_gang(self, job: JobView, size: ElasticState) -> None:
        """Volcano places no pod of a gang that has fewer pods than its minimum."""
        if not (group := job.record.pod_group):
            return
        others = sum(role.replicas for role in job.record.roles if role.name != job.record.growing)
        patch = {"spec": {"minMember": others + (size.nodes or 0) - job.record.fixed_workers}}
        # The permission is optional, and the task has warned if it is missing.
        with contextlib.suppress(RefusedError):
            await self._client.call("patch", POD_GROUPS, self._namespace, group, patch)

    async def _annotate_pod(self, job: JobView, size: ElasticState) -> None:
        """Annotate one pod with the size. The kubelet copies that into its size file, and its agent tells the rest."""
        items = [item async for item in self._client.items(PODS, self._namespace, labelSelector=self._selector)]
        pods = list(map(PodView.of, items))
        replica = reporter(job, pods)
        for item, pod in zip(items, pods, strict=True):
            known = json.loads(item["metadata"].get("annotations", {}).get(names.SIZE_ANNOTATION, "{}"))
            if pod.replica == replica and not pod.has_ended and known.get("revision", 0) < size.revision:
                await self._client.call("patch", PODS, self._namespace, pod.name, _size_patch(item, size))

    async def _request_from_et_operator(self, item: Object, job: JobView, size: ElasticState) -> None:
        change, current = size.pending, (item.get("status") or {}).get("currentWorkers")
        # With no resize pending, a request is needed only to undo one that et-operator carried out too late.
        surplus = len(current) - (size.nodes or 0) if current else 0
        step = change.after - change.before if change else -surplus
        if not step:
            return
        spec: Object = {"selector": {"name": job.name}, "toAdd" if step > 0 else "toDelete": {"count": abs(step)}}
        if change:
            spec["timeout"] = max(1, math.ceil(change.deadline - time.time()))
        if change and change.notice:
            # et-operator puts the values into a shell script without quoting them.
            env = [{"name": name, "value": shlex.quote(value)} for name, value in change.notice.envs.items()]
            spec.update(script=change.notice.script, env=env)
        resource, kind = (SCALE_OUTS, "ScaleOut") if step > 0 else (SCALE_INS, "ScaleIn")
        request = {"apiVersion": resource.api_version, "kind": kind, "metadata": {"name": _request_name(job, size)}}
        try:
            # et-operator makes the job the request's owner, and ignores a request that has an owner already.
            await self._client.call("create", resource, self._namespace, body={**request, "spec": spec})
        except RefusedError as error:
            if error.status != 409:
                raise


def _request_name(job: JobView, size: ElasticState) -> str:
    return f"{job.name}-{size.revision}"


def _size_patch(item: Object, size: ElasticState) -> Object:
    """The patch that stores a size on an object. Its resourceVersion makes it fail if another change came first."""
    annotations = {names.SIZE_ANNOTATION: json.dumps(size.to_dict())}
    return {"metadata": {"resourceVersion": item["metadata"]["resourceVersion"], "annotations": annotations}}
