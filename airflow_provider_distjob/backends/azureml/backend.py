"""The Azure ML backend. A job is a command job, submitted with the SDK and followed over plain HTTP."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob.backends.azureml import logs, render, sdk, state, support
from airflow_provider_distjob.backends.azureml.api import Access, Json, Workspace
from airflow_provider_distjob.backends.azureml.cluster import Cluster
from airflow_provider_distjob.backends.azureml.connection import read_connection
from airflow_provider_distjob.backends.azureml.shape import Shape, log_key
from airflow_provider_distjob.backends.base import Backend, LogChunk, LogStoreError, Submission
from airflow_provider_distjob.backends.http import without_queries
from airflow_provider_distjob.exceptions import BackendError, DistJobError, InvalidJobError
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef, answers_to, name_stem, stem_of
from airflow_provider_distjob.spec.status import JobState, JobStatus

LATE_DETAILS_SECONDS = 30
"""How long to wait for the run history to catch up with a job that has ended."""

_CLUSTER_NEWS_SECONDS = 30


def create(conn_id: str | None, connection: Mapping[str, Any]) -> AzureMLBackend:
    return AzureMLBackend(Access(read_connection(conn_id, connection)))


class _Reading(NamedTuple):
    status: JobStatus
    job: Json = {}
    details: Json = {}
    log_urls: Mapping[str, str] = {}
    """By replica. They are credentials."""
    trouble: str = ""
    """Why the run history could not be read."""


class AzureMLBackend(Backend):
    name = "azureml"
    enforces = frozenset(render.ENFORCED)
    reports_exits = False

    def __init__(self, access: Access) -> None:
        self._access = access
        self._connection = access.connection
        self._workspace = Workspace(access, access.connection.place)
        self._began = time.monotonic()
        self._seen: dict[str, state.Seen] = collections.defaultdict(state.Seen)
        self._readings: dict[str, _Reading] = {}
        self._watched: set[str] = set()
        self._logs_wanted = False

    async def aclose(self) -> None:
        await self._access.client.close()

    async def check(self, spec: JobSpec) -> list[str]:
        compute = render.compute_of(spec, self._connection.compute)
        notes = await asyncio.to_thread(support.check, spec, compute)
        await asyncio.to_thread(sdk.load)
        await self._workspace.itself()
        if compute:
            cluster, nodes = Cluster.of(await self._existing_compute(compute)), Shape.of(spec).nodes
            if cluster and cluster.most < nodes:
                raise InvalidJobError(
                    f"The job has {nodes} nodes, but the cluster {compute} has at most {cluster.most}. "
                    "Lower num_nodes, or raise the cluster's maximum."
                )
        return notes

    async def locate(self, spec: JobSpec) -> dict[str, str]:
        return self._connection.place

    async def submit(self, submission: Submission) -> str:
        ref = submission.ref
        if not await self._is_submitted(ref):
            compute = render.compute_of(submission.spec, self._connection.compute)
            try:
                await asyncio.to_thread(sdk.submit, self._access, submission, compute)
            except DistJobError:
                # The reply may have been lost, and Azure may refuse the SDK's own second try as a change.
                if not await self._is_submitted(ref):
                    raise
        return render.checkpoint_dir(submission)

    async def status(self, ref: JobRef) -> JobStatus:
        return (await self._read(ref)).status

    async def watch(self, ref: JobRef) -> AsyncGenerator[JobStatus]:
        self._watched.add(ref.submission)
        try:
            give_up = None
            while True:
                reading = await self._read(ref, is_poll=True)
                if reading.status.state.is_finished and not _is_complete(reading):
                    give_up = give_up or time.monotonic() + LATE_DETAILS_SECONDS
                if give_up is None or _is_complete(reading) or time.monotonic() > give_up:
                    yield reading.status
                await asyncio.sleep(2 if give_up else self._pause())
        finally:
            self._watched.discard(ref.submission)

    async def logs(self, ref: JobRef, replica: str, cursor: str | None) -> AsyncGenerator[LogChunk]:
        self._logs_wanted = True
        while True:
            reading = await self._latest(ref)
            url, has_more = reading.log_urls.get(replica), False
            over = reading.status.state.is_finished and (url is not None or ref.submission not in self._watched)
            # Until its file is listed the stream does not count as open, so that no stall is made of that.
            if url:
                try:
                    chunks, has_more = await logs.read_on(self._access, url, cursor, over=over)
                except LogStoreError:
                    self._forget_if_last(ref, reading)  # Its URLs may have expired.
                    raise
                for chunk in [LogChunk([], None), *chunks]:
                    cursor = chunk.cursor or cursor
                    yield chunk
            elif reading.trouble:
                self._forget_if_last(ref, reading)
                raise LogStoreError(f"Azure's run history, which lists the logs, cannot be read. {reading.trouble}")
            if not has_more:
                if over:
                    return
                await asyncio.sleep(self._pause())

    async def tail(self, ref: JobRef, replica: str) -> list[bytes]:
        url = (await self._latest(ref)).log_urls.get(replica)
        return await logs.read_tail(self._access, url) if url else []

    async def cancel(
        self, ref: JobRef, reason: str, ending: JobState = JobState.CANCELLED, limit: str | None = None
    ) -> None:
        workspace, seen, reading = self._workspace_of(ref), self._seen[ref.submission], await self._read(ref)
        if reading.status.state.is_finished or reading.status.state is JobState.STOPPING:
            return
        if not seen.asked and not state.request_to_stop(reading.job, reading.details):
            seen.asked = {"ending": ending, "reason": reason, "limit": limit}
            short = json.dumps({**seen.asked, "reason": reason.partition("\n")[0][:140]})
            # Without it, other watchers only take the job for cancelled outside Airflow.
            with contextlib.suppress(BackendError, TimeoutError):
                await asyncio.wait_for(workspace.add_tags(reading.job, {state.STOP_TAG: short}), 10)
        try:
            await workspace.cancel(ref.submission)
        except BackendError:
            job = await workspace.job(ref.submission)
            if job and job["properties"].get("status") not in (*state.ENDED, "Finalizing", "CancelRequested"):
                raise

    async def find(self, name: str) -> list[JobRef]:
        jobs = []
        for stem in {name_stem(name), stem_of(name)} - {""}:
            jobs += [job async for job in self._workspace.jobs(f"{render.STEM_KEY}={stem}")]
        newest: dict[str, JobRef] = {}
        for job in sorted(jobs, key=lambda one: one["systemData"]["createdAt"], reverse=True):
            if (ref := state.saved_ref(job)) and answers_to(ref, name):
                newest.setdefault(ref.name, ref)
        return list(newest.values())

    async def describe(self) -> str:
        workspace, compute = await self._workspace.itself(), self._connection.compute
        text = f"the Azure ML workspace {workspace['name']} in {workspace.get('location')}"
        if not compute or compute.lower() == "serverless":
            return f"{text}, where jobs are serverless by default"
        return f"{text}; {Cluster.of(await self._existing_compute(compute)) or f'it has the compute {compute}'}"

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

    async def _latest(self, ref: JobRef) -> _Reading:
        """A watch's readings serve the logs of every replica."""
        last = self._readings.get(ref.submission)
        is_good = last and (last.status.state.is_finished or ref.submission in self._watched)
        return last if last and is_good else await self._read(ref, is_poll=True)

    def _forget_if_last(self, ref: JobRef, reading: _Reading) -> None:
        """No watch will replace the reading of a job that has ended."""
        if reading.status.state.is_finished:
            self._readings.pop(ref.submission, None)

    async def _read(self, ref: JobRef, *, is_poll: bool = False) -> _Reading:
        workspace, last = self._workspace_of(ref), self._readings.get(ref.submission)
        job = await workspace.job(ref.submission, is_poll=is_poll)
        if not job:
            self._readings[ref.submission] = reading = _Reading(JobStatus(state=JobState.MISSING))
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
        by_key = {log_key(path): url for path, url in listed.items() if path.startswith("user_logs/")}
        urls = {replica.name: by_key[key] for key, replica in state.shape_of(job).replicas() if key in by_key}
        self._readings[ref.submission] = reading = _Reading(status, job, details, urls, trouble)
        return reading

    async def _explained(
        self, workspace: Workspace, job: Json, status: JobStatus, listed: Mapping[str, str]
    ) -> JobStatus:
        compute, more = (job["properties"].get("computeId") or "").rpartition("/")[2], ""
        if job["properties"].get("status") == "Queued" and compute:
            cluster = Cluster.of(await workspace.compute(compute, _CLUSTER_NEWS_SECONDS))
            more = f"; {cluster}" if cluster else ""
        elif status.state is JobState.FAILED and not status.started_at:
            for url in [url for path, url in sorted(listed.items()) if "image_build_log" in path][-1:]:
                lines = b"".join((await logs.read_tail(self._access, url))[-20:]).decode(errors="replace")
                more = f"\nThe image's build ended with:\n{without_queries(lines)[-4000:].rstrip()}"
        return status.model_copy(update={"reason": status.reason + more})

    def _pause(self) -> float:
        """A short job is looked at often, a long one four times a minute."""
        return min(15, max(0.5, (time.monotonic() - self._began) / 40))


def _is_complete(reading: _Reading) -> bool:
    """Whether the run history has caught up with a job that has ended."""
    status = reading.status
    if status.state is JobState.MISSING:
        return True
    if status.state not in (JobState.SUCCEEDED, JobState.FAILED):
        has_logs = True
    elif status.started_at or status.state is JobState.SUCCEEDED:
        has_logs = all(replica.name in reading.log_urls for replica in status.replicas if replica.decides)
    else:
        has_logs = bool(reading.details.get("logFiles"))
    return has_logs and reading.details.get("status") in state.ENDED
