"""The Kubernetes backend."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from airflow_provider_distjob.backends.base import Backend, LogChunk, PassingError, Submission
from airflow_provider_distjob.backends.kubernetes import logs, names, payload, pod, render, support
from airflow_provider_distjob.backends.kubernetes.api import BY_KIND, JOBS, PODS, Api, Object, RefusedError, Resource
from airflow_provider_distjob.backends.kubernetes.login import read_extras
from airflow_provider_distjob.backends.kubernetes.shared import Cluster, Namespace, Tracked
from airflow_provider_distjob.backends.kubernetes.state import status_of
from airflow_provider_distjob.backends.kubernetes.views import JobView, PodView, Stop
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, answers_to
from airflow_provider_distjob.spec.status import JobState, JobStatus

AFTER_VERDICT_SECONDS = 60 * 60
"""How long a judged job stays: for a retry whose worker died a moment too early, and for a look at its pods."""

_CLOCK_SECONDS = 5
_IN_BACKGROUND = {"propagationPolicy": "Background"}


def create(conn_id: str | None, extras: Mapping[str, Any]) -> KubernetesBackend:
    return KubernetesBackend(conn_id, read_extras(conn_id, extras))


class KubernetesBackend(Backend):
    name = "kubernetes"
    enforces = frozenset({"execution_timeout"})

    def __init__(self, conn_id: str | None, extras: Mapping[str, Any]) -> None:
        self._conn_id = conn_id
        self._extras = extras
        self._followed: dict[str, tuple[Namespace, Tracked]] = {}
        self._deleted: dict[str, Stop] = {}
        self._ended: set[str] = set()
        self._last_read: dict[str, list[PodView]] = {}

    @functools.cached_property
    def _cluster(self) -> Cluster:
        return Cluster.acquire(self._conn_id, self._extras)

    @property
    def _api(self) -> Api:
        return self._cluster.api

    async def aclose(self) -> None:
        for submission, (namespace, _) in self._followed.items():
            namespace.unfollow(submission)
        if "_cluster" in vars(self):
            await self._cluster.release()

    async def check(self, spec: JobSpec) -> list[str]:
        namespace = (await self.locate(spec))["namespace"]
        notes = support.check(spec, namespace)
        await support.check_rights(self._api, namespace, volcano=spec.options.scheduler_name == render.VOLCANO)
        return notes

    async def locate(self, spec: JobSpec) -> dict[str, str]:
        return {"namespace": spec.options.namespace or self._extras["namespace"]}

    async def submit(self, submission: Submission) -> str:
        ref = submission.ref
        lead, *others = await asyncio.to_thread(lambda: render.render(submission, payload.files(submission)))
        lead_name = lead["metadata"]["name"]
        created = await self._create(submission, lead)
        uids = (
            [created["metadata"]["uid"]] if created else [j.uid for j in await self._jobs(ref) if j.name == lead_name]
        )
        if not uids:
            raise PassingError(f"The Job {lead_name} was deleted while it was being submitted.")
        try:
            for item in others:
                await self._create(submission, render.owned_by(item, lead_name, uids[0]))
        except (InvalidJobError, RefusedError):
            # Its pods would hold their machines and never start.
            await self._change("delete", JOBS, ref, lead_name, _IN_BACKGROUND)
            raise
        return pod.checkpoint_dir(submission)

    async def status(self, ref: JobRef) -> JobStatus:
        # Pods first, so that whatever made the Job controller delete one is on the Job by the time that is read.
        pods = {one.uid: one for one in await self._pods(ref)}
        jobs = await self._jobs(ref)
        namespace, tracked = self._followed.get(ref.submission, (None, None))
        for seen in tracked.pods.values() if tracked else ():
            asked_at = seen.delete_asked_at or pods.get(seen.uid, seen).delete_asked_at
            pods[seen.uid] = dataclasses.replace(
                pods.get(seen.uid, seen), gone=seen.uid not in pods, delete_asked_at=asked_at
            )
        status = status_of(jobs, list(pods.values()), namespace, time.time())
        if status.state is JobState.MISSING and (stop := self._deleted.get(ref.submission)):
            status = JobStatus(state=stop.ending, reason=stop.reason, limit=stop.limit)
        if tracked:
            self._last_read[ref.submission] = list(pods.values())
        if status.state.is_finished and tracked:
            self._ended.add(ref.submission)
            tracked.wake()
        return status

    async def watch(self, ref: JobRef) -> AsyncGenerator[JobStatus]:
        namespace, tracked = self._follow(ref)
        confirmed = None
        while True:
            await namespace.until_current(tracked)
            changed, pods = tracked.changed, list(tracked.pods.values())
            status = status_of(list(tracked.jobs.values()), pods, namespace, time.time())
            # The watches of Jobs and of pods can each lag, so ask before anything rests on them.
            if (status.state.is_finished or status.bound_to) and confirmed != (changed, status.state, status.bound_to):
                confirmed = (changed, status.state, status.bound_to)
                yield await self.status(ref)
            elif not status.state.is_finished and not status.bound_to:
                yield status
            # A pod that is ending can become overdue with no change to any object.
            is_ending = any(not one.has_ended and (one.exit or one.delete_due_at) for one in pods)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _CLOCK_SECONDS if is_ending else None)
            # A large job changes a pod at a time, and each look at it costs as much as all its pods.
            await asyncio.sleep(len(pods) / 2000)

    def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        namespace, tracked = self._follow(ref)

        async def next_pod(other_than: str | None) -> PodView | None:
            while True:
                await namespace.until_current(tracked)
                changed = tracked.changed
                newest = self._newest_pod(ref, tracked.pods.values(), replica)
                if newest and newest.uid != other_than:
                    return newest
                is_over = all(job.finished_at or job.failure for job in tracked.jobs.values())
                # A replica gets another pod only if its queue takes the job back before it has succeeded.
                if is_over or ref.submission in self._ended or (newest and newest.exit_code == 0):
                    return None
                await changed.wait()

        return logs.follow(self._api, ref.location["namespace"], cursor, next_pod)

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        followed = self._followed.get(ref.submission)
        pods = followed[1].pods.values() if followed else await self._pods(ref)
        newest = self._newest_pod(ref, pods, replica)
        return await logs.tail(self._api, ref.location["namespace"], newest) if newest and not newest.gone else []

    async def cancel(
        self, ref: JobRef, reason: str, ending: JobState = JobState.CANCELLED, limit: str | None = None
    ) -> None:
        stop, jobs = Stop(ending=ending, reason=reason, limit=limit), await self._jobs(ref)
        for job in jobs:
            # A Job that has failed needs no stopping, but would not remember that a lost node was the cause.
            if job.finished_at or job.stop_text or (job.failure and ending is not JobState.PREEMPTED):
                continue
            if job.suspended:
                # Its deadline does not count down, and its queue could still admit it.
                self._deleted[ref.submission] = stop
                await self._change("delete", JOBS, ref, job.name, _IN_BACKGROUND)
                continue
            # A deadline that has passed stops the pods gracefully, and leaves the Job to say why.
            spec = {"activeDeadlineSeconds": 1, **_expiry(job, 0)}
            note = {"annotations": {names.STOP_ANNOTATION: json.dumps(stop.to_dict())}}
            await self._change("patch", JOBS, ref, job.name, {"metadata": note, "spec": spec})
        for orphan in () if jobs else await self._pods(ref):
            await self._change("delete", PODS, ref, orphan.name, None)

    async def release(self, ref: JobRef) -> None:
        jobs = await self._jobs(ref)
        if not all(job.finished_at or job.failure or job.stop_text for job in jobs):
            # The work is done, and a sidecar runs on.
            await self.cancel(ref, "", JobState.SUCCEEDED)
        for job in jobs:
            stop, policy = job.stop, job.record.clean_pod_policy
            # Stopping deletes the pods, which leaves nothing to look at. A sensor may ask after a preempted one.
            is_empty = stop is not None and stop.ending not in (JobState.PREEMPTED, JobState.SUCCEEDED)
            if policy == "All" or (is_empty and policy != "None"):
                await self._change("delete", JOBS, ref, job.name, _IN_BACKGROUND)
            elif expiry := _expiry(job, time.time() - (job.finished_at or time.time())):
                await self._change("patch", JOBS, ref, job.name, {"spec": expiry})

    async def find(self, name: str) -> list[JobRef]:
        items = await self._list(JOBS, self._extras["namespace"], names.ALL_JOBS)
        jobs = sorted(map(JobView.of, items), key=lambda job: job.created_at, reverse=True)
        newest: dict[str, JobRef] = {}
        for ref in (job.record.ref for job in jobs):
            if answers_to(ref, name):
                newest.setdefault(ref.name, ref)
        return list(newest.values())

    async def describe(self) -> str:
        version = await self._api.request("get", "/version", "the version")
        await support.check_rights(self._api, self._extras["namespace"])
        return f"Kubernetes {version['gitVersion']}, with the rights to run jobs in {self._extras['namespace']}"

    def _newest_pod(self, ref: JobRef, pods: Iterable[PodView], replica: str) -> PodView | None:
        """The watch may lag behind the last direct read, or be ahead of it."""
        known = [*pods, *self._last_read.get(ref.submission, ())]
        own = [one for one in known if one.replica == replica and one.has_output]
        return max(own, key=lambda one: (one.created_at, one.gone, one.exit is not None), default=None)

    def _follow(self, ref: JobRef) -> tuple[Namespace, Tracked]:
        if ref.submission not in self._followed:
            namespace = self._cluster.namespace(ref.location["namespace"], ref.submission)
            self._followed[ref.submission] = namespace, namespace.follow(ref.submission)
        return self._followed[ref.submission]

    async def _jobs(self, ref: JobRef) -> list[JobView]:
        return [*map(JobView.of, await self._list(JOBS, ref.location["namespace"], names.selector(ref.submission)))]

    async def _pods(self, ref: JobRef) -> list[PodView]:
        return [*map(PodView.of, await self._list(PODS, ref.location["namespace"], names.selector(ref.submission)))]

    async def _list(self, resource: Resource, namespace: str, selector: str) -> list[Object]:
        return [
            item
            async for page in self._api.pages(resource, namespace, labelSelector=selector)
            for item in page["items"]
        ]

    async def _create(self, submission: Submission, item: Object) -> Object | None:
        """None if it exists already."""
        resource, namespace = BY_KIND[item["kind"]], item["metadata"]["namespace"]
        try:
            return await self._api.call("create", resource, namespace, body=item, fieldValidation="Strict")
        except BackendError as error:
            status, text = getattr(error, "status", None), str(error)
            # An admission webhook may quote what it was sent.
            for secret in filter(None, submission.secrets.values()):
                text = text.replace(base64.b64encode(secret.encode()).decode(), "***").replace(secret, "***")
            if status == 409:
                return None
            if status == 404 and resource.group == "scheduling.volcano.sh":
                text = "scheduler_name is 'volcano', but Volcano is not installed on this cluster."
            raise (InvalidJobError if status in (400, 404, 413, 422) else type(error))(text) from None

    async def _change(self, verb: str, resource: Resource, ref: JobRef, name: str, body: Object | None) -> None:
        try:
            await self._api.call(verb, resource, ref.location["namespace"], name, body)
        except RefusedError as error:
            if error.status != 404:
                raise


def _expiry(job: JobView, finished_for: float) -> Object:
    return {} if job.record.keeps_ttl else {"ttlSecondsAfterFinished": int(finished_for) + AFTER_VERDICT_SECONDS}
