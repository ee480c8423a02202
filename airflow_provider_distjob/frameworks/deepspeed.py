"""DeepSpeed: an MPI-style job if its command is a launcher, and otherwise a PyTorch job, which needs no ssh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import RolePlan
from airflow_provider_distjob.frameworks.mpi import MPI, STARTER, launcher_and_workers
from airflow_provider_distjob.frameworks.pytorch import PyTorch
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse


class DeepSpeedWithoutLauncher(PyTorch):
    can_also_use = frozenset({Capability.LAUNCHER})


class DeepSpeed(MPI):
    can_also_use = frozenset({Capability.MASTER_ADDRESS})

    def roles(self, job: RoleFactory) -> list[Role]:
        launcher, worker = launcher_and_workers(job, NCCL_ASYNC_ERROR_HANDLING=1)
        if launcher.settings[STARTER] == "own":
            return [launcher, worker]
        if job.options.ssh_port or "launcher" in job.options.roles:
            refuse("ssh_port and the role launcher are for a command that runs deepspeed, and this runs on every rank.")
        worker = replace(worker, command=launcher.command, runs_function=job.has_function)
        return [replace(worker, decides=True, launched_by=None, port=None)]

    def variant(self, roles: Sequence[Role | RolePlan]) -> FrameworkDefinition:
        return self if any(role.name == "launcher" for role in roles) else DeepSpeedWithoutLauncher()


FRAMEWORK = DeepSpeed()
