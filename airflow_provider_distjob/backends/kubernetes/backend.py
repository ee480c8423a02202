"""The Kubernetes backend."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from airflow.sdk import conf

from airflow_provider_distjob.backends import api
from airflow_provider_distjob.backends.capacity import requested_resources
from airflow_provider_distjob.backends.kubernetes import capacity, diagnostics, kinds, names, ray_cluster, validation
from airflow_provider_distjob.backends.kubernetes.client import companions, default_queue, logs, permissions, rest
from airflow_provider_distjob.backends.kubernetes.client.cache import CachedJob, NamespaceCache, SharedCluster
from airflow_provider_distjob.backends.kubernetes.client.creating import JobCreator
from airflow_provider_distjob.backends.kubernetes.client.login import read_extras
from airflow_provider_distjob.backends.kubernetes.client.objects import JobObjects, list_jobs
from airflow_provider_distjob.backends.kubernetes.client.resizing import ResizableJobObjects
from airflow_provider_distjob.backends.kubernetes.render import as_written, manifests, payload, pod
from airflow_provider_distjob.backends.kubernetes.status.job_status import depends_on_the_clock, status_of
from airflow_provider_distjob.backends.kubernetes.status.views import JobView, PodView
from airflow_provider_distjob.backends.log_chunks import LogChunk
from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, readable_refs
from airflow_provider_distjob.spec.size import ElasticState, WorkerResources
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

_CLOCK_SECONDS = 5
_KEPT_LINES = 30
_KEPT_LINE_BYTES = 500


def create(conn_id: str | None, extras: Mapping[str, Any]) -> api.Backend:
    settings = {"staging_root": conf.get("distjob", "staging_root", fallback=""), **read_extras(conn_id, extras)}
    return KubernetesBackend(conn_id, settings, conf.get("distjob", "kubernetes_kind", fallback=""))


class KubernetesBackend(api.Backend[api.Request]):
    name = "kubernetes"
    title = "Kubernetes"
    capabilities = frozenset(Capability)
    sets_up_nodes = True
    enforces = frozenset({"execution_timeout"})

    def __init__(self, conn_id: str | None, extras: Mapping[str, Any], default_kind: str) -> None:
        self._conn_id = conn_id
        self._extras = extras
        self._default_kind = default_kind
        self._followed: dict[str, tuple[NamespaceCache, CachedJob]] = {}
        self._deleted: dict[str, list[JobView]] = {}
        self._last_lines: dict[tuple[str, str], collections.deque[bytes]] = {}
        self._ended: set[str] = set()
        self._last_read: dict[str, list[PodView]] = {}

    @functools.cached_property
    def _cluster(self) -> SharedCluster:
        return SharedCluster.acquire(self._conn_id, self._extras)

    @property
    def _client(self) -> rest.KubernetesClient:
        return self._cluster.client

    async def aclose(self) -> None:
        for submission, (namespace, _) in self._followed.items():
            namespace.unfollow(submission)
        if "_cluster" in vars(self):
            await self._cluster.release()

    async def check(self, spec: JobSpec, *, offline: bool = False) -> api.Placement:
        namespace = spec.options.namespace or self._extras["namespace"]
        kind = kinds.chosen_for(spec, self._default_kind)
        notes = validation.check(spec, namespace, kind)
        location = {"namespace": namespace, "kind": kind.name}
        if offline:
            return api.Placement(location, notes)
        await permissions.check_installed(self._client, kind)
        is_gang, is_elastic = kind.needs_pod_group(spec), bool(spec.size)
        await permissions.check_permissions(self._client, namespace, kind, pod_group=is_gang, elastic=is_elastic)
        if is_gang and is_elastic and await permissions.lacking(self._client, namespace, {rest.POD_GROUPS: ["patch"]}):
            notes.append("The connection may not patch podgroups, so a resize will not change the size of the gang.")
        if kind is kinds.PLAIN and not spec.options.queue and (is_elastic or len(spec.roles) > 1):
            notes += filter(None, [await default_queue.warning(self._client, namespace)])
        items = [as_written.companion(one, namespace, is_dry_run=False) for one in spec.options.companions]
        per_run = as_written.naming_the_job(spec, kind) if items and isinstance(kind, kinds.ControllerKind) else []
        of_companions, existing = await companions.check(self._client, items, per_run)
        return api.Placement({**location, **of_companions}, notes + existing)

    def with_cluster_nodes(self, spec: JobSpec, definition: FrameworkDefinition) -> JobSpec:
        return ray_cluster.with_nodes(spec, definition, kinds.chosen_for(spec, self._default_kind))

    def longest_name(self, spec: JobSpec) -> int | None:
        kind = kinds.chosen_for(spec, self._default_kind)
        if spec.options.manifest and isinstance(kind, kinds.ControllerKind):
            return as_written.longest_name(spec, kind)
        return None

    async def address(self) -> str:
        return await self._client.address()

    async def render(self, submission: api.Submission) -> api.Request:
        submission = dataclasses.replace(submission, spec=self._with_gpu_resource(submission.spec))
        staging_root = str(self._extras.get("staging_root") or "")
        objects = await asyncio.to_thread(lambda: manifests.render(submission, payload.files(submission, staging_root)))
        checkpoint_dir = "none" if submission.spec.options.manifest else pod.checkpoint_dir(submission)
        return api.Request(submission, objects, str(submission.checkpoint_url or checkpoint_dir))

    async def submit(self, request: api.Request) -> None:
        await JobCreator(self._client, request).create_all()

    async def status(self, ref: JobRef) -> BackendStatus:
        # Read the pods first, so that the Job, read next, already shows why its controller deleted any of them.
        pods = {one.uid: one for one in await self._objects(ref).pods()}
        jobs = await self._objects(ref).jobs()
        namespace, cached = self._followed.get(ref.submission, (None, None))
        for seen in (cached or CachedJob()).pods.values():
            asked_at = seen.delete_asked_at or pods.get(seen.uid, seen).delete_asked_at
            pods[seen.uid] = dataclasses.replace(
                pods.get(seen.uid, seen), gone=seen.uid not in pods, delete_asked_at=asked_at
            )
        if not jobs:
            stopped = [job for job in cached.jobs.values() if job.stop_text] if cached else []
            jobs = [dataclasses.replace(job, deleting=True) for job in self._deleted.get(ref.submission, stopped)]
        status = status_of(jobs, list(pods.values()), namespace, time.time())
        if _may_hide_an_eviction(status, jobs) and (evictions := await self._objects(ref).evictions()):
            status = status_of(jobs, list(pods.values()), namespace, time.time(), evictions)
        if status.elastic and status.elastic.size.pending:
            elastic = await ResizableJobObjects(self._client, ref).with_controller_status(status.elastic, jobs[0])
            status = status.model_copy(update={"elastic": elastic})
        if cached:
            self._last_read[ref.submission] = list(pods.values())
        if status.state.is_finished and cached:
            self._ended.add(ref.submission)
            cached.wake()
        return status

    async def watch(self, ref: JobRef) -> AsyncGenerator[BackendStatus]:
        namespace, cached = self._follow(ref)
        confirmed = None
        while True:
            await namespace.until_current(cached)
            changed, jobs, pods = cached.changed, list(cached.jobs.values()), list(cached.pods.values())
            status = status_of(jobs, pods, namespace, time.time())
            if _has_surely_succeeded(status):
                self._ended.add(ref.submission)
                cached.wake()
                yield status
                return
            if not status.state.is_finished and not status.pending_outcome:
                yield status
            elif (ending := (changed, status.state, status.pending_outcome)) != confirmed:
                # The informers for Jobs and for pods can each lag, so confirm an ending with a direct read.
                confirmed = ending
                yield await self.status(ref)
            pause = _CLOCK_SECONDS if depends_on_the_clock(jobs, pods, status) else None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), pause)
            # Let changes accumulate: a large job changes one pod at a time, and each status goes through all pods.
            await asyncio.sleep(len(pods) / 2000)

    async def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        namespace, cached = self._follow(ref)

        async def next_pod(other_than: str | None) -> PodView | None:
            while True:
                await namespace.until_current(cached)
                changed = cached.changed
                newest = self._newest_pod(ref, cached.pods.values(), replica)
                if newest and newest.uid != other_than:
                    return newest
                is_over = all(job.finished_at or job.failure or job.deleting for job in cached.jobs.values())
                # A replica gets a second pod only if its queue suspends the job before the first has succeeded.
                if is_over or ref.submission in self._ended or (newest and newest.exit_code == 0):
                    return None
                await changed.wait()

        # A controller may delete the pod that failed, and then only what has been streamed can say why.
        kept = 0 if kinds.kind_of(ref) is kinds.PLAIN else _KEPT_LINES
        last_lines = self._last_lines.setdefault((ref.submission, replica), collections.deque(maxlen=kept))
        async with contextlib.aclosing(logs.follow(self._client, ref.location["namespace"], cursor, next_pod)) as log:
            async for chunk in log:
                last_lines += (line[:_KEPT_LINE_BYTES] for line in chunk.lines[-_KEPT_LINES:] if line != logs.DELETED)
                yield chunk

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        followed = self._followed.get(ref.submission)
        pods = followed[1].pods.values() if followed else await self._objects(ref).pods()
        newest = self._newest_pod(ref, pods, replica)
        lines = await logs.tail(self._client, ref.location["namespace"], newest) if newest and not newest.gone else []
        return lines or list(self._last_lines.get((ref.submission, replica), ()))

    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        if deleted := await self._objects(ref).stop(stop):
            self._deleted[ref.submission] = deleted

    async def veto_resubmit(self, ref: JobRef, stop: Stop) -> None:
        await self._objects(ref).veto_resubmit(stop)

    async def resubmit_veto(self, ref: JobRef) -> Stop | None:
        texts = [job.veto_text for job in await self._objects(ref).jobs() if job.veto_text]
        return Stop.from_dict(json.loads(texts[0])) if texts else None

    async def resize(self, ref: JobRef, size: ElasticState) -> None:
        if size.pending:
            self._follow(ref)  # Start the informers, whose events say why a new pod is pending.
        await ResizableJobObjects(self._client, ref).apply(size)

    def why_not_resizable(self, spec: JobSpec) -> str | None:
        kind = kinds.chosen_for(spec, self._default_kind)
        if not kind.resizes:
            return f"a {kind.name} cannot be resized"
        if spec.options.queue and not kind.is_volcano_gang(spec):
            return "Kueue admits it at one size"
        return "min_available lets it start without some of its pods" if spec.options.min_available else None

    def worker_resources(self, spec: JobSpec) -> WorkerResources:
        spec, role = self._with_gpu_resource(spec), spec.worker_role
        namespace = spec.options.namespace or self._extras["namespace"]
        own = capacity.need_of(pod.placement(spec, role), namespace, pod.gpu_resource(spec, role))
        return own.model_copy(update={"beside": requested_resources(spec).beside})

    async def capacity(self, need: WorkerResources) -> api.Capacity:
        return await capacity.read(self._client, need.place["namespace"], need)

    async def lacking_quota(self, spec: JobSpec) -> str | None:
        # A queue's job takes no quota until it is admitted, and the queue may preempt others to make room.
        if not spec.roles or spec.options.queue or spec.options.min_available:
            return None
        workers = spec.worker_role.replicas
        return await capacity.lacking_quota(self._client, self.worker_resources(spec), workers)

    async def release(self, ref: JobRef) -> None:
        await self._objects(ref).clean_up()
        await companions.Companions(self._client, ref).release()

    async def list_jobs(self, name: str | None = None, location: Mapping[str, str] | None = None) -> list[JobRef]:
        namespace = location["namespace"] if location else self._extras["namespace"]
        kind = kinds.BY_NAME[location.get("kind", kinds.PLAIN.name)] if location else kinds.PLAIN
        jobs = await list_jobs(self._client, kind, namespace, names.ALL_JOBS)
        if not location:
            for kind in kinds.OF_MANIFESTS:
                # A kind that is not installed, or that the connection may not list, has no job of ours.
                with contextlib.suppress(rest.RefusedError):
                    jobs += await list_jobs(self._client, kind, namespace, names.ALL_JOBS)
        jobs.sort(key=lambda job: job.created_at, reverse=True)
        # A cluster that serves a kind in two versions lists its jobs in both.
        return readable_refs({job.uid: job for job in jobs}.values(), lambda job: job.record.ref)

    async def diagnose(self) -> list[api.Finding]:
        return await diagnostics.diagnose(self._client, self._extras["namespace"], self._gpu_resource)

    async def describe(self) -> str:
        version = await self._client.request("get", "/version", "the version")
        await permissions.check_permissions(self._client, self._extras["namespace"])
        return f"Kubernetes {version['gitVersion']}, with the rights to run jobs in {self._extras['namespace']}"

    @property
    def _gpu_resource(self) -> str:
        return str(self._extras.get("gpu_resource") or names.NVIDIA_GPU)

    def _with_gpu_resource(self, spec: JobSpec) -> JobSpec:
        options = spec.options.model_copy(update={"gpu_resource": spec.options.gpu_resource or self._gpu_resource})
        return spec.model_copy(update={"options": options})

    def _newest_pod(self, ref: JobRef, pods: Iterable[PodView], replica: str) -> PodView | None:
        """The replica's latest pod, from the informer and the last direct read together. Either may be the newer."""
        known = [*pods, *self._last_read.get(ref.submission, ())]
        own = [one for one in known if one.replica == replica and one.has_output]
        return max(own, key=lambda one: (one.created_at, one.gone, one.exit is not None), default=None)

    def _follow(self, ref: JobRef) -> tuple[NamespaceCache, CachedJob]:
        if ref.submission not in self._followed:
            namespace = self._cluster.namespace(ref.location["namespace"], ref.submission)
            self._followed[ref.submission] = namespace, namespace.follow(ref.submission, kinds.kind_of(ref))
        return self._followed[ref.submission]

    def _objects(self, ref: JobRef) -> JobObjects:
        return JobObjects(self._client, ref)


def _may_hide_an_eviction(status: BackendStatus, jobs: list[JobView]) -> bool:
    is_unsuccessful = status.state in (JobState.FAILED, JobState.CANCELLED, JobState.STOPPING)
    return is_unsuccessful and bool(jobs) and not any(job.stop_text or job.deleting for job in jobs)


def _has_surely_succeeded(status: BackendStatus) -> bool:
    """True for a success that nothing can undo. It is not confirmed, since that makes the server scan every pod."""
    deciding = [replica for replica in status.replicas if replica.decides]
    return status.state is JobState.SUCCEEDED and all(one.exit_code == 0 and one.has_output for one in deciding)
