"""One submission of a job, and what every backend derives from it in the same way."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from airflow_provider_distjob.backends.code import code_files, content_digest
from airflow_provider_distjob.frameworks.api import ResizeMode
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan
from airflow_provider_distjob.runtime.protocol.setup import DEFAULT_CACHE_DIR, CheckpointUpload, Requirements, Setup
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.stores import StoreUrl
from airflow_provider_distjob.spec.tuning import Tuning

NODE_CHECKPOINT_ROOT = "/tmp/distjob-checkpoints"
"""Where a machine of a cluster has the checkpoint folders that are on no shared storage."""
DEFAULT_WAIT_SECONDS = 15 * 60
"""How long an elastic job with no ``queue_timeout`` keeps its other nodes idle while it has too few."""


@dataclass(frozen=True)
class Submission:
    ref: JobRef
    spec: JobSpec
    checkpoint_key: str
    """The job's checkpoint folder, relative to the checkpoint root."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values of those ``secret_envs`` that Airflow holds."""
    is_dry_run: bool = False
    """If True the request will be shown, not sent. ``secrets`` are masked, and a backend must mask keys it makes."""
    earlier_runs: tuple[str, ...] = ()
    """The tokens of the MLflow and W&B runs of the last job that had this checkpoint folder."""

    @property
    def origin(self) -> dict[str, str]:
        """The DAG, task and run that the job belongs to."""
        owner = self.ref.owner.task_key if self.ref.owner else {}
        return {name: str(value) for name, value in owner.items()}

    @property
    def checkpoint_url(self) -> StoreUrl | None:
        """Where the job's checkpoints are kept, if that is in an object store."""
        root = self.spec.checkpoint_store
        return root and root.joined(self.checkpoint_key)

    @functools.cached_property
    def _requirements(self) -> Requirements | None:
        requirements = self.spec.requirements if self.spec.installs_packages else None
        if requirements and requirements.code_folder is not None:
            return replace(requirements, code_digest=content_digest(code_files(self.spec)))
        return requirements

    def setup(self, cache_dir: str = DEFAULT_CACHE_DIR) -> Setup | None:
        """This may read the job's code, so call it off the event loop."""
        if not self.spec.needs_setup:
            return None
        spec, tuning, url = self.spec, Tuning.of(self.spec.options.envs), self.checkpoint_url
        timing = (tuning.checkpoint_quiet_seconds, tuning.store_timeout)
        upload = CheckpointUpload(url.for_client, tuning.checkpoints_kept, *timing) if url else None
        cache_bytes = int(tuning.cache_gb * 1e9)
        return Setup(cache_dir, cache_bytes, spec.limits.startup_timeout, self._requirements, spec.staged_code, upload)

    def plan(self, python: str, library: str, cache_dir: str = DEFAULT_CACHE_DIR, *, heals: bool = True) -> Plan:
        """``heals`` says whether the backend replaces the lost nodes of an elastic job."""
        spec = self.spec
        roles = spec.role_plans(python)
        framework, ref = spec.framework.value, self.ref
        plan = Plan(roles, python, library, {}, framework, ref.nonce, spec.grace_period, job_id=ref.submission)
        plan = replace(plan, setup=self.setup(cache_dir))
        if not (spec.size and spec.size.leader_replica and (role := spec.scalable_role)):
            return plan
        others, restarts = spec.workers - role.replicas, spec.definition.resize_mode is ResizeMode.RESTART
        elastic = ElasticPlan(role.name, others, spec.size.leader_replica, restarts, bool(spec.function))
        if heals:
            waits = [seconds for seconds in (spec.limits.queue_timeout, spec.failover_after) if seconds]
            elastic = elastic._replace(
                max_losses=max(0, spec.max_preemptions - ref.preemptions),
                node_seconds=Tuning.of(spec.options.envs).node_timeout,
                wait_seconds=min(waits, default=DEFAULT_WAIT_SECONDS),
            )
        return replace(plan, elastic=elastic._replace(min_workers=spec.size.min_nodes))

    @property
    def limits(self) -> dict[str, float]:
        """The time limits that are set, in seconds, by name."""
        limits = {**self.spec.limits.to_dict(), "active_deadline_seconds": self.spec.options.active_deadline_seconds}
        return {name: seconds for name, seconds in limits.items() if seconds}

    def env(self, role: Role, checkpoint_dir: str) -> dict[str, str]:
        """The variables that every process of a role gets on any backend, except for secrets."""
        # Without OMP_NUM_THREADS, every rank would start a thread for each core of the machine. A launcher is sized
        # like its workers, since they inherit its variables.
        sized = next((one for one in self.spec.roles if one.launched_by == role.name), role)
        cpu = sized.cpu_limit or sized.cpu
        env = {
            "PYTHONUNBUFFERED": "1",
            **({"OMP_NUM_THREADS": str(max(1, int(parse_quantity(cpu)) // sized.processes))} if cpu else {}),
            **role.envs,
            environment.SECRET_NAMES: " ".join(self.spec.options.secret_envs),
            environment.JOB_ID: self.ref.submission,
            environment.NONCE: self.ref.nonce,
            environment.CHECKPOINT_DIR: checkpoint_dir,
        }
        if self.spec.pool:
            env[environment.CHECKPOINT_KEY] = self.checkpoint_key
        if seconds := self.spec.limits.stack_interval:
            env[environment.STACK_INTERVAL] = str(seconds)
        if self.earlier_runs:
            env[environment.EARLIER_RUNS] = " ".join(self.earlier_runs)
        return env
