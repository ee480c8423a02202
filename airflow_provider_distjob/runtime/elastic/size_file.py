"""Reads the file in which the backend tells a running job what size it should have."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import read_json


def read_size() -> dict[str, Any] | None:
    """An ``ElasticState`` in its stored form, or None until the job is first resized."""
    try:
        return read_json(Path(os.environ[environment.SIZE_FILE]))
    except (KeyError, OSError, ValueError):
        return None
