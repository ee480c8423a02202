"""What a node has to do before its ranks start and after they end. It is a part of the job's plan."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LEAST_UPLOAD_SECONDS = 120
DEFAULT_CACHE_DIR = "~/.cache/distjob"


@dataclass(frozen=True)
class Requirements:
    """The packages to install: the lines of a requirements file, or a project in the job's code."""

    lines: Sequence[str] = ()
    options: Sequence[str] = ()
    """The lines that say where packages come from, such as ``--index-url``."""
    constraints: Sequence[str] = ()
    code_folder: str | None = None
    """Where in the job's code the install runs. None if it reads no file of that code."""
    files: Sequence[str] = ()
    """The files in the job's code that it names, such as a lock or a wheel."""
    is_project: bool = False
    """Whether that folder's ``pyproject.toml`` says what to install."""
    project_name: str = ""
    is_package: bool = False
    """Whether the project itself is built and installed. If not, its folders go on the import path."""
    is_locked: bool = False
    code_digest: str = ""
    """A hash of the job's code, if the install reads it."""

    @property
    def is_empty(self) -> bool:
        return not self.lines and not self.is_project


@dataclass(frozen=True)
class StagedCode:
    """An archive of the job's code in an object store."""

    url: str
    key: str
    sha256: str


@dataclass(frozen=True)
class CheckpointUpload:
    url: str
    """The task's own prefix in the object store."""
    kept: int
    quiet_seconds: float
    """How long a folder must stay unchanged before it counts as whole, in a job that does not commit."""
    outage_seconds: float
    """How long the store may fail while a restore or a last upload waits for it."""


@dataclass(frozen=True)
class Setup:
    cache_dir: str
    cache_bytes: int
    timeout: float | None = None
    """The job's ``startup_timeout``. Not every backend can tell that a node is still being set up."""
    requirements: Requirements | None = None
    code: StagedCode | None = None
    checkpoints: CheckpointUpload | None = None

    def describe(self) -> str:
        """What a job that is being set up waits for."""
        steps = {"its code": self.code, "its requirements": self.requirements, "its checkpoint": self.checkpoints}
        return f"its nodes are fetching {' and '.join(filter(steps.get, steps))}"

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Setup:
        types: dict[str, Any] = {"requirements": Requirements, "code": StagedCode, "checkpoints": CheckpointUpload}
        return cls(**{name: types[name](**value) if value and name in types else value for name, value in data.items()})


def normalized_name(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()


def stop_seconds(grace_period: float, *, uploads: bool) -> float:
    """How long a node may take to stop: its ranks' grace period, and then the time for its last upload."""
    return grace_period + (max(grace_period, LEAST_UPLOAD_SECONDS) if uploads else 0)


def uploader_folder(checkpoint_dir: str | Path) -> Path:
    """Where the process that uploads a checkpoint folder keeps its own files."""
    return Path(f"{checkpoint_dir}.upload")


def uploader_address(checkpoint_dir: str | Path) -> Path:
    """The file that says how to reach that process. It exists only if the folder is kept in an object store."""
    return uploader_folder(checkpoint_dir) / "address.json"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.1f} kB"
