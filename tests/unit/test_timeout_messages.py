"""asyncio's TimeoutError has no text, so a message that quotes it must find its own words."""

import asyncio
import json
import socket
import sys

import aiohttp
import psutil
import pytest

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.http import HttpClient
from airflow_provider_distjob.backends.kubernetes.client import login
from airflow_provider_distjob.lifecycle.services import AirflowUnavailableError
from tests.support.waiting import eventually


def test_a_kubernetes_login_whose_exec_plugin_hangs_ends_the_plugin(monkeypatch, tmp_path):
    def plugins():
        return [one for one in psutil.Process().children() if one.status() != "zombie" and source in one.cmdline()]

    source = "import time; time.sleep(60)"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", source]}
    kubeconfig = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "here", "user": "me"}}],
        "clusters": [{"name": "here", "cluster": {"server": "https://127.0.0.1:9"}}],
        "users": [{"name": "me", "user": {"exec": plugin}}],
    }
    (tmp_path / "config").write_text(json.dumps(kubeconfig))
    monkeypatch.setattr(login, "_LOGIN_SECONDS", 0.5)
    with pytest.raises(TransientBackendError, match=r"log in to Kubernetes: it timed out after 0\.5 s.*plugin"):
        login.log_in("cluster", login.read_extras("cluster", {"kube_config_path": str(tmp_path / "config")}))
    eventually(lambda: not plugins(), "the plugin has ended", timeout=10)


def test_a_server_that_never_answers():
    async def ask(url):
        client = HttpClient()
        try:
            await client.send("The server", "GET", url, timeout=aiohttp.ClientTimeout(total=0.1))
        finally:
            await client.close()

    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TransientBackendError, match=r": timed out$"):
        asyncio.run(ask(f"http://127.0.0.1:{silent.getsockname()[1]}"))


def test_a_call_to_airflow():
    with pytest.raises(AirflowUnavailableError, match="failed: TimeoutError"), sdk.api_errors():
        raise TimeoutError
