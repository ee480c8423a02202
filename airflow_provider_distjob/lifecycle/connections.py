"""From a connection's id to an open backend."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_provider_distjob.backends.base import Backend, OutOfReachError
from airflow_provider_distjob.backends.registry import LOCAL_TYPE, create_backend
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.airflow_side import call
from airflow_provider_distjob.spec.ref import JobRef

_T = TypeVar("_T")
LOOKUP_PAUSES = (1, 2, 4, 8, 15, 30)


def chosen_conn_id(conn_id: str | None) -> str | None:
    """The connection that a task means. None is this machine."""
    if conn_id is None:
        return conf.get("distjob", "default_conn_id", fallback="") or None
    if not isinstance(conn_id, str) or not conn_id.strip():
        raise InvalidJobError(f"conn_id is {conn_id!r}. Give a connection's id, or None for the default.")
    return conn_id


@contextlib.asynccontextmanager
async def open_backend(conn_id: str | None) -> AsyncIterator[Backend]:
    async with contextlib.aclosing(await _create(conn_id)) as backend:
        yield backend


@contextlib.asynccontextmanager
async def open_backend_of(ref: JobRef) -> AsyncIterator[Backend]:
    """For a job that exists, whose connection did too."""
    try:
        backend = await despite_an_outage(lambda: _create(ref.conn_id))
    except InvalidJobError as error:
        raise OutOfReachError(f"{ref.submission} cannot be reached. {error}") from None
    async with contextlib.aclosing(backend):
        yield backend


async def despite_an_outage(look_up: Callable[[], Awaitable[_T]]) -> _T:
    """For a connection or a Variable that was there before. Airflow reports an outage of its own as "not found"."""
    for pause in LOOKUP_PAUSES:
        with contextlib.suppress(InvalidJobError):
            return await look_up()
        await asyncio.sleep(pause)
    return await look_up()


async def _create(conn_id: str | None) -> Backend:
    conn_type, extras = (LOCAL_TYPE, {}) if conn_id is None else await call(_read_connection, conn_id)
    return await asyncio.to_thread(create_backend, conn_id, conn_type, extras)


def _read_connection(conn_id: str) -> tuple[str, dict[str, Any]]:
    try:
        connection = BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        raise InvalidJobError(
            f"conn_id is {conn_id!r}, but Airflow has no such connection. "
            "Add it, or leave conn_id out to run on this machine."
        ) from None
    own = {name: getattr(connection, name) for name in ("host", "port", "schema", "login", "password")}
    # A connection URI cannot hold an underscore in its scheme.
    return (connection.conn_type or "").replace("-", "_"), {**own, **connection.extra_dejson}
