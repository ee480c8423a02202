import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.support.azure.certificates import authority_file
from tests.support.azure.service import CLIENT, SUBSCRIPTION, TENANT, AzureService
from tests.support.sites import Site, use


class AzureSite(Site):
    def __init__(self, service):
        self.service = service
        self.conn_id = f"azure_{os.urandom(4).hex()}"
        self.job = {"image": "example.com/python"}
        cloud = {"resource_manager": service.url, "active_directory": service.url}
        place = {"subscription_id": SUBSCRIPTION, "resource_group": "rg", "workspace_name": "ws"}
        self.connection = {
            "conn_type": "distjob_azureml",
            "login": CLIENT,
            "password": service.secret,
            "extra": {**place, "tenant_id": TENANT, "compute": "gpus", "cloud": cloud},
        }
        self._all = {}

    @property
    def only_run(self):
        (run,) = self.service.runs.values()
        return run

    def shared_folder(self):
        folder = tempfile.mkdtemp(dir=self.service.folder)
        return Path(folder), folder

    def little_room(self, monkeypatch):
        self.service.cluster["maxNodeCount"] = 2
        return {}

    def live_jobs(self):
        self._all.update(self.service.runs)
        return {name for name, run in self._all.items() if run.processes()}

    def stop_from_outside(self, name):
        self.service.runs[name].cancel()

    def delete_from_outside(self, name):
        self.service.deleted.add(name)
        self.service.runs.pop(name).end_now()

    def clear_away(self):
        for run in list(self.service.runs.values()):
            run.end_now()


@pytest.fixture
def azure_site(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", authority_file())
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.closing(AzureService(tmp_path_factory.mktemp("azure"))) as service:
        yield from use(AzureSite(service), monkeypatch)
