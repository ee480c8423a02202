"""Reads the files in which the backend tells a running job what size it should have, and where its nodes are."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import read_json


def read_size() -> dict[str, Any] | None:
    """An ``ElasticState`` in its stored form, or None until the job is first resized."""
    return _read(environment.SIZE_FILE)


def read_nodes() -> dict[str, Any]:
    """The contact of each node that a supervisor has started, by its id. An id without one outdates a lost node."""
    nodes: dict[str, Any] = (_read(environment.NODES_FILE) or {}).get("nodes", {})
    return nodes


def _read(variable: str) -> dict[str, Any] | None:
    try:
        return read_json(Path(os.environ[variable]))
    except (KeyError, OSError, ValueError):
        return None
