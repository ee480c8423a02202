import json
import os

import pytest

collect_ignore = [] if "DISTJOB_TEST_AZURE_CONNECTION" in os.environ else ["test_real_workspace.py"]


@pytest.fixture
def site(azure_site):
    return azure_site


@pytest.fixture
def service(site):
    return site.service


@pytest.fixture(params=["one way", pytest.param("the other way", marks=pytest.mark.extended)])
def either_way(request, service):
    if request.param != "one way":
        service.answers = service.answers.other_way()


@pytest.fixture
def reconnect(site, monkeypatch):
    """Gives the site's connection other fields. Extras are added to those that name the workspace."""

    def change(extra, **fields):
        kept = {name: value for name, value in site.connection["extra"].items() if name != "tenant_id"}
        connection = {"conn_type": "distjob_azureml", **fields, "extra": {**kept, **extra}}
        monkeypatch.setenv(f"AIRFLOW_CONN_{site.conn_id.upper()}", json.dumps(connection))
        return site.hook

    return change
