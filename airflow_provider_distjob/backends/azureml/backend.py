"""The Azure ML backend. A job is a command job, submitted with the SDK and followed over plain HTTP."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import threading
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob.backends.api import (
    Backend,
    Capacity,
    ClusterSize,
    LogStoreError,
    Placement,
    Submission,
    TransientBackendError,
)
from airflow_provider_distjob.backends.azureml import logs, render, sdk, state, validation
from airflow_provider_distjob.backends.azureml.client import AzureSession, Json, Workspace
from airflow_provider_distjob.backends.azureml.cluster import ComputeCluster
from airflow_provider_distjob.backends.azureml.connection import read_connection
from airflow_provider_distjob.backends.azureml.process_layout import ProcessLayout, attempt_of, log_key
from airflow_provider_distjob.backends.azureml.render import AzureRequest
from airflow_provider_distjob.backends.http import without_queries
from airflow_provider_distjob.backends.log_chunks import LogChunk
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.exceptions import BackendError, DistJobError, InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, name_stem, readable_refs, stem_of
from airflow_provider_distjob.spec.size import WorkerResources
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

_REASON_SECONDS = 2
LATE_DETAILS_SECONDS = 30
"""How long to wait for the run history to catch up with a job that has ended."""

_CLUSTER_NEWS_SECONDS = 30
_POLLING = Polling(shortest=0.5, longest=15, share_of_age=1 / 40)


def create(conn_id: str | None, connection: Mapping[str, Any]) -> AzureMLBackend:
    return AzureMLBackend(AzureSession(read_connection(conn_id, connection)))


class _AzureSnapshot(NamedTuple):
    status: BackendStatus
    job: Json = {}
    details: Json = {}
    log_urls: Mapping[str, Mapping[int, str]] = {}
    """By replica and attempt. They are credentials."""
    trouble: str = ""
    """Why the run history could not be read."""


class AzureMLBackend(Backend[AzureRequest]):
    name = "azureml"
    title = "Azure ML"
    # Azure starts the processes itself, in one of three ways.
    capabilities = frozenset({Capability.MASTER_ADDRESS, Capability.TF_CONFIG, Capability.LAUNCHER})
    enforces = frozenset(render.ENFORCED)
    reports_exits = False

    def __init__(self, access: AzureSession) -> None:
        self._access = access
        self._connection = access.connection
        self._workspace = Workspace(access, access.connection.place)
        self._began = time.monotonic()
        self._seen: dict[str, state.WatchHistory] = collections.defaultdict(state.WatchHistory)
        self._readings: dict[str, _AzureSnapshot] = {}
        self._watched: set[str] = set()
        self._logs_wanted = False

    async def aclose(self) -> None:
        await self._access.client.close()

    async def check(self, spec: JobSpec, *, offline: bool = False) -> Placement:
        compute = render.compute_of(spec, self._connection.compute)
        placement = Placement(self._connection.place, await asyncio.to_thread(validation.check, spec, compute))
        if offline:
            return placement
        await asyncio.to_thread(sdk.load)
        await self._workspace.itself()
        if compute:
            cluster, nodes = ComputeCluster.of(await self._existing_compute(compute)), ProcessLayout.of(spec).nodes
            if cluster and cluster.max_nodes < nodes:
                raise InvalidJobError(
                    f"The job has {nodes} nodes, but the cluster {compute} has at most {cluster.max_nodes}. "
                    "Lower num_nodes, or raise the cluster's maximum."
                )
        return placement

    async def render(self, submission: Submission) -> AzureRequest:
        compute = render.compute_of(submission.spec, self._connection.compute)
        return await asyncio.to_thread(render.build_request, submission, compute)

    async def submit(self, request: AzureRequest) -> None:
        ref = request.submission.ref
        if not await self._is_submitted(ref):
            given_up = threading.Event()
            try:
                await asyncio.to_thread(sdk.submit, self._access, request, given_up)
            except DistJobError:
                # The reply may have been lost, and Azure may refuse the SDK's own second try as a change.
                if not await self._is_submitted(ref):
                    raise
            finally:
                given_up.set()

    async def status(self, ref: JobRef) -> BackendStatus:
        return (await self._read(ref)).status

    async def watch(self, ref: JobRef) -> AsyncGenerator[BackendStatus]:
        self._watched.add(ref.submission)
        try:
            give_up = None
            while True:
                reading = await self._read(ref, is_poll=True)
                if reading.status.state.is_finished and not _is_complete(reading):
                    give_up = give_up or time.monotonic() + LATE_DETAILS_SECONDS
                if give_up is None or _is_complete(reading) or time.monotonic() > give_up:
                    yield reading.status
                await asyncio.sleep(2 if give_up else _POLLING.pause(self._began))
        finally:
            self._watched.discard(ref.submission)

    async def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        self._logs_wanted = True
        while True:
            reading = await self._latest(ref)
            urls, has_more = reading.log_urls.get(replica), False
            over = reading.status.state.is_finished and (_is_complete(reading) or ref.submission not in self._watched)
            # Until its file is listed the stream does not count as open, so that no stall is made of that.
            if urls:
                try:
                    chunks, has_more = await logs.read_on(self._access, urls, cursor, over=over)
                except LogStoreError:
                    self._forget_if_last(ref, reading)  # Its URLs may have expired.
                    raise
                for chunk in [LogChunk([], None), *chunks]:
                    cursor = chunk.cursor or cursor
                    yield chunk
            elif reading.trouble:
                self._forget_if_last(ref, reading)
                raise LogStoreError(f"Azure's run history, which lists the logs, cannot be read. {reading.trouble}")
            elif over and reading.status.state is JobState.SUCCEEDED:
                self._forget_if_last(ref, reading)
                raise LogStoreError(f"Azure's run history lists no log of {replica}.")
            if not has_more:
                if over:
                    return
                await asyncio.sleep(_POLLING.pause(self._began))

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        urls = (await self._latest(ref)).log_urls.get(replica)
        return await logs.read_tail(self._access, urls[max(urls)]) if urls else []

    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        workspace = self._workspace_of(ref)
        # A stopped task's worker has only seconds left. The reason can be spared unless it changes the verdict.
        seconds = _REASON_SECONDS if stop.ending is JobState.CANCELLED else None
        with contextlib.suppress(TimeoutError):
            if not await asyncio.wait_for(self._give_reason_if_live(ref, stop), seconds):
                return
        try:
            await workspace.cancel(ref.submission)
        except BackendError:
            job = await workspace.job(ref.submission)
            if job and job["properties"].get("status") not in (*state.ENDED, "Finalizing", "CancelRequested"):
                raise

    async def _give_reason_if_live(self, ref: JobRef, stop: Stop) -> bool:
        seen, reading = self._seen[ref.submission], await self._read(ref)
        if reading.status.state.is_finished or reading.status.state is JobState.STOPPING:
            return False
        if not seen.asked and not state.request_to_stop(reading.job, reading.details):
            seen.asked = stop
            # Without it, other watchers only take the job for cancelled outside Airflow.
            with contextlib.suppress(BackendError, TimeoutError):
                await asyncio.wait_for(self._tag_with_stop(ref, reading.job, stop), 10)
        return True

    async def _tag_with_stop(self, ref: JobRef, job: Json, stop: Stop) -> None:
        short = json.dumps({**stop.to_dict(), "reason": stop.reason.partition("\n")[0][:140]})
        await self._workspace_of(ref).add_tags(job, {state.STOP_TAG: short})

    async def veto_resubmit(self, ref: JobRef, stop: Stop) -> None:
        reading = await self._read(ref)
        if reading.status.state is JobState.PREEMPTED and not state.request_to_stop(reading.job, reading.details):
            await self._tag_with_stop(ref, reading.job, stop)

    async def resubmit_veto(self, ref: JobRef) -> Stop | None:
        reading = await self._read(ref)
        return state.request_to_stop(reading.job, reading.details) if reading.job else None

    async def list_jobs(self, name: str | None = None, location: Mapping[str, str] | None = None) -> list[JobRef]:
        stems = {name_stem(name), stem_of(name)} - {""} if name else set()
        jobs = []
        for wanted in [f"{render.STEM_KEY}={stem}" for stem in stems] or [render.STEM_KEY]:
            jobs += [job async for job in self._workspace.jobs(wanted)]
        jobs.sort(key=lambda one: one["systemData"]["createdAt"], reverse=True)
        return readable_refs(jobs, state.saved_ref)

    async def describe(self) -> str:
        workspace, compute = await self._workspace.itself(), self._connection.compute
        text = f"the Azure ML workspace {workspace['name']} in {workspace.get('location')}"
        if not compute or compute.lower() == "serverless":
            return f"{text}, where jobs are serverless by default"
        return f"{text}; {ComputeCluster.of(await self._existing_compute(compute)) or f'it has the compute {compute}'}"

    def worker_resources(self, spec: JobSpec) -> WorkerResources:
        return WorkerResources(place={"compute": render.compute_of(spec, self._connection.compute)})

    async def capacity(self, need: WorkerResources) -> Capacity:
        if not (name := need.place.get("compute")):
            raise InvalidJobError("Azure does not say how much serverless capacity is free. Name a compute.")
        if (cluster := await self._scaling_cluster(name)).is_updating:
            raise TransientBackendError(f"The cluster {name} is being changed, and has no counts for now.")
        free = max(0, cluster.max_nodes - cluster.busy)
        return Capacity(free, f"{free} worker(s) fit, one on each node of any size: {cluster}.")

    async def cluster_size(self, name: str) -> ClusterSize:
        cluster = await self._scaling_cluster(name)
        return ClusterSize(cluster.scale["minNodeCount"], cluster.max_nodes, cluster.idle + cluster.busy, str(cluster))

    async def set_cluster_size(self, name: str, min_nodes: int, max_nodes: int) -> None:
        # The SDK would send the whole cluster back, and lose some of its settings on the way.
        old = (await self._scaling_cluster(name)).scale
        if (scale := {**old, "minNodeCount": min_nodes, "maxNodeCount": max_nodes}) != old:
            await self._workspace.patch_compute(name, {"properties": {"properties": {"scaleSettings": scale}}})

    async def _scaling_cluster(self, name: str) -> ComputeCluster:
        if not (cluster := ComputeCluster.of(await self._existing_compute(name))):
            raise InvalidJobError(f"compute is {name!r}, which is no cluster that scales. Name an AmlCompute one.")
        return cluster

    def _workspace_of(self, ref: JobRef) -> Workspace:
        """The connection may have been pointed at another since."""
        return Workspace(self._access, ref.location)

    async def _existing_compute(self, name: str) -> Json:
        if not (record := await self._workspace.compute(name)):
            raise InvalidJobError(
                f"compute is {name!r}, but the workspace {self._connection.place['workspace_name']} has none of that "
                "name. Create it, or use serverless."
            )
        return record

    async def _is_submitted(self, ref: JobRef) -> bool:
        job = await self._workspace_of(ref).job(ref.submission)
        if job and (job["properties"].get("properties") or {}).get(render.NONCE_KEY) != ref.nonce:
            raise InvalidJobError(f"The workspace has a job {ref.submission} that is not this one. Clear the task.")
        return bool(job)

    async def _latest(self, ref: JobRef) -> _AzureSnapshot:
        """A watch's readings serve the logs of every replica."""
        last = self._readings.get(ref.submission)
        is_good = last and (last.status.state.is_finished or ref.submission in self._watched)
        return last if last and is_good else await self._read(ref, is_poll=True)

    def _forget_if_last(self, ref: JobRef, reading: _AzureSnapshot) -> None:
        """No watch will replace the reading of a job that has ended."""
        if reading.status.state.is_finished:
            self._readings.pop(ref.submission, None)

    async def _read(self, ref: JobRef, *, is_poll: bool = False) -> _AzureSnapshot:
        workspace, last = self._workspace_of(ref), self._readings.get(ref.submission)
        job = await workspace.job(ref.submission, is_poll=is_poll) or await _unless_gone(workspace, ref.submission)
        if not job:
            self._readings[ref.submission] = reading = _AzureSnapshot(BackendStatus(state=JobState.MISSING))
            return reading
        word, details, trouble = job["properties"].get("status"), last.details if last else {}, ""
        is_news = not last or not last.details or word != last.job["properties"].get("status") or word in state.ENDED
        if is_news or not is_poll or (self._logs_wanted and word not in state.WAITING):
            try:
                details = await workspace.details(ref.submission, is_poll=is_poll and word not in state.ENDED)
            except BackendError as error:
                trouble = str(error)
        status = state.status_of(job, details, self._seen[ref.submission], time.time())
        listed: dict[str, str] = details.get("logFiles") or {}
        with contextlib.suppress(BackendError):
            status = await self._explained(workspace, job, status, listed)
        by_key: dict[str | None, dict[int, str]] = collections.defaultdict(dict)
        for path in (path for path in listed if path.startswith("user_logs/")):
            by_key[log_key(path)][attempt_of(path)] = listed[path]
        urls = {replica.name: by_key[key] for key, replica in state.shape_of(job).replicas() if key in by_key}
        self._readings[ref.submission] = reading = _AzureSnapshot(status, job, details, urls, trouble)
        return reading

    async def _explained(
        self, workspace: Workspace, job: Json, status: BackendStatus, listed: Mapping[str, str]
    ) -> BackendStatus:
        compute, more = (job["properties"].get("computeId") or "").rpartition("/")[2], ""
        if job["properties"].get("status") == "Queued" and compute:
            cluster = ComputeCluster.of(await workspace.compute(compute, _CLUSTER_NEWS_SECONDS))
            more = f"; {cluster}" if cluster else ""
        elif status.state is JobState.FAILED and not status.started_at:
            for url in [url for path, url in sorted(listed.items()) if "image_build_log" in path][-1:]:
                lines = b"".join((await logs.read_tail(self._access, url))[-20:]).decode(errors="replace")
                more = f"\nThe image's build ended with:\n{without_queries(lines)[-4000:].rstrip()}"
        return status.model_copy(update={"reason": status.reason + more})


async def _unless_gone(workspace: Workspace, name: str) -> Json:
    """A job that counts as gone is replaced, so one 404 is not enough."""
    await workspace.itself()
    if (await workspace.details(name)).get("status") not in (None, *state.ENDED):
        raise TransientBackendError(
            f"Azure has no record of {name} just now, but its run history says that it is alive."
        )
    await asyncio.sleep(1)
    return await workspace.job(name)


def _is_complete(reading: _AzureSnapshot) -> bool:
    """Whether the run history has caught up with a job that has ended."""
    status = reading.status
    if status.state is JobState.MISSING:
        return True
    if status.state not in (JobState.SUCCEEDED, JobState.FAILED):
        has_logs = True
    elif status.started_at or status.state is JobState.SUCCEEDED:
        newest = max(map(max, reading.log_urls.values()), default=0)
        has_logs = all(newest in reading.log_urls.get(one.name, {}) for one in status.replicas if one.decides)
    else:
        has_logs = bool(reading.details.get("logFiles"))
    return has_logs and reading.details.get("status") in state.ENDED
