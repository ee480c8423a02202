"""HTTP requests for the backends that need no client library. All that run in one event loop share connections."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.exceptions import BackendError

_REQUEST_SECONDS = 120
_CONNECT_SECONDS = 10
_SESSIONS: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, set[int]]] = {}


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class HttpClient:
    async def send(
        self, service: str, method: str, url: str | URL, most: int | None = None, **options: Any
    ) -> HttpResponse:
        """``service`` is what errors call the other side, and ``most`` the bytes to read. The rest is aiohttp's."""
        try:
            async with self._session().request(method, url, allow_redirects=False, **options) as reply:
                try:
                    content = await (reply.read() if most is None else reply.content.readexactly(most))
                except asyncio.IncompleteReadError as shorter:
                    content = shorter.partial
                return HttpResponse(reply.status, reply.headers, content)
        except aiohttp.ClientConnectorCertificateError as error:
            raise BackendError(f"The certificate of {error.host} is not trusted: {error.certificate_error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # Only the text: an aiohttp error holds the request, with its token.
            raise TransientBackendError(
                f"{service} did not answer: {without_queries(str(error)) or 'timed out'}"
            ) from None

    async def close(self) -> None:
        session, users = _SESSIONS.get(loop := asyncio.get_running_loop(), (None, set()))
        users.discard(id(self))
        if session and not users:
            del _SESSIONS[loop]
            await session.close()

    def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in _SESSIONS:
            timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS, sock_connect=_CONNECT_SECONDS)
            # A host that hangs must not take the connections of the others.
            connector, cookies = aiohttp.TCPConnector(limit=0, limit_per_host=100), aiohttp.DummyCookieJar()
            _SESSIONS[loop] = aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=cookies), set()
        session, users = _SESSIONS[loop]
        users.add(id(self))
        return session


def without_queries(text: str) -> str:
    """The query of a signed URL is a credential."""
    return re.sub(r"\?[\w-]+=[^\s'\"]*", "", text)
