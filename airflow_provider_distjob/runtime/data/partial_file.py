"""Takes over the ``<output_path>.<key>.partial`` file in which version 0.1 kept the results of an unfinished try."""

from __future__ import annotations

import glob
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.data import names, pieces
from airflow_provider_distjob.runtime.data.filesystems import Disk
from airflow_provider_distjob.runtime.data.output import Output
from airflow_provider_distjob.runtime.protocol import environment

_HASHED_TOGETHER = 64
_PIECE_BYTES = 2**22


def take_over(output: Output, count: int, read: Callable[[int, int], Any], keywords: dict[str, Any]) -> None:
    target = output.target
    if not isinstance(target.filesystem, Disk) or target.format != names.JSON_LINES or target.is_folder:
        return
    if not glob.glob(f"{glob.escape(target.path)}.*.partial"):
        return
    digest = hashlib.sha256()
    for start in range(0, count, _HASHED_TOGETHER):
        if not isinstance(items := read(start, min(count, start + _HASHED_TOGETHER)), list):
            return
        digest.update(json.dumps(items).encode())
    work = f"{os.environ.get(environment.CHECKPOINT_DIR)} {digest.hexdigest()} {json.dumps(keywords)}"
    partial = Path(f"{target.path}.{hashlib.sha256(work.encode()).hexdigest()[:12]}.partial")
    if not partial.exists():
        return
    with partial.open("rb") as file:
        start = 0
        while lines := [line for line in file.readlines(_PIECE_BYTES) if line.endswith(b"\n")]:
            output.add(output.pieces.save(start, len(lines), pieces.JSON, b"".join(lines)))
            start += len(lines)
    partial.unlink()
