"""The HTTP client of every backend. Clients in one event loop share their connections."""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.exceptions import BackendError

_DEFAULT_TIMEOUT = aiohttp.ClientTimeout(total=120, sock_connect=10)
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}


class HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    content: bytes


class _ConnectionSettings(NamedTuple):
    max_connections_per_host: int = 100
    """0 is no limit. The limit is for each host, so that one that hangs cannot take the connections of the others."""
    tcp_keepalive: bool = True
    use_proxy_variables: bool = False


_SESSIONS: dict[tuple[asyncio.AbstractEventLoop, _ConnectionSettings], tuple[aiohttp.ClientSession, set[int]]] = {}


class HttpClient:
    def __init__(self, **settings: Any) -> None:
        self._settings = _ConnectionSettings(**settings)

    @contextlib.asynccontextmanager
    async def stream(
        self, failure: str, method: str, url: str | URL, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """``failure`` opens the error if there is no answer, also while the body is read. ``options`` are aiohttp's."""
        try:
            async with self._session().request(method, url, allow_redirects=False, **options) as response:
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            raise BackendError(f"The certificate of {error.host} is not trusted: {error.certificate_error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # The cause is dropped because an aiohttp error holds the request, with its token.
            raise TransientBackendError(f"{failure}: {without_queries(str(error)) or 'timed out'}") from None

    async def send(
        self, service: str, method: str, url: str | URL, max_bytes: int | None = None, **options: Any
    ) -> HttpResponse:
        """Read the whole response, or its first ``max_bytes``. ``service`` is what an error calls the server."""
        async with self.stream(f"{service} did not answer", method, url, **options) as response:
            try:
                content = await (response.read() if max_bytes is None else response.content.readexactly(max_bytes))
            except asyncio.IncompleteReadError as shorter:
                content = shorter.partial
            return HttpResponse(response.status, response.headers, content)

    async def close(self) -> None:
        session, users = _SESSIONS.get(key := (asyncio.get_running_loop(), self._settings), (None, set()))
        users.discard(id(self))
        if session and not users:
            del _SESSIONS[key]
            await session.close()

    def _session(self) -> aiohttp.ClientSession:
        per_host, keepalive, use_proxy_variables = self._settings
        if (key := (asyncio.get_running_loop(), self._settings)) not in _SESSIONS:
            factory = _socket_with_keepalive if keepalive else None
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, limit_per_host=per_host, socket_factory=factory),
                timeout=_DEFAULT_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=use_proxy_variables,
            )
            _SESSIONS[key] = session, set()
        session, users = _SESSIONS[key]
        users.add(id(self))
        return session


def _socket_with_keepalive(address: aiohttp.AddrInfoType) -> socket.socket:
    """Load balancers silently drop idle connections, and the stream of a quiet log would then never end."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def without_queries(text: str) -> str:
    """The query of a signed URL is a credential."""
    return re.sub(r"\?[\w-]+=[^\s'\"]*", "", text)
