"""Tells a trigger whether the API server that workers report to is up."""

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


class ApiServerProbe:
    """Probes the API server, because a task that resumes during an outage fails before any of our code runs.

    The triggerer may have no route to that server, so a failed probe counts as an outage only after one has succeeded.
    """

    def __init__(self, health_url: str) -> None:
        self._url = health_url
        self._was_seen_up = False
        self._probe: asyncio.Task[bool] | None = None
        self._probed_at = -math.inf

    def probe_unless_seen_up(self) -> None:
        if not self._was_seen_up:
            self._shared_probe(_UNREACHED_PROBE_INTERVAL)

    async def wait_until_up(self, log: Logger) -> None:
        deadline, has_warned = time.monotonic() + _OUTAGE_SECONDS, False
        while self._was_seen_up and time.monotonic() < deadline:
            if await asyncio.shield(self._shared_probe(_FRESH_SECONDS)):
                return
            if not has_warned:
                has_warned = True
                log.warning("Airflow's API server does not answer. The task resumes when it is back.")
            await asyncio.sleep(_FRESH_SECONDS)

    def _shared_probe(self, max_age: float) -> asyncio.Task[bool]:
        """Share one request among all the triggers that ask at about the same time."""
        if self._probe is None or (self._probe.done() and time.monotonic() - self._probed_at > max_age):
            self._probe = asyncio.create_task(self._run_probe())
        return self._probe

    async def _run_probe(self) -> bool:
        is_up = await asyncio.to_thread(_is_healthy, self._url)
        self._was_seen_up = self._was_seen_up or is_up
        self._probed_at = time.monotonic()
        return is_up


def _is_healthy(url: str) -> bool:
    import ssl
    import urllib.request

    # The certificate may come from a private CA. Skipping the check is safe, since only the status code is used.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    try:
        with urllib.request.urlopen(url, timeout=_PROBE_SECONDS, context=tls) as reply:
            return bool(reply.status == HTTPStatus.OK)
    except Exception:
        return False


@functools.cache
def api_server() -> ApiServerProbe:
    from airflow.executors.base_executor import get_execution_api_server_url

    return ApiServerProbe(f"{get_execution_api_server_url().rstrip('/')}/health")
