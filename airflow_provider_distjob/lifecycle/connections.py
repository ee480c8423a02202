"""Opens the backend of a connection, and looks up the values of secrets."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from airflow_provider_distjob.backends.api import Backend, OutOfReachError
from airflow_provider_distjob.backends.retry import Backoff, retry
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec.fields import MASK
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.secrets import SecretReference

_T = TypeVar("_T")
LOOKUP_SECONDS = 60
OPENED_AT_ONCE = 32
_TURNS_TO_OPEN: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = weakref.WeakKeyDictionary()


@contextlib.asynccontextmanager
async def open_backend(conn_id: str | None, services: Services, *, existed: bool = False) -> AsyncIterator[Backend]:
    """``existed`` says that this task has used the connection before, so that "not found" is retried for a while."""
    async with contextlib.aclosing(await _create_backend(conn_id, services, existed=existed)) as backend:
        yield backend


@contextlib.asynccontextmanager
async def open_backend_of(ref: JobRef, services: Services) -> AsyncIterator[Backend]:
    """Open the backend of an existing job. If its connection is gone, raise ``OutOfReachError``."""
    async with contextlib.aclosing(await _create_backend_of(ref, services)) as backend:
        yield backend


async def _create_backend(conn_id: str | None, services: Services, *, existed: bool) -> Backend:
    async def create() -> Backend:
        async with _turn_to_open() if services.in_triggerer else contextlib.nullcontext():
            return await services.create_backend(conn_id)

    return await (retry_lookup(create) if existed else create())


def _turn_to_open() -> asyncio.Semaphore:
    """Limits how many backends are being created at once.

    That is done in threads, which could otherwise finish thousands while the event loop is busy. All those triggers
    would then start watching in one iteration of the loop.
    """
    return _TURNS_TO_OPEN.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(OPENED_AT_ONCE))


async def _create_backend_of(ref: JobRef, services: Services) -> Backend:
    try:
        return await _create_backend(ref.conn_id, services, existed=True)
    except InvalidJobError as error:
        raise OutOfReachError(f"{ref.submission} cannot be reached. {error}") from None


class OpenBackends(contextlib.AsyncExitStack):
    """Keeps each backend open until the block ends, since a login can take seconds."""

    def __init__(self, services: Services) -> None:
        super().__init__()
        self._services = services
        self._open: dict[str | None, Backend] = {}

    async def open(self, conn_id: str | None, *, existed: bool = False) -> Backend:
        if conn_id not in self._open:
            self._keep(conn_id, await _create_backend(conn_id, self._services, existed=existed))
        return self._open[conn_id]

    async def of(self, ref: JobRef) -> Backend:
        if ref.conn_id not in self._open:
            self._keep(ref.conn_id, await _create_backend_of(ref, self._services))
        return self._open[ref.conn_id]

    def _keep(self, conn_id: str | None, backend: Backend) -> None:
        self._open[conn_id] = backend
        self.push_async_exit(contextlib.aclosing(backend))


async def retry_lookup(look_up: Callable[[], Awaitable[_T]]) -> _T:
    """Retry looking up a connection or Variable that existed before. Airflow reports its own outages as "not found"."""
    return await retry(look_up, InvalidJobError, LOOKUP_SECONDS, Backoff())


def masked_secrets(secret_envs: Mapping[str, str]) -> dict[str, str]:
    """Stand-ins for what ``Services.resolve_secrets`` would return, for a dry run."""
    return {name: MASK for name, text in secret_envs.items() if SecretReference.parse(text).source != "kubernetes"}


async def redactor_for(references: Iterable[str], services: Services) -> Redactor:
    """Mask secrets again as the log is shown. A job masks its own output, but not if its image has no Python."""
    secrets: list[str] = []
    for reference in references:
        with contextlib.suppress(InvalidJobError):
            secrets += (await services.resolve_secrets({"": reference})).values()
    return Redactor(secrets)
