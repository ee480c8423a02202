"""The Azure ML backend. A job is a command job, submitted with the SDK and followed over plain HTTP."""

import asyncio
import collections
import contextlib
import json
import threading
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob.backends import api
from airflow_provider_distjob.backends.azureml import diagnostics, job_file, logs, render, sdk, state, validation
from airflow_provider_distjob.backends.azureml.client import AzureSession, Json, Workspace
from airflow_provider_distjob.backends.azureml.cluster import ComputeCluster
from airflow_provider_distjob.backends.azureml.connection import read_connection
from airflow_provider_distjob.backends.azureml.process_layout import ProcessLayout
from airflow_provider_distjob.backends.azureml.render import AzureRequest
from airflow_provider_distjob.backends.http import without_queries
from airflow_provider_distjob.backends.log_chunks import LogChunk
from airflow_provider_distjob.backends.polling import Polling
from airflow_provider_distjob.exceptions import BackendError, DistJobError, InvalidJobError
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, name_stem, readable_refs, stem_of
from airflow_provider_distjob.spec.size import WorkerResources
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState, Stop

_REASON_SECONDS = 2
LATE_DETAILS_SECONDS = 30
"""How long to wait for the run history to catch up with a job that has ended."""

_CLUSTER_CACHE_SECONDS = 30
_POLLING = Polling(shortest=0.5, longest=15, share_of_age=1 / 40)


def create(conn_id: str | None, connection: Mapping[str, Any]) -> api.Backend:
    return AzureMLBackend(AzureSession(read_connection(conn_id, connection)))


class _AzureSnapshot(NamedTuple):
    status: BackendStatus
    job: Json = {}
    details: Json = {}
    log_urls: Mapping[str, Mapping[int, str]] = {}
    """The signed URL of each log, by replica and attempt. These are credentials, and must never be logged."""
    history_error: str = ""
    """Why the run history could not be read."""


class AzureMLBackend(api.Backend[AzureRequest]):
    name = "azureml"
    title = "Azure ML"
    # Azure starts the processes itself, in one of three ways.
    capabilities = frozenset({Capability.MASTER_ADDRESS, Capability.TF_CONFIG, Capability.LAUNCHER})
    sets_up_nodes = True
    runs_command_jobs = True
    ignore_files = (render.IGNORE_FILE,)
    enforces = frozenset(render.ENFORCED)
    reports_exits = False

    def __init__(self, session: AzureSession) -> None:
        self._session = session
        self._connection = session.connection
        self._workspace = Workspace(session, session.connection.place)
        self._began = time.monotonic()
        self._history: dict[str, state.WatchHistory] = collections.defaultdict(state.WatchHistory)
        self._snapshots: dict[str, _AzureSnapshot] = {}
        self._watched: set[str] = set()
        self._logs_wanted = False

    async def aclose(self) -> None:
        await self._session.client.close()

    async def check(self, spec: JobSpec, *, offline: bool = False) -> api.Placement:
        if spec.command_job:
            file = await asyncio.to_thread(job_file.read, spec, self._connection.compute, is_dry_run=offline)
            compute, nodes, notes, size_field = file.compute, file.nodes, file.notes, "resources.instance_count"
        else:
            compute = render.compute_of(spec, self._connection.compute)
            notes = await asyncio.to_thread(validation.check, spec, compute)
            nodes, size_field = ProcessLayout.of(spec).nodes, "num_nodes"
        placement = api.Placement(self._connection.place, notes)
        if offline:
            return placement
        await asyncio.to_thread(sdk.load)
        await self._workspace.record()
        if compute:
            cluster = ComputeCluster.of(await self._existing_compute(compute))
            if cluster and cluster.max_nodes < nodes:
                raise InvalidJobError(
                    f"The job has {nodes} nodes, but the cluster {compute} has at most {cluster.max_nodes}. "
                    f"Lower {size_field}, or raise the cluster's maximum."
                )
        return placement

    async def render(self, submission: api.Submission) -> AzureRequest:
        if submission.spec.command_job:
            return await asyncio.to_thread(job_file.build_request, submission, self._connection.compute)
        compute = render.compute_of(submission.spec, self._connection.compute)
        return await asyncio.to_thread(render.build_request, submission, compute)

    async def submit(self, request: AzureRequest) -> None:
        ref = request.submission.ref
        if not await self._is_submitted(ref):
            given_up = threading.Event()
            try:
                await asyncio.to_thread(sdk.submit, self._session, request, given_up)
            except DistJobError:
                # The job may exist anyway, if the response was lost or Azure refused the SDK's own retry.
                if not await self._is_submitted(ref):
                    raise
            finally:
                given_up.set()

    async def status(self, ref: JobRef) -> BackendStatus:
        return (await self._read(ref)).status

    async def watch(self, ref: JobRef) -> AsyncGenerator[BackendStatus]:
        self._watched.add(ref.submission)
        try:
            wait_until = None
            while True:
                snapshot = await self._read(ref, is_poll=True)
                if snapshot.status.state.is_finished and not _is_complete(snapshot):
                    wait_until = wait_until or time.monotonic() + LATE_DETAILS_SECONDS
                if wait_until is None or _is_complete(snapshot) or time.monotonic() > wait_until:
                    yield snapshot.status
                await asyncio.sleep(2 if wait_until else _POLLING.pause(self._began))
        finally:
            self._watched.discard(ref.submission)

    async def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        self._logs_wanted = True
        while True:
            snapshot = await self._latest(ref)
            urls, has_more = snapshot.log_urls.get(replica), False
            has_ended = snapshot.status.state.is_finished and (
                _is_complete(snapshot) or ref.submission not in self._watched
            )
            # The stream counts as open only once its file is listed, or the wait for it would look like a stall.
            if urls:
                try:
                    chunks, has_more = await logs.read_next(self._session, urls, cursor, has_ended=has_ended)
                except api.LogStoreError:
                    self._drop_if_final(ref, snapshot)  # The signed URLs in it may have expired.
                    raise
                for chunk in [LogChunk([], None), *chunks]:
                    cursor = chunk.cursor or cursor
                    yield chunk
            elif snapshot.history_error:
                self._drop_if_final(ref, snapshot)
                raise api.LogStoreError(
                    f"Azure's run history, which lists the logs, cannot be read. {snapshot.history_error}"
                )
            elif has_ended and snapshot.status.state is JobState.SUCCEEDED:
                self._drop_if_final(ref, snapshot)
                raise api.LogStoreError(f"Azure's run history lists no log of {replica}.")
            if not has_more:
                if has_ended:
                    return
                await asyncio.sleep(_POLLING.pause(self._began))

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        urls = (await self._latest(ref)).log_urls.get(replica)
        return await logs.read_tail(self._session, urls[max(urls)]) if urls else []

    async def cancel(self, ref: JobRef, stop: Stop) -> None:
        workspace = self._workspace_of(ref)
        # A stopped task's worker has only seconds left, so it waits longer only for a reason that changes the verdict.
        seconds = _REASON_SECONDS if stop.ending is JobState.CANCELLED else None
        with contextlib.suppress(TimeoutError):
            if not await asyncio.wait_for(self._store_reason_if_live(ref, stop), seconds):
                return
        try:
            await workspace.cancel(ref.submission)
        except BackendError:
            job = await workspace.job(ref.submission)
            if job and job["properties"].get("status") not in (*state.ENDED, "Finalizing", "CancelRequested"):
                raise

    async def _store_reason_if_live(self, ref: JobRef, stop: Stop) -> bool:
        history, snapshot = self._history[ref.submission], await self._read(ref)
        if snapshot.status.state.is_finished or snapshot.status.state is JobState.STOPPING:
            return False
        earlier = history.asked or state.stored_stop(snapshot.job, snapshot.details)
        if not earlier or earlier.limit == FAILOVER_LIMIT:
            history.asked = stop
            # If the tag cannot be stored, other watchers merely report the job as cancelled outside Airflow.
            with contextlib.suppress(BackendError, TimeoutError):
                await asyncio.wait_for(self._tag_with_stop(ref, snapshot.job, stop), 10)
        return True

    async def _tag_with_stop(self, ref: JobRef, job: Json, stop: Stop) -> None:
        short = json.dumps({**stop.to_dict(), "reason": stop.reason.partition("\n")[0][:140]})
        await self._workspace_of(ref).add_tags(job, {state.STOP_TAG: short})

    async def veto_resubmit(self, ref: JobRef, stop: Stop) -> None:
        snapshot = await self._read(ref)
        if snapshot.status.state is JobState.PREEMPTED and not state.stored_stop(snapshot.job, snapshot.details):
            await self._tag_with_stop(ref, snapshot.job, stop)

    async def resubmit_veto(self, ref: JobRef) -> Stop | None:
        snapshot = await self._read(ref)
        return state.stored_stop(snapshot.job, snapshot.details) if snapshot.job else None

    async def list_jobs(self, name: str | None = None, location: Mapping[str, str] | None = None) -> list[JobRef]:
        stems = {name_stem(name), stem_of(name)} - {""} if name else set()
        jobs = []
        for wanted in [f"{render.STEM_KEY}={stem}" for stem in stems] or [render.STEM_KEY]:
            jobs += [job async for job in self._workspace.jobs(wanted)]
        jobs.sort(key=lambda one: one["systemData"]["createdAt"], reverse=True)
        return readable_refs(jobs, state.saved_ref)

    async def describe(self) -> str:
        workspace, compute = await self._workspace.record(), self._connection.compute
        text = f"the Azure ML workspace {workspace['name']} in {workspace.get('location')}"
        if not compute or compute.lower() == "serverless":
            return f"{text}, where jobs are serverless by default"
        return f"{text}; {ComputeCluster.of(await self._existing_compute(compute)) or f'it has the compute {compute}'}"

    async def has_unrequested_gpus(self, spec: JobSpec) -> bool:
        return True  # A job has whole machines.

    async def diagnose(self) -> list[api.Finding]:
        return await diagnostics.diagnose(self._workspace)

    def worker_resources(self, spec: JobSpec) -> WorkerResources:
        if spec.command_job:
            return WorkerResources(place={"compute": job_file.compute_of(spec.command_job.document)})
        return WorkerResources(place={"compute": render.compute_of(spec, self._connection.compute)})

    async def capacity(self, need: WorkerResources) -> api.Capacity:
        if not (name := need.place.get("compute")):
            raise InvalidJobError("Azure does not say how much serverless capacity is free. Name a compute.")
        if (cluster := await self._scaling_cluster(name)).is_updating:
            raise api.TransientBackendError(f"The cluster {name} is being changed, and has no counts for now.")
        free = max(0, cluster.max_nodes - cluster.busy)
        return api.Capacity(free, f"{free} worker(s) fit, one on each node of any size: {cluster}.")

    async def cluster_size(self, name: str) -> api.ClusterSize:
        cluster = await self._scaling_cluster(name)
        return api.ClusterSize(
            cluster.scale["minNodeCount"], cluster.max_nodes, cluster.idle + cluster.busy, str(cluster)
        )

    async def set_cluster_size(self, name: str, min_nodes: int, max_nodes: int) -> None:
        # Send a patch. The SDK would send the whole cluster back, and lose some of its settings on the way.
        old = (await self._scaling_cluster(name)).scale
        if (scale := {**old, "minNodeCount": min_nodes, "maxNodeCount": max_nodes}) != old:
            await self._workspace.patch_compute(name, {"properties": {"properties": {"scaleSettings": scale}}})

    async def _scaling_cluster(self, name: str) -> ComputeCluster:
        if not (cluster := ComputeCluster.of(await self._existing_compute(name))):
            raise InvalidJobError(f"compute is {name!r}, which is no cluster that scales. Name an AmlCompute one.")
        return cluster

    def _workspace_of(self, ref: JobRef) -> Workspace:
        """The workspace that the job was submitted to. The connection may point to another one by now."""
        return Workspace(self._session, ref.location)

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
        """Reuse the watch's last snapshot if there is one, so that the logs of many replicas cost no extra requests."""
        last = self._snapshots.get(ref.submission)
        is_current = last and (last.status.state.is_finished or ref.submission in self._watched)
        return last if last and is_current else await self._read(ref, is_poll=True)

    def _drop_if_final(self, ref: JobRef, snapshot: _AzureSnapshot) -> None:
        """Drop the snapshot of a job that has ended, which no watch would refresh, so that the next read is new."""
        if snapshot.status.state.is_finished:
            self._snapshots.pop(ref.submission, None)

    async def _read(self, ref: JobRef, *, is_poll: bool = False) -> _AzureSnapshot:
        workspace, last = self._workspace_of(ref), self._snapshots.get(ref.submission)
        job = await workspace.job(ref.submission, is_poll=is_poll) or await _confirm_missing(workspace, ref.submission)
        if not job:
            self._snapshots[ref.submission] = snapshot = _AzureSnapshot(BackendStatus(state=JobState.MISSING))
            return snapshot
        azure_state, details, history_error = job["properties"].get("status"), last.details if last else {}, ""
        is_as_before = last and last.details and azure_state == last.job["properties"].get("status")
        has_changed = not is_as_before or azure_state in state.ENDED
        if has_changed or not is_poll or (self._logs_wanted and azure_state not in state.WAITING):
            try:
                details = await _run_details(workspace, job, is_poll=is_poll and azure_state not in state.ENDED)
            except BackendError as error:
                history_error = str(error)
        status = state.status_of(job, details, self._history[ref.submission], time.time())
        listed: dict[str, str] = details.get("logFiles") or {}
        with contextlib.suppress(BackendError):
            status = await self._with_details(workspace, job, status, listed)
        urls = state.shape_of(job).log_urls(listed)
        self._snapshots[ref.submission] = snapshot = _AzureSnapshot(status, job, details, urls, history_error)
        return snapshot

    async def _with_details(
        self, workspace: Workspace, job: Json, status: BackendStatus, listed: Mapping[str, str]
    ) -> BackendStatus:
        compute, more = (job["properties"].get("computeId") or "").rpartition("/")[2], ""
        if job["properties"].get("status") == "Queued" and compute:
            cluster = ComputeCluster.of(await workspace.compute(compute, _CLUSTER_CACHE_SECONDS))
            more = f"; {cluster}" if cluster else ""
        elif status.state is JobState.FAILED and not status.started_at:
            for url in [url for path, url in sorted(listed.items()) if "image_build_log" in path][-1:]:
                lines = b"".join((await logs.read_tail(self._session, url))[-20:]).decode(errors="replace")
                more = f"\nThe image's build ended with:\n{without_queries(lines)[-4000:].rstrip()}"
        return status.model_copy(update={"reason": status.reason + more})


async def _run_details(workspace: Workspace, job: Json, *, is_poll: bool) -> Json:
    """The run's details. Their ``logFiles`` need not list every rank, so the run's artifacts fill any gap."""
    details = await workspace.details(job["name"], is_poll=is_poll)
    listed = details.get("logFiles") or {}
    if not details or job["properties"].get("status") in state.WAITING or state.shape_of(job).has_every_log(listed):
        return details
    with contextlib.suppress(BackendError):
        listed = {**await workspace.user_logs(job, is_poll=is_poll), **listed}
    return {**details, "logFiles": listed}


async def _confirm_missing(workspace: Workspace, name: str) -> Json:
    """Confirm a 404 before believing it, because a task replaces a job that is missing."""
    await workspace.record()
    if (await workspace.details(name)).get("status") not in (None, *state.ENDED):
        raise api.TransientBackendError(
            f"Azure has no record of {name} just now, but its run history says that it is alive."
        )
    await asyncio.sleep(1)
    return await workspace.job(name)


def _is_complete(snapshot: _AzureSnapshot) -> bool:
    """Whether the run history has caught up with a job that has ended."""
    status = snapshot.status
    if status.state is JobState.MISSING:
        return True
    if status.state not in (JobState.SUCCEEDED, JobState.FAILED):
        has_logs = True
    elif status.started_at or status.state is JobState.SUCCEEDED:
        has_logs = state.shape_of(snapshot.job).has_every_log(snapshot.details.get("logFiles") or {}, servers=False)
    else:
        has_logs = bool(snapshot.details.get("logFiles"))
    return has_logs and snapshot.details.get("status") in state.ENDED
