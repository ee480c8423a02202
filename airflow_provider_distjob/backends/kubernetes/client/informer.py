"""Keeps a local copy of one kind of object up to date, with one list request followed by a watch."""

import asyncio
import contextvars
import json
import random
import time
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.kubernetes.client.rest import KubernetesClient, Object, RefusedError, Resource
from airflow_provider_distjob.backends.kubernetes.status.views import EventView, JobView, PodView
from airflow_provider_distjob.backends.retry import MAX_WAIT_SECONDS, Backoff
from airflow_provider_distjob.exceptions import BackendError

_WATCH_SECONDS = (600, 1200)


_View = TypeVar("_View", bound=JobView | PodView | EventView)


class Informer(Generic[_View]):
    """An informer serves many tasks, so it logs nothing. Each task reads ``error`` and logs that itself."""

    def __init__(
        self,
        client: KubernetesClient,
        resource: Resource,
        namespace: str,
        query: Mapping[str, str],
        view: Callable[[Object], _View],
        on_change: Callable[[_View, bool], None],
        on_health: Callable[[], None],
    ) -> None:
        self.listed = False
        self.error: BackendError | None = None
        self._client, self._resource, self._namespace, self._query = client, resource, namespace, query
        self._view, self._on_change, self._on_health = view, on_change, on_health
        self._items: dict[str, _View] = {}
        self._version: str | None = None
        self._task = self._start()

    def change_query(self, query: Mapping[str, str]) -> None:
        self._task.cancel()
        self._query, self._version, self.listed = query, None, False
        self._task = self._start()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)

    def _start(self) -> asyncio.Task[None]:
        # Use an empty context. Otherwise the task would inherit the logging context of whichever trigger came first.
        return asyncio.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except Exception as error:
                # List again if the server has dropped the changes since our version, or was restored to an older one.
                is_gone = isinstance(error, RefusedError) and error.status == 410
                if is_gone or not isinstance(error, BackendError) or "Too large resource version" in str(error):
                    self._version = None
                if not is_gone:
                    self._set_error(error if isinstance(error, BackendError) else TransientBackendError(repr(error)))
            if time.monotonic() - began > MAX_WAIT_SECONDS:
                backoff.reset()
            await backoff.wait()

    async def _list(self) -> None:
        stale, version = set(self._items), None
        async for page in self._client.pages(self._resource, self._namespace, **self._query):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"]:
                stale.discard(self._store(item, deleted=False))
        for uid in stale:
            self._on_change(self._items.pop(uid), True)
        self._version, self.listed = version, True
        self._on_health()

    async def _watch(self) -> None:
        seconds = random.randint(*_WATCH_SECONDS)
        query = {
            **self._query,
            "watch": "true",
            "resourceVersion": self._version or "",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        async with self._client.stream("watch", self._resource, self._namespace, "", query, seconds + 30) as reply:
            self._set_error(None)
            rest = b""
            async for data in reply.content.iter_chunked(256 * 1024):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    self._apply(json.loads(line))
                await asyncio.sleep(0)

    def _apply(self, change: Object) -> None:
        item = change["object"]
        if change["type"] == "ERROR":
            raise RefusedError(f"The watch of {self._resource} broke: {item.get('message')}", item.get("code", 0))
        if change["type"] != "BOOKMARK":
            self._store(item, deleted=change["type"] == "DELETED")
        self._version = item["metadata"]["resourceVersion"]

    def _store(self, item: Object, *, deleted: bool) -> str:
        view = self._view(item)
        if deleted:
            self._items.pop(view.uid, None)
            self._on_change(view, True)
        elif view != self._items.get(view.uid):
            # An equal view is dropped, so that listing again does not leave a second copy of every object.
            self._items[view.uid] = view
            self._on_change(view, False)
        return view.uid

    def _set_error(self, error: BackendError | None) -> None:
        was_healthy, self.error = self.error is None, error
        if was_healthy != (error is None):
            self._on_health()
