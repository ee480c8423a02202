"""A job with everything resolved: what a backend is asked to run. Internal."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import RolePlan
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.runtime.protocol.setup import Requirements, StagedCode, stop_seconds
from airflow_provider_distjob.spec.azureml import CommandJob
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import Seconds
from airflow_provider_distjob.spec.options import TrainingOptions
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.stores import StoreUrl

MASTERS = ("master", "chief")
STACKS_PER_LIMIT = 4


class ShippedFunction(Value):
    name: str
    source: str
    file: str
    warnings: list[str] = []
    """The statements of that file whose effect does not reach the job."""
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    pool: dict[str, Any] | None = None
    """If set, the function is the actor of a pool with these settings."""


class Limits(Value):
    """A job's time limits, in seconds."""

    queue_timeout: Seconds | None = None
    startup_timeout: Seconds | None = None
    run_timeout: Seconds | None = None
    stall_timeout: Seconds | None = None
    rank_stall_timeout: Seconds | None = None
    execution_timeout: Seconds | None = None

    @property
    def stack_interval(self) -> float | None:
        """How often each rank says where it is. None if the job has no stall limit."""
        limits = [seconds for seconds in (self.stall_timeout, self.rank_stall_timeout) if seconds]
        return min(limits) / STACKS_PER_LIMIT if limits else None


class JobSpec(Value):
    framework: Framework
    roles: tuple[Role, ...]
    """Empty for a manifest."""
    options: TrainingOptions
    function: ShippedFunction | None = None
    code: Path | None = None
    base_folder: Path = Path()
    """What the job's relative paths start from: the folder of its DAG."""
    is_base_folder_replaced: bool = False
    """True in a versioned or zipped DAG bundle, where the next try may run from another folder."""
    requirements: Requirements | None = None
    staged_code: StagedCode | None = None
    """Set once the code has turned out to be too large for the backend."""
    python: str | None = None
    checkpoint_root: str | None = None
    limits: Limits = Limits.model_construct()
    grace_period: float = 30
    max_preemptions: int = 3
    failover_after: float | None = None
    """Set if the job could resume at another place."""
    is_auto: bool = False
    """True while ``num_nodes="auto"`` has yet to be replaced by a number."""
    size: ElasticState | None = None
    """Set if the job can be resized."""

    @property
    def definition(self) -> FrameworkDefinition:
        return definition_of(self.framework).variant(self.roles)

    @property
    def pool(self) -> dict[str, Any]:
        """The settings that were given to an actor pool. Empty for any other job."""
        return (self.function and self.function.pool) or {}

    @property
    def command_job(self) -> CommandJob | None:
        """Set if the job was given in Azure ML's own format."""
        return CommandJob.in_manifest(self.options.manifest)

    @property
    def checkpoint_store(self) -> StoreUrl | None:
        """The checkpoint root, if it is in an object store. A manifest has no checkpoint folder."""
        root = self.checkpoint_root or ""
        return StoreUrl.parse(root, "checkpoint_root") if StoreUrl.is_meant(root) and self.roles else None

    @property
    def data_stores(self) -> dict[str, StoreUrl]:
        """Those of a pool's ``items`` and ``output_path`` that are in an object store."""
        paths = {name: path for name in ("items", "output_path") if isinstance(path := self.pool.get(name), str)}
        return {
            name: StoreUrl.parse(path, name, is_data=True) for name, path in paths.items() if StoreUrl.is_meant(path)
        }

    @property
    def installs_packages(self) -> bool:
        return self.requirements is not None and not self.requirements.is_empty

    @property
    def needs_setup(self) -> bool:
        """Whether its nodes have anything to fetch before their ranks start."""
        return bool(self.installs_packages or self.staged_code or self.checkpoint_store)

    @property
    def stop_seconds(self) -> float:
        return stop_seconds(self.grace_period, uploads=self.checkpoint_store is not None)

    def needs(self, capability: Capability) -> bool:
        return capability in self.definition.needs

    def role_plans(self, python: str = "python") -> list[RolePlan]:
        """The roles as the job's nodes see them, with ``python`` as the interpreter."""
        argv = {role.name: role.argv(self.options.shell, python) for role in self.roles}
        return [
            RolePlan(one.name, one.replicas, one.processes, argv[one.name], one.decides, one.stage, one.settings)
            for one in self.roles
        ]

    @property
    def scalable_role(self) -> Role | None:
        """The role whose number of replicas ``num_nodes`` sets."""
        return self.definition.scalable_role(self.roles)

    @property
    def worker_role(self) -> Role:
        """The role by which capacity is counted in nodes: the scalable one, or else the first."""
        return self.scalable_role or self.roles[0]

    @property
    def workers(self) -> int:
        """The number of worker nodes. It includes a master, but no launcher or parameter server."""
        return sum(role.replicas for role in self.roles if role is self.scalable_role or role.name in MASTERS)

    @property
    def has_one_worker_role(self) -> bool:
        """False if the work is split over several roles, so that no one number says how large the job is."""
        working = [role for role in self.roles if role.decides and role.name not in MASTERS]
        return self.scalable_role is not None and len(working) <= 1

    @property
    def has_one_deciding_role(self) -> bool:
        return len([role for role in self.roles if role.decides]) == 1

    def resized(self, workers: int) -> Self:
        growing = self.scalable_role
        if growing is None:
            return self
        count = max(1, workers - self.workers + growing.replicas)
        roles = []
        for role in self.roles:
            arena_envs = {} if "workers" in self.options.envs else {"workers": str(count)}
            replicas = count if role is growing else role.replicas
            roles.append(replace(role, replicas=replicas, envs={**role.envs, **arena_envs}))
        return self.model_copy(update={"roles": tuple(roles), "is_auto": False})

    @property
    def uses_ssh(self) -> bool:
        return any(role.launched_by for role in self.roles)

    @property
    def master_role(self) -> Role:
        """The role on whose first node rank 0 runs."""
        return next((role for role in self.roles if role.launched_by), self.roles[0])
