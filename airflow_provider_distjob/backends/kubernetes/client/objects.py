"""The objects of one job that exists: reading them afresh, stopping them and cleaning them away."""

from __future__ import annotations

import dataclasses
import json
import time

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.api import (
    PODS,
    KubernetesClient,
    Object,
    RefusedError,
    Resource,
)
from airflow_provider_distjob.backends.kubernetes.kinds import ResourceKind, kind_of
from airflow_provider_distjob.backends.kubernetes.status.views import JobView, PodView
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState, Stop

AFTER_VERDICT_SECONDS = 60 * 60
"""How long a judged job stays: for a retry whose worker died a moment too early, and for a look at its pods."""


async def list_jobs(api: KubernetesClient, kind: ResourceKind, namespace: str, selector: str) -> list[JobView]:
    pages = api.pages(kind.resource, namespace, labelSelector=selector)
    return [job async for page in pages for job in map(kind.view, page["items"]) if job.record_text]


class JobObjects:
    def __init__(self, api: KubernetesClient, ref: JobRef) -> None:
        self._api = api
        self._kind = kind_of(ref)
        self._namespace = ref.location["namespace"]
        self._selector = names.selector(ref.submission)

    async def jobs(self) -> list[JobView]:
        return await list_jobs(self._api, self._kind, self._namespace, self._selector)

    async def pods(self) -> list[PodView]:
        pages = self._api.pages(PODS, self._namespace, labelSelector=self._selector)
        return [PodView.of(item) async for page in pages for item in page["items"]]

    async def stop(self, stop: Stop) -> list[JobView]:
        """Gives what had to be deleted, and so can no longer say why the job ended."""
        jobs, deleted = await self.jobs(), []
        stop_text = next((job.stop_text for job in jobs if job.stop_text), json.dumps(stop.to_dict()))
        note = {"metadata": {"annotations": {names.STOP_ANNOTATION: stop_text}}}
        for job in jobs:
            # A Job that has failed needs no stopping, but would not remember that a lost node was the cause.
            if job.finished_at or (job.failure and stop.ending is not JobState.PREEMPTED):
                continue
            # A suspended Job's deadline does not count down. No switch of a controller's holds against a queue, or
            # while that controller is down.
            if job.suspended or job.controller:
                await self._patch(job, note)
                await self.delete(job.name)
                deleted.append(dataclasses.replace(job, stop_text=stop_text))
            elif not job.stop_text:
                # A deadline that has passed stops the pods gracefully, and leaves the Job to say why.
                await self._patch(job, {**note, "spec": {"activeDeadlineSeconds": 1, **_expiry(job, 0)}})
        if all(job.controller and job.finished_at for job in jobs):
            await self._delete_pods(even_finished=not jobs)
        return deleted

    async def veto_resubmit(self, stop: Stop) -> None:
        """Apart from the request to stop, so that the job still says how it ended."""
        note = {"metadata": {"annotations": {names.VETO_ANNOTATION: json.dumps(stop.to_dict())}}}
        for job in await self.jobs():
            if not job.veto_text:
                await self._patch(job, note)

    async def clean_up(self) -> None:
        jobs = await self.jobs()
        if jobs:
            await (self._clean_up_resource(jobs[0]) if jobs[0].controller else self._clean_up_jobs(jobs))

    async def delete(self, name: str) -> None:
        await self._change("delete", self._kind.resource, name, {"propagationPolicy": "Background"})

    async def _clean_up_jobs(self, jobs: list[JobView]) -> None:
        # Stopping deletes the pods, which leaves nothing to look at. A sensor may ask after a preempted one.
        is_empty = all(job.stop and job.stop.ending not in (JobState.PREEMPTED, JobState.SUCCEEDED) for job in jobs)
        if not all(job.finished_at or job.failure or job.stop_text for job in jobs):
            # The work is done, and a server or a sidecar runs on.
            await self.stop(Stop(ending=JobState.SUCCEEDED))
        for job in jobs:
            policy = job.record.clean_pod_policy
            if policy == "All" or (is_empty and policy != "None"):
                await self.delete(job.name)
            elif expiry := _expiry(job, time.time() - (job.finished_at or time.time())):
                await self._patch(job, {"spec": expiry})

    async def _clean_up_resource(self, job: JobView) -> None:
        policy = job.record.clean_pod_policy
        # One that its controller has not finished would get new pods, and never expire.
        if not job.finished_at or policy == "All" or (policy != "None" and not self._kind.has_ttl):
            await self.delete(job.name)
        else:
            await self._delete_pods(even_finished=False)

    async def _delete_pods(self, *, even_finished: bool) -> None:
        for pod in await self.pods():
            if even_finished or not pod.has_ended:
                await self._change("delete", PODS, pod.name, None)

    async def _patch(self, job: JobView, body: Object) -> None:
        await self._change("patch", self._kind.resource, job.name, body)

    async def _change(self, verb: str, resource: Resource, name: str, body: Object | None) -> None:
        try:
            await self._api.call(verb, resource, self._namespace, name, body)
        except RefusedError as error:
            if error.status != 404:
                raise


def _expiry(job: JobView, finished_for: float) -> Object:
    """Only the first Job expires, and it takes the others with it."""
    record = job.record
    if job.role != record.roles[0].name or (record.ttl is None and record.clean_pod_policy == "None"):
        return {}
    return {"ttlSecondsAfterFinished": record.ttl or int(finished_for) + AFTER_VERDICT_SECONDS}
