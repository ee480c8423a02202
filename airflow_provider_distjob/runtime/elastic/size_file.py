"""How a running job hears what size it is to have: a file that its backend keeps up to date."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment


def read_size() -> dict[str, Any] | None:
    """As ``spec.size.Size``. None until the first change."""
    try:
        size: dict[str, Any] = json.loads(Path(os.environ[environment.SIZE_FILE]).read_bytes())
    except (KeyError, OSError, ValueError):
        return None
    return size
