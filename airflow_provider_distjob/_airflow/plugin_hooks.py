"""The middleware and the listener that the plugin installs.

Every Airflow service imports this module, so heavy imports wait until they are needed.
"""

import contextlib
import contextvars
import json
from typing import Any

from airflow.listeners import hookimpl

tested_connection: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("tested_connection")
"""Holds the real ``conn_id`` while the API server tests a connection. The hook is given a random one."""


class ConnectionTestMiddleware:
    """Makes the Test button work for our connection types, which have no port, and tells the hook what it tests.

    Airflow 3.3's UI sends port 0 for such a connection, and the server then rejects the test because the port differs
    from the stored one. That happens before any hook is called, so the request itself has to be corrected.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def receive_without_port() -> Any:
            message = await receive()
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                body = json.loads(message["body"])
                tested["conn_id"] = str(body.get("connection_id") or "")
                if body["conn_type"].startswith("distjob_") and body["port"] == 0:
                    return {**message, "body": json.dumps({**body, "port": None}).encode()}
            return message

        if not scope.get("path", "").endswith("/api/v2/connections/test"):
            await self._app(scope, receive, send)
            return
        # The body may be read in another asyncio task, which has only a copy of this context, so the dict is shared.
        tested: dict[str, str] = {}
        token = tested_connection.set(tested)
        try:
            await self._app(scope, receive_without_port, send)
        finally:
            tested_connection.reset(token)


class KeepRecordsMiddleware:
    """Keeps tasks' records while the API server handles a request to clear tasks."""

    def __init__(self, app: Any) -> None:
        from airflow_provider_distjob._airflow.clearing import is_clearing

        self._app, self._is_clearing = app, is_clearing

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_clear = scope.get("method") == "POST" and scope["path"].rpartition("/")[2].startswith("clear")
        token = self._is_clearing.set(is_clear)
        try:
            await self._app(scope, receive, send)
        finally:
            self._is_clearing.reset(token)


class SweeperListener:
    @hookimpl
    def on_starting(self, component: Any) -> None:
        # Task processes call this hook too, but only Airflow's services have a job_type.
        if hasattr(component, "job_type"):
            from airflow_provider_distjob._airflow import sweeper

            sweeper.start(component)
