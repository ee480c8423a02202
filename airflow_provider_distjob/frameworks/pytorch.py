"""PyTorch: all ranks meet at the first node, through torch.distributed's variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition, ResizeMode
from airflow_provider_distjob.frameworks.layout import Layout, Process, RolePlan, RoleReplica, node_number
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, with_replicas
from airflow_provider_distjob.frameworks.torch_launchers import find_launcher

NODE_VARIABLE = "DISTJOB_TORCH_NODE"
"""Tells a launcher its node's place: the count of nodes, its number, its processes, and the master's host and port."""


class PyTorch(FrameworkDefinition):
    title = "PyTorch"
    needs = frozenset({Capability.MASTER_ADDRESS})
    role_names: ClassVar[Sequence[str]] = ("master", "worker")
    resize_mode = ResizeMode.RESTART
    kubernetes_kinds: ClassVar[Sequence[str]] = ("PyTorchJob", "VolcanoJob", "TrainJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        roles = []
        for role in job.runnable(with_replicas(job.role("master", replicas=0), job.role("worker"))):
            # A role's own command is a container's command, as in Kubeflow. It runs once, unless it is a launcher.
            has_own_command = job.options.roles.get(role.name, {}).keys() & {"command", "args"}
            is_launcher = find_launcher(role.argv(job.options.shell, "python")) is not None
            roles.append(job.with_processes(role, per_gpu=is_launcher or not has_own_command))
        return roles

    def command_starts_ranks(self, role: RolePlan) -> bool:
        return find_launcher(role.argv) is not None

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        nodes, problems = sum(role.replicas for role in roles), []
        for role in roles:
            if launcher := find_launcher(role.argv):
                problems += launcher.problems(nodes, role.replicas, role.processes)
        return problems

    def ranks(self, replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
        first, nodes = 0, sum(role.replicas for role in roles)
        for role in roles:
            launcher = find_launcher(role.argv)
            processes = launcher.processes_per_node(nodes, role.processes) if launcher else role.processes
            if processes is None or (launcher and not launcher.numbers_ranks_by_node):
                break
            if role.name == replica.role.name:
                first += replica.number * processes
                return range(first, first + processes)
            first += role.replicas * processes
        return ()

    def default_variables(self, role: RolePlan) -> dict[str, str]:
        # These are torchrun's defaults. Without the second, every rank would start a thread for each core.
        return {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **({"OMP_NUM_THREADS": "1"} if role.processes > 1 else {})}

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        role, roles = replica.role, layout.roles
        master, node = layout.addresses[roles[0].name][0], str(node_number(replica, roles))
        nodes, world_size = sum(one.replicas for one in roles), sum(one.replicas * one.processes for one in roles)
        rendezvous = {
            "NNODES": str(nodes),
            "NODE_RANK": node,
            "NPROC_PER_NODE": str(role.processes),
            "MASTER_ADDR": master.host,
            "MASTER_PORT": str(master.port),
        }
        node_env = {
            **rendezvous,
            # torchrun takes the defaults of its flags from these.
            **{f"PET_{name}": value for name, value in rendezvous.items()},
            NODE_VARIABLE: " ".join(rendezvous.values()),
            "WORLD_SIZE": str(world_size),
            "LOCAL_WORLD_SIZE": str(role.processes),
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": str(nodes),
        }
        rank_env = {
            **node_env,
            "ROLE_NAME": "default",
            "ROLE_WORLD_SIZE": str(world_size),
            # Lightning and others take this to mean that their processes have been started for them.
            "TORCHELASTIC_RUN_ID": layout.job_id,
            # A rank that fails is never restarted within its job.
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
        }
        launcher, ranks = find_launcher(role.argv), self.ranks(replica, roles)
        # With one process on each node, Accelerate and the commands around it can go by a rank's variables.
        if launcher and not (launcher.name == "accelerate" and len(ranks) == role.processes == 1):
            ranks = ()
        return [
            Process(role.argv, {**rank_env, "RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local)}, rank)
            for local, rank in enumerate(ranks)
        ] or [Process(role.argv, node_env, rank=None)]


FRAMEWORK = PyTorch()
