"""Reads the file in which the backend tells a running job what size it should have."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment


def read_size() -> dict[str, Any] | None:
    """An ``ElasticState`` in its stored form, or None until the job is first resized."""
    try:
        size: dict[str, Any] = json.loads(Path(os.environ[environment.SIZE_FILE]).read_bytes())
    except (KeyError, OSError, ValueError):
        return None
    return size
