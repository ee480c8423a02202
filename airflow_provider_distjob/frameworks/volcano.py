"""Volcano: tasks that know each other's hosts, with the variables of Volcano's env, svc and pytorch plugins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.frameworks.layout import Layout, Process, RoleReplica
from airflow_provider_distjob.frameworks.pytorch import PyTorch
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse


class Volcano(PyTorch):
    needs = frozenset({Capability.PEER_ADDRESSES})
    role_names = ()
    kubernetes_kinds = ("VolcanoJob",)
    default_kubernetes_kind = "VolcanoJob"

    def roles(self, job: RoleFactory) -> list[Role]:
        options = job.options
        shared = {"replicas": options.task_replicas, "cpu": options.task_cpu, "memory": options.task_memory}
        roles = [
            job.role(f"{options.task_name}-{number}", image=image, port=options.task_port, **shared)
            for number, image in enumerate(options.task_images or [None])
        ]
        if not options.command and not job.has_function and not any(role.image or role.command for role in roles):
            refuse("there is nothing to run. Give task_images, a command or a python_callable.")
        return [job.with_processes(role) for role in roles]

    def scalable_role(self, roles: Sequence[Role]) -> Role | None:
        return roles[-1] if roles else None

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        env = {"VC_TASK_INDEX": str(replica.number)}
        for task, addresses in layout.addresses.items():
            prefix = f"VC_{task.upper().replace('-', '_')}"
            env[f"{prefix}_HOSTS"] = ",".join(address.host for address in addresses)
            env[f"{prefix}_PORTS"] = ",".join(str(address.port) for address in addresses)
            env[f"{prefix}_NUM"] = str(len(addresses))
        return [replace(process, env={**process.env, **env}) for process in super().processes(replica, layout)]


FRAMEWORK = Volcano()
