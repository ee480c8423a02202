"""A job with everything resolved: what a backend is asked to run. Internal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.api import RolePlan
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import Seconds
from airflow_provider_distjob.spec.options import TrainingOptions
from airflow_provider_distjob.spec.size import ElasticState

FUNCTION_RUNNER = "airflow_provider_distjob.runtime.ranks.function_runner"

MASTERS = ("master", "chief")


class Role(Value):
    name: str
    replicas: int
    processes: int = 1
    decides: bool = True
    stage: int = 0
    command: str | list[str] | None = None
    """With none, it runs the job's function if ``runs_function``, else what its framework or its image starts."""
    runs_function: bool = False
    args: list[str] = []
    """For the image's entry point."""
    launched_by: str | None = None
    """The role that starts its ranks, over ssh."""
    settings: dict[str, str] = {}
    working_dir: str | None = None
    envs: dict[str, str] = {}
    image: str | None = None
    cpu: str | None = None
    cpu_limit: str | None = None
    memory: str | None = None
    memory_limit: str | None = None
    gpu_count: int | None = None
    gpu_topology: bool = False
    port: int | None = None
    node_selectors: dict[str, str] = {}
    mounts_claims: bool = True
    pod_template: dict[str, Any] = {}

    def argv(self, shell: str, python: str) -> list[str]:
        if self.command is None:
            return [python, "-m", FUNCTION_RUNNER] if self.runs_function else []
        return [shell, "-c", self.command] if isinstance(self.command, str) else self.command


class ShippedFunction(Value):
    name: str
    source: str
    file: str
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    pool: dict[str, Any] | None = None
    """If set, it is the actor of a pool with these settings."""


class Limits(Value):
    """In seconds."""

    queue_timeout: Seconds | None = None
    startup_timeout: Seconds | None = None
    run_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    execution_timeout: Seconds | None = None


class JobSpec(Value):
    framework: Framework
    wiring: str
    """Which of the `frameworks` modules connects its nodes."""
    roles: tuple[Role, ...]
    """Empty for a manifest."""
    options: TrainingOptions
    function: ShippedFunction | None = None
    code: Path | None = None
    base_folder: Path = Path()
    """What the job's relative paths start from: the folder of its DAG."""
    python: str | None = None
    checkpoint_root: str | None = None
    limits: Limits = Limits.model_construct()
    grace_period: float = 30
    is_auto: bool = False
    """Whether its number of workers is yet to be taken from what is free."""
    size: ElasticState | None = None
    """Set if it can be resized."""

    def shapes(self, python: str) -> list[RolePlan]:
        """The roles as a framework sees them, for a job whose interpreter is ``python``."""
        return [
            RolePlan(
                role.name,
                role.replicas,
                role.processes,
                role.argv(self.options.shell, python),
                role.decides,
                role.stage,
                role.settings,
            )
            for role in self.roles
        ]

    @property
    def scalable_role(self) -> Role | None:
        """The one whose replicas ``num_nodes`` sets."""
        named = [role for role in self.roles if role.name in ("worker", "executor")]
        return named[0] if named else self.roles[-1] if self.wiring == "volcano" else None

    @property
    def workers(self) -> int:
        """Its nodes, the master included, without those that only launch or serve."""
        return sum(role.replicas for role in self.roles if role is self.scalable_role or role.name in MASTERS)

    def resized(self, workers: int) -> JobSpec:
        growing = self.scalable_role
        if growing is None:
            return self
        count = max(1, workers - self.workers + growing.replicas)
        roles = []
        for role in self.roles:
            arenas = {} if "workers" in self.options.envs else {"workers": str(count)}
            replicas = count if role is growing else role.replicas
            roles.append(role.model_copy(update={"replicas": replicas, "envs": {**role.envs, **arenas}}))
        return self.model_copy(update={"roles": tuple(roles), "is_auto": False})

    @property
    def uses_ssh(self) -> bool:
        return any(role.launched_by for role in self.roles)

    @property
    def master_role(self) -> Role:
        """The role on whose first node rank 0 runs."""
        return next((role for role in self.roles if role.launched_by), self.roles[0])
