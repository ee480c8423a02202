"""Shares one client per connection, and one set of informers per namespace, among all tasks in an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.informer import Informer
from airflow_provider_distjob.backends.kubernetes.client.rest import EVENTS, PODS, KubernetesClient, Object
from airflow_provider_distjob.backends.kubernetes.kinds import ResourceKind
from airflow_provider_distjob.backends.kubernetes.status.views import EventView, JobView, PodView

_WOKEN_AT_ONCE = 10
_CLUSTERS: dict[tuple[asyncio.AbstractEventLoop, str | None, str], SharedCluster] = {}


class CachedJob:
    """The cached objects of one job."""

    def __init__(self) -> None:
        self.informers: list[Informer[Any]] = []
        """Those that watch its objects."""
        self.jobs: dict[str, JobView] = {}
        """While the job is followed, this also keeps what was deleted to stop it, which holds the reason."""
        self.pods: dict[str, PodView] = {}
        """While the job is followed, this also keeps its deleted pods as they were last seen."""
        self.followers = 0
        self.changed = asyncio.Event()
        """This event is set at the next change, and then replaced by a new one."""

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class NamespaceCache:
    """Watches only one job's objects at first. Once a second job is followed, it watches all of ours."""

    def __init__(self, client: KubernetesClient, name: str, first: str) -> None:
        self._client, self._name = client, name
        self._only: str | None = first
        self._jobs: dict[str, CachedJob] = {}
        self._to_wake: list[CachedJob] = []
        self._owners: dict[str, str] = {}
        self._warnings: dict[str, dict[str, EventView]] = {}
        self._query = {"labelSelector": names.selector(first)}
        self._kinds: dict[str, Informer[JobView]] = {}
        self._pods = Informer(client, PODS, name, self._query, PodView.of, self._on_pod, self._wake_all)
        self._unlabelled_pods: Informer[PodView] | None = None
        self._events: Informer[EventView] | None = None

    def follow(self, submission: str, kind: ResourceKind) -> CachedJob:
        if self._only not in (None, submission):
            self._only, self._query = None, {"labelSelector": names.ALL_JOBS}
            for informer in self._informers:
                informer.change_query(self._query)
        if kind.name not in self._kinds:
            view = functools.partial(_view_as, kind)
            self._kinds[kind.name] = Informer(
                self._client, kind.resource, self._name, self._query, view, self._on_job, self._wake_all
            )
        cached = self._jobs.setdefault(submission, CachedJob())
        cached.informers = [self._kinds[kind.name], self._pods]
        if kind.has_unlabelled_pods:
            query = {"labelSelector": names.unlabelled_selector()}
            self._unlabelled_pods = self._unlabelled_pods or Informer(
                self._client, PODS, self._name, query, PodView.of, self._on_pod, self._wake_all
            )
            cached.informers.append(self._unlabelled_pods)
        cached.followers += 1
        return cached

    def unfollow(self, submission: str) -> None:
        cached = self._jobs[submission]
        cached.followers -= 1
        if not cached.followers:
            cached.pods = {uid: pod for uid, pod in cached.pods.items() if not pod.gone}
            cached.jobs = {uid: job for uid, job in cached.jobs.items() if uid in self._owners}
            self._forget_if_empty(submission)

    async def until_current(self, cached: CachedJob) -> None:
        """Wait for the first listing. Raises while an informer is broken, since the cache may then be stale."""
        while True:
            if error := next((informer.error for informer in cached.informers if informer.error), None):
                raise type(error)(str(error))
            if all(informer.listed for informer in cached.informers):
                return
            await cached.changed.wait()

    def warnings(self, uid: str) -> list[EventView]:
        """The warning events about an object, newest first. Events are watched only once this has been called."""
        if self._events is None:
            query = {"fieldSelector": "type=Warning"}
            self._events = Informer(
                self._client, EVENTS, self._name, query, EventView.of, self._on_event, self._wake_all
            )
        return sorted(self._warnings.get(uid, {}).values(), key=lambda event: event.time, reverse=True)

    @property
    def may_read_events(self) -> bool:
        return getattr(self._events and self._events.error, "status", None) != 403

    async def close(self) -> None:
        informers = (*self._informers, self._unlabelled_pods, self._events)
        await asyncio.gather(*(informer.close() for informer in informers if informer))

    @property
    def _informers(self) -> list[Informer[Any]]:
        return [*self._kinds.values(), self._pods]

    def _on_job(self, job: JobView, deleted: bool) -> None:
        # Skip a Job that a controller made, such as an MPI launcher. It can have the same labels as its pods.
        if not job.record_text:
            return
        cached = self._jobs.setdefault(job.submission, CachedJob())
        cached.jobs[job.uid] = dataclasses.replace(job, deleting=True) if deleted else job
        if deleted and not (job.stop_text and cached.followers):
            del cached.jobs[job.uid]
        self._record_change(job.uid, job.submission, deleted)

    def _on_pod(self, pod: PodView, deleted: bool) -> None:
        cached = self._jobs.setdefault(pod.submission, CachedJob())
        before = cached.pods.get(pod.uid)
        # Later updates move the deletion time. The first shows whether the pod was stopped or failed by itself.
        asked_at = before.delete_asked_at if before and before.delete_asked_at else pod.delete_asked_at
        if deleted or asked_at != pod.delete_asked_at:
            pod = dataclasses.replace(pod, gone=deleted, delete_asked_at=asked_at)
        cached.pods[pod.uid] = pod
        if deleted and not cached.followers:
            del cached.pods[pod.uid]
        self._record_change(pod.uid, pod.submission, deleted)

    def _on_event(self, event: EventView, deleted: bool) -> None:
        known = self._warnings.setdefault(event.about, {})
        known[event.uid] = event
        if deleted:
            del known[event.uid]
        if not known:
            del self._warnings[event.about]
        with contextlib.suppress(KeyError):
            self._jobs[self._owners[event.about]].wake()

    def _record_change(self, uid: str, submission: str, deleted: bool) -> None:
        self._owners[uid] = submission
        if deleted:
            del self._owners[uid]
        self._jobs[submission].wake()
        self._forget_if_empty(submission)

    def _forget_if_empty(self, submission: str) -> None:
        cached = self._jobs[submission]
        if not (cached.followers or cached.jobs or cached.pods):
            del self._jobs[submission]

    def _wake_all(self) -> None:
        """Wake the followers a few at a time, since thousands that wake together would hold up every other trigger."""
        was_waking, self._to_wake = bool(self._to_wake), [one for one in self._jobs.values() if one.followers]
        if not was_waking:
            self._wake_some()

    def _wake_some(self) -> None:
        for cached in self._to_wake[-_WOKEN_AT_ONCE:]:
            cached.wake()
        del self._to_wake[-_WOKEN_AT_ONCE:]
        if self._to_wake:
            asyncio.get_running_loop().call_soon(self._wake_some)


def _view_as(kind: ResourceKind, item: Object) -> JobView:
    """An object of another kind that shares the resource has no record here, and is left to that kind's informer."""
    view = kind.view(item)
    return view if kind.is_kind_of(item) else dataclasses.replace(view, record_text="")


class SharedCluster:
    def __init__(self, key: tuple[asyncio.AbstractEventLoop, str | None, str], extras: Mapping[str, Any]) -> None:
        self.client = KubernetesClient(key[1], extras)
        self._key = key
        self._users = 0
        self._namespaces: dict[str, NamespaceCache] = {}

    @classmethod
    def acquire(cls, conn_id: str | None, extras: Mapping[str, Any]) -> SharedCluster:
        key = (asyncio.get_running_loop(), conn_id, json.dumps(extras, sort_keys=True))
        cluster = _CLUSTERS.get(key) or _CLUSTERS.setdefault(key, cls(key, extras))
        cluster._users += 1
        return cluster

    def namespace(self, name: str, submission: str) -> NamespaceCache:
        if name not in self._namespaces:
            self._namespaces[name] = NamespaceCache(self.client, name, submission)
        return self._namespaces[name]

    async def release(self) -> None:
        self._users -= 1
        if not self._users:
            del _CLUSTERS[self._key]
            try:
                await asyncio.gather(*(namespace.close() for namespace in self._namespaces.values()))
            finally:
                await self.client.close()
