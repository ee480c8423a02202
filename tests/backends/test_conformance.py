"""The conformance suite that we ship, on our own backends."""

import pytest

from airflow_provider_distjob.backends.testing import BackendConformance


class TestBuiltInBackends(BackendConformance):
    @pytest.fixture
    def connection(self, site):
        return {**site.connection, **site.connection.get("extra", {})}

    @pytest.fixture
    def job_options(self, site):
        return site.job
