"""Tells a trigger whether the API server that workers report to is up."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from http import HTTPStatus

from airflow_provider_distjob.backends.logger import Logger

_OUTAGE_SECONDS = 30 * 60
_PROBE_SECONDS = 5
_FRESH_SECONDS = 1
_UNREACHED_PROBE_INTERVAL = 60


class ApiServer:
    """The server that workers report to. A task that resumes while it is away fails before any of our code runs.

    The triggerer does not use that server, and may have no route to it. So silence counts only after a first answer.
    """

    def __init__(self, health_url: str) -> None:
        self._url = health_url
        self._has_answered = False
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = -math.inf

    def probe_unless_it_has_answered(self) -> None:
        if not self._has_answered:
            self._shared_probe(_UNREACHED_PROBE_INTERVAL)

    async def until_it_answers(self, log: Logger) -> None:
        give_up, has_warned = time.monotonic() + _OUTAGE_SECONDS, False
        while self._has_answered and time.monotonic() < give_up:
            if await asyncio.shield(self._shared_probe(_FRESH_SECONDS)):
                return
            if not has_warned:
                has_warned = True
                log.warning("Airflow's API server does not answer. The task resumes when it is back.")
            await asyncio.sleep(_FRESH_SECONDS)

    def _shared_probe(self, max_age: float) -> asyncio.Task[bool]:
        """One request serves every trigger that asks at about the same time."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed_at > max_age):
            self._probe = asyncio.create_task(self._answers())
        return self._probe

    async def _answers(self) -> bool:
        is_up = await asyncio.to_thread(_is_healthy, self._url)
        self._has_answered |= is_up
        self._probed_at = time.monotonic()
        return is_up


def _is_healthy(url: str) -> bool:
    import ssl
    import urllib.request

    # Nothing is sent, and only the status is read, so a certificate of a private authority need not be checked.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        with urllib.request.urlopen(url, timeout=_PROBE_SECONDS, context=tls) as reply:
            return bool(reply.status == HTTPStatus.OK)
    except Exception:
        return False


@functools.cache
def api_server() -> ApiServer:
    from airflow.executors.base_executor import get_execution_api_server_url

    return ApiServer(f"{get_execution_api_server_url().rstrip('/')}/health")
