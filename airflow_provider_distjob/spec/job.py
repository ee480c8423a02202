"""A job with everything resolved: what a backend is asked to run. Internal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.base import RoleShape
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import Seconds
from airflow_provider_distjob.spec.options import TrainingOptions

FUNCTION_RUNNER = "airflow_provider_distjob.runtime.function_runner"


class Role(Value):
    name: str
    replicas: int
    processes: int = 1
    decides: bool = True
    image: str | None = None
    cpu: str | None = None
    memory: str | None = None
    gpu_count: int | None = None


class ShippedFunction(Value):
    name: str
    source: str
    file: str
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}


class Limits(Value):
    """In seconds."""

    queue_timeout: Seconds | None = None
    startup_timeout: Seconds | None = None
    run_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    execution_timeout: Seconds | None = None


class JobSpec(Value):
    framework: Framework
    roles: tuple[Role, ...]
    options: TrainingOptions
    function: ShippedFunction | None = None
    code: Path | None = None
    base_folder: Path = Path()
    """What the job's relative paths start from: the folder of its DAG."""
    python: str | None = None
    checkpoint_root: str | None = None
    limits: Limits = Limits.model_construct()
    grace_period: float = 30

    def shapes(self, python: str) -> list[RoleShape]:
        """The roles as a framework sees them, for a job whose interpreter is ``python``."""
        command = self.options.command
        if command is None:
            argv = [python, "-m", FUNCTION_RUNNER]
        else:
            argv = [self.options.shell, "-c", command] if isinstance(command, str) else command
        return [RoleShape(role.name, role.replicas, role.processes, argv, role.decides) for role in self.roles]
