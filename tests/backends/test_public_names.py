"""Backends in other packages depend on these, so later releases may only add to them."""

import inspect

from airflow_provider_distjob.backends import api

NAMES = """
Backend BackendStatus Capability Capacity ElasticState HasQuota JobSpec LogChunk OutOfReachError Placement Preemptible
ReleasesJobs ReportsCapacity Request Resizable Stop Submission TransientBackendError WorkerResources code_files
library_files
"""
REQUIRED_METHODS = {
    "check": ["spec", "offline"],
    "render": ["submission"],
    "submit": ["request"],
    "status": ["ref"],
    "logs": ["ref", "replica", "cursor"],
    "cancel": ["ref", "stop"],
    "list_jobs": ["name", "location"],
}


def test_the_public_names():
    assert api.__all__ == NAMES.split()


def test_a_backend_needs_no_further_method():
    signatures = {name: inspect.signature(getattr(api.Backend, name)) for name in api.Backend.__abstractmethods__}
    assert {name: list(signature.parameters)[1:] for name, signature in signatures.items()} == REQUIRED_METHODS
