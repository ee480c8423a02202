"""The HTTP client of every backend. Clients in one event loop share their connections.

A request goes through the proxy that ``HTTPS_PROXY`` or ``HTTP_PROXY`` names, unless its host is loopback or is in
``NO_PROXY``.
"""

import asyncio
import contextlib
import ipaddress
import re
import socket
import urllib.request
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp
import requests.utils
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


_SESSIONS: dict[tuple[asyncio.AbstractEventLoop, _ConnectionSettings], tuple[aiohttp.ClientSession, set[int]]] = {}


class HttpClient:
    def __init__(self, **settings: Any) -> None:
        self._settings = _ConnectionSettings(**settings)
        self._proxies: dict[URL, URL | None] = {}

    @contextlib.asynccontextmanager
    async def stream(
        self, failure: str, method: str, url: str | URL, *, proxy: str | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """``failure`` opens the error if there is no answer, also while the body is read. ``options`` are aiohttp's.

        ``proxy`` is one that the connection itself names. It is used whatever the environment says.
        """
        through = _parse_proxy(proxy, "The connection's proxy") if proxy else await self._proxy_for(url)
        try:
            async with self._session().request(method, url, allow_redirects=False, proxy=through, **options) as reply:
                if through and reply.status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
                    raise _proxy_refusal(failure, through, reply.status)
                yield reply
        except aiohttp.ClientConnectorCertificateError as error:
            raise BackendError(f"The certificate of {error.host} is not trusted: {error.certificate_error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # The cause is dropped because an aiohttp error holds the request, with its token.
            if through and isinstance(error, aiohttp.ClientHttpProxyError):
                raise _proxy_refusal(failure, through, error.status) from None
            cause = _without_logins(without_queries(str(error))) or "timed out"
            cause = re.sub(r" ssl:<.*?>", "", cause)
            raise TransientBackendError(f"{failure}{_route(through)}: {cause}") from None

    async def route_to(self, url: str | URL) -> str:
        """For a message: " through the proxy ...", or nothing if requests to ``url`` go straight there."""
        return _route(await self._proxy_for(url))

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

    async def _proxy_for(self, url: str | URL) -> URL | None:
        try:
            origin = URL(url).origin()
        except ValueError:
            return None  # aiohttp says what is wrong with the URL.
        if origin not in self._proxies:
            # On macOS the choice can take a DNS lookup.
            self._proxies[origin] = await asyncio.to_thread(proxy_from_environment, origin)
        return self._proxies[origin]

    def _session(self) -> aiohttp.ClientSession:
        per_host, keepalive = self._settings
        if (key := (asyncio.get_running_loop(), self._settings)) not in _SESSIONS:
            factory = _socket_with_keepalive if keepalive else None
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, limit_per_host=per_host, socket_factory=factory),
                timeout=_DEFAULT_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
            _SESSIONS[key] = session, set()
        session, users = _SESSIONS[key]
        users.add(id(self))
        return session


def proxy_from_environment(url: URL) -> URL | None:
    """aiohttp's own choice, ``trust_env``, knows no address ranges, and adds logins from ``~/.netrc`` to requests."""
    if _is_loopback(url.host or "") or _is_listed_with_its_port(url):
        return None
    proxy = requests.utils.get_environ_proxies(str(url)).get(url.scheme)
    return _parse_proxy(proxy, f"{url.scheme.upper()}_PROXY") if proxy else None


def _is_listed_with_its_port(url: URL) -> bool:
    """requests overlooks an entry of ``NO_PROXY`` that has a port, if its host is an address or the port is implied."""
    host = f"[{url.host}]" if ":" in (url.host or "") else url.host
    return f"{host}:{url.port}" in urllib.request.getproxies().get("no", "").replace(" ", "").split(",")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _parse_proxy(text: str, setting: str) -> URL:
    with contextlib.suppress(ValueError):
        proxy = URL(text if "://" in text else f"http://{text}")
        # An "@" after the host means that a character of the password was taken for the end of the host.
        if proxy.scheme in ("http", "https") and proxy.host and "@" not in proxy.path_qs + proxy.fragment:
            return proxy
    raise BackendError(
        f"{setting} is {_without_logins(text if '://' in text else text.rpartition('@')[2])!r}, but must be an HTTP "
        "proxy such as http://proxy:3128. Percent-encode any special characters in its login."
    )


def _proxy_refusal(failure: str, proxy: URL, status: int) -> BackendError:
    opening = f"{failure}{_route(proxy)}, which answered {status}."
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        return BackendError(f"{opening} Put a login that it accepts in its URL: http://user:password@host:port.")
    return TransientBackendError(f"{opening} If the server needs no proxy, add its host to NO_PROXY.")


def _route(proxy: URL | None) -> str:
    return f" through the proxy {proxy.origin()}" if proxy else ""


def _without_logins(text: str) -> str:
    return re.sub(r"://.*@", "://", text)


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
