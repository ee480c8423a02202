"""Makes the Test button work for our connection types, which have no port.

Airflow 3.3's page sends port 0 for a connection with none, and its server then refuses the test as aimed elsewhere.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any


class NoPort:
    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def mended() -> Any:
            message = await receive()
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                body = json.loads(message["body"])
                if body["conn_type"].startswith("distjob_") and body["port"] == 0:
                    return {**message, "body": json.dumps({**body, "port": None}).encode()}
            return message

        await self._app(scope, mended if scope.get("path", "").endswith("/api/v2/connections/test") else receive, send)
