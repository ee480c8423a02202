"""From a connection's id to an open backend, and from references to the values of secrets."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeVar

from airflow_provider_distjob.backends.api import Backend, OutOfReachError
from airflow_provider_distjob.backends.retry import Backoff, retry
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.services import Services
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.secrets import SecretReference

_T = TypeVar("_T")
LOOKUP_SECONDS = 60


@contextlib.asynccontextmanager
async def open_backend(conn_id: str | None, services: Services) -> AsyncIterator[Backend]:
    async with contextlib.aclosing(await services.create_backend(conn_id)) as backend:
        yield backend


@contextlib.asynccontextmanager
async def reopen_backend(conn_id: str | None, services: Services) -> AsyncIterator[Backend]:
    """For a connection that this task has used before."""
    async with contextlib.aclosing(await retry_lookup(lambda: services.create_backend(conn_id))) as backend:
        yield backend


@contextlib.asynccontextmanager
async def open_backend_of(ref: JobRef, services: Services) -> AsyncIterator[Backend]:
    """For a job that exists, whose connection did too."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            backend = await stack.enter_async_context(reopen_backend(ref.conn_id, services))
        except InvalidJobError as error:
            raise OutOfReachError(f"{ref.submission} cannot be reached. {error}") from None
        yield backend


async def retry_lookup(look_up: Callable[[], Awaitable[_T]]) -> _T:
    """For a connection or a Variable that was there before. Airflow reports an outage of its own as "not found"."""
    return await retry(look_up, InvalidJobError, LOOKUP_SECONDS, Backoff())


def masked_secrets(secret_envs: Mapping[str, str]) -> dict[str, str]:
    """What ``Services.resolve_secrets`` gives, with no value looked up."""
    return {name: "***" for name, text in secret_envs.items() if SecretReference.parse(text).source != "kubernetes"}


async def redactor_for(references: Iterable[str], services: Services) -> Redactor:
    """A second guard, for an image with no Python. Elsewhere the job has redacted its output itself."""
    secrets: list[str] = []
    for reference in references:
        with contextlib.suppress(InvalidJobError):
            secrets += (await services.resolve_secrets({"": reference})).values()
    return Redactor(secrets)
