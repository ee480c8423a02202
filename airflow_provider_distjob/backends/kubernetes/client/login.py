"""Turns a ``kubernetes`` connection into an address and credentials, through the Kubernetes provider's hook."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow.providers.cncf.kubernetes.hooks.kubernetes import AsyncKubernetesHook
from kubernetes_asyncio.client import Configuration

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError
from airflow_provider_distjob.spec.fields import flag

_SOURCES = ("in_cluster", "kube_config_path", "kube_config")
_FLAGS = ("in_cluster", "disable_verify_ssl", "disable_tcp_keepalive")
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOGIN_SECONDS = 120


@dataclass(frozen=True)
class ClusterCredentials:
    server: str
    tls: ssl.SSLContext
    tls_identity: tuple[object, ...]
    """Equal for logins whose TLS contexts are interchangeable."""
    server_name: str | None
    proxy: str | None
    headers: Mapping[str, str] = field(repr=False)


def read_extras(conn_id: str | None, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The connection's settings, with old key prefixes removed, empty fields dropped and flags made boolean."""
    found = {
        name.removeprefix("extra__kubernetes__"): value for name, value in extras.items() if value not in ("", None)
    }
    for name in _FLAGS:
        try:
            found[name] = flag(found.get(name, False))
        except ValueError as error:
            raise InvalidJobError(f"The connection {conn_id}: {name} is {found[name]!r}, but {error}.") from None
    sources = [name for name in _SOURCES if found.get(name)]
    if len(sources) > 1:
        raise InvalidJobError(f"The connection {conn_id} sets {' and '.join(sources)}. Keep one.")
    if not sources:
        found["in_cluster"] = "KUBERNETES_SERVICE_HOST" in os.environ and _OWN_NAMESPACE.exists()
    if "namespace" not in found:
        found["namespace"] = _OWN_NAMESPACE.read_text().strip() if found["in_cluster"] else "default"
    return found


def log_in(conn_id: str | None, extras: Mapping[str, Any]) -> ClusterCredentials:
    """Reads files and may run an exec plugin, so call it off the event loop."""
    try:
        configuration, token = asyncio.run(asyncio.wait_for(_load(conn_id, extras), _LOGIN_SECONDS))
        verify = configuration.verify_ssl and not extras["disable_verify_ssl"]
        tls = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        # The certificate authorities of many clusters lack extensions that Python 3.13 requires by default.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if configuration.cert_file:
            tls.load_cert_chain(configuration.cert_file, configuration.key_file)
        if not verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        files = [Path(path).read_bytes() for path in (configuration.ssl_ca_cert, configuration.cert_file) if path]
    except TimeoutError:
        raise TransientBackendError(
            f"The connection {conn_id} cannot log in to Kubernetes: it timed out after {_LOGIN_SECONDS} s. "
            "If its kubeconfig has an exec plugin, run that command yourself to see what it waits for."
        ) from None
    except Exception as error:
        # A parser's error is not shown, because it quotes the kubeconfig with its credentials.
        is_safe = isinstance(error, OSError) or type(error).__name__ == "ConfigException"
        cause = str(error) if is_safe else f"its kubeconfig is not valid ({type(error).__name__})"
        is_plugin_failure = cause.startswith("exec: process returned")
        raise (TransientBackendError if is_plugin_failure else BackendError)(
            f"The connection {conn_id} cannot log in to Kubernetes: {cause}"
        ) from None
    return ClusterCredentials(
        server=str(configuration.host),
        tls=tls,
        tls_identity=(verify, *files),
        server_name=configuration.tls_server_name,
        proxy=configuration.proxy,
        headers={"Authorization": token} if token else {},
    )


async def _load(conn_id: str | None, extras: Mapping[str, Any]) -> tuple[Configuration, str | None]:
    configuration = Configuration()
    hook = AsyncKubernetesHook(conn_id=conn_id, connection_extras=dict(extras), client_configuration=configuration)
    try:
        with _ending_exec_plugins():
            async with hook.get_conn():
                return configuration, await configuration.get_api_key_with_prefix("BearerToken")
    finally:
        # Older versions of the hook keep no client, and have no close method.
        if close := getattr(hook, "close", None):
            await close()


@contextlib.contextmanager
def _ending_exec_plugins() -> Iterator[None]:
    """The Kubernetes client leaves a plugin that hangs running, so each retry would add one."""
    # Each login has an event loop of its own, so only its plugins are seen here.
    loop: Any = asyncio.get_running_loop()
    start = loop.subprocess_exec

    async def start_and_remember(*args: Any, **kwargs: Any) -> Any:
        transport, protocol = await start(*args, **kwargs)
        plugins.callback(transport.close)
        return transport, protocol

    with contextlib.ExitStack() as plugins:
        loop.subprocess_exec = start_and_remember
        yield
