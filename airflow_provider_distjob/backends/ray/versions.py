"""What a cluster's version of Ray cannot do. An old Ray ignores most such options without a word."""

import os
from collections.abc import Callable
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from airflow_provider_distjob.backends.api import Finding
from airflow_provider_distjob.backends.ray.render import describes_nodes
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.spec.job import JobSpec

OLDEST = "2.38"
_TOKENS_SINCE = "2.52"


class _Feature(NamedTuple):
    name: str
    since: str
    alternative: str
    is_used_by: Callable[[JobSpec], object]


_FEATURES = (
    _Feature(
        "runtime_env's uv",
        "2.39",
        "list the packages in runtime_env's pip",
        lambda spec: "uv" in spec.options.runtime_env,
    ),
    _Feature(
        "runtime_env's py_executable",
        "2.43",
        "leave it out",
        lambda spec: "py_executable" in spec.options.runtime_env,
    ),
    _Feature(
        "requirements for a Ray driver or an actor pool",
        "2.43",
        "list the packages in runtime_env's pip",
        lambda spec: spec.needs(Capability.RAY_CLUSTER) and spec.installs_packages,
    ),
    _Feature(
        "python for an actor pool",
        "2.43",
        "leave python out",
        lambda spec: spec.pool and os.path.isabs(spec.python or ""),
    ),
    _Feature(
        "ignore_head_node",
        "2.49",
        "leave it out and start the head with --num-cpus=0",
        lambda spec: spec.pool.get("ignore_head_node"),
    ),
    _Feature(
        "node_selectors",
        "2.49",
        "leave it out",
        lambda spec: not describes_nodes(spec) and any(role.node_selectors for role in spec.roles),
    ),
)


def problems(spec: JobSpec, version: str) -> list[str]:
    if _is_before(version, OLDEST):
        return [_too_old(version)]
    return [_lacks(feature, version) for feature in _missing_features(version) if feature.is_used_by(spec)]


def findings(version: str) -> list[Finding]:
    if _is_before(version, OLDEST):
        return [Finding("Ray version", "failed", _too_old(version))]
    notes = [_lacks(feature, version) for feature in _missing_features(version)]
    if _is_before(version, _TOKENS_SINCE):
        notes.append(
            f"Token authentication needs Ray {_TOKENS_SINCE} or later. Ray {version} ignores the connection's "
            "password, so limit who can reach its dashboard."
        )
    summary = f"Ray {version} runs jobs" + (", with the limits below." if notes else " with every option.")
    return [Finding("Ray version", "ok", summary), *(Finding("Ray version", "note", note) for note in notes)]


def _missing_features(version: str) -> list[_Feature]:
    return [feature for feature in _FEATURES if _is_before(version, feature.since)]


def _is_before(version: str, release: str) -> bool:
    """A vendor's build whose version cannot be read is given the benefit of the doubt."""
    try:
        return Version(version).release[:2] < Version(release).release
    except InvalidVersion:
        return False


def _too_old(version: str) -> str:
    return f"The cluster has Ray {version}, but jobs need Ray {OLDEST} or later. Upgrade the cluster."


def _lacks(feature: _Feature, version: str) -> str:
    return (
        f"{feature.name} needs Ray {feature.since} or later, but the cluster has Ray {version}. "
        f"Upgrade the cluster, or {feature.alternative}."
    )
