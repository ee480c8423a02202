"""The rules by which a cluster's version of Ray is judged. tests/versions/test_old_ray.py runs the real versions."""

import pytest

from airflow_provider_distjob.backends.ray import versions
from airflow_provider_distjob.builders.resolving import resolve


@pytest.mark.parametrize(
    ("options", "refused_by", "accepted_by"),
    [
        ({}, "2.9.3", "2.38.0"),
        ({"runtime_env": {"uv": ["torch"]}}, "2.38.0", "2.39.0"),
        ({"runtime_env": {"py_executable": "uv run"}}, "2.42.1", "2.43.0"),
        ({"node_selectors": {"pool": "a"}}, "2.48.0", "2.49.0rc1"),
        ({"node_selectors": {"pool": "a"}}, "2.48.0+vendor", "3.0.0.dev0"),
        ({"node_selectors": {"pool": "a"}}, "2.47.1", "a vendor's build"),
    ],
)
def test_an_option_is_refused_only_by_the_versions_that_lack_it(options, refused_by, accepted_by):
    spec = resolve({"command": "true", **options})
    (problem,) = versions.problems(spec, refused_by)
    assert f"has Ray {refused_by}" in problem
    assert versions.problems(spec, accepted_by) == []


def test_selectors_for_a_cluster_that_the_job_would_bring_need_no_newer_ray():
    driver = {"kind": "ray", "command": "true", "node_selectors": {"pool": "a"}}
    assert versions.problems(resolve({**driver, "worker_count": 2}), "2.48.0") == []
    assert versions.problems(resolve(driver), "2.48.0")


def test_doctor_warns_of_a_cluster_that_cannot_check_a_token():
    assert "ignores the connection's password" in versions.findings("2.51.1")[-1].detail
    assert [finding.result for finding in versions.findings("2.52.0")] == ["ok"]
