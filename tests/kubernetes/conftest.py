import json

import pytest

from tests.support.api_proxy import ApiProxy


@pytest.fixture
def site(kubernetes_site):
    return kubernetes_site


@pytest.fixture
def connect(site, monkeypatch):
    def replace_connection(connection):
        monkeypatch.setenv(f"AIRFLOW_CONN_{site.conn_id.upper()}", json.dumps(connection))

    return replace_connection


@pytest.fixture
def proxy(site, connect):
    proxy = ApiProxy(site)
    connect(site.connection_through(proxy.url))
    yield proxy
    proxy.close()
