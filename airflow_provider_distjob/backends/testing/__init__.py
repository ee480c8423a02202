"""The conformance suite that any backend can run against itself. It needs pytest."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.conformance")

from airflow_provider_distjob.backends.testing.conformance import BackendConformance  # noqa: E402

__all__ = ["BackendConformance"]
