"""PyTorch: all ranks meet at the first node, through torch.distributed's variables."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import ClassVar

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition, ResizeMode
from airflow_provider_distjob.frameworks.commands import simple_commands
from airflow_provider_distjob.frameworks.layout import Layout, Process, RolePlan, RoleReplica, node_number
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, with_replicas

_TORCHRUN_SWITCHES = {"standalone", "m", "module", "no-python", "run-path"}


class PyTorch(FrameworkDefinition):
    title = "PyTorch"
    needs = frozenset({Capability.MASTER_ADDRESS})
    role_names: ClassVar[Sequence[str]] = ("master", "worker")
    resize_mode = ResizeMode.RESTART
    kubernetes_kinds: ClassVar[Sequence[str]] = ("PyTorchJob", "VolcanoJob", "TrainJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        roles = []
        for role in job.runnable(with_replicas(job.role("master", replicas=0), job.role("worker"))):
            # A role's own command is a container's command, as in Kubeflow. It runs once, unless it is torchrun.
            has_own_command = job.options.roles.get(role.name, {}).keys() & {"command", "args"}
            is_torchrun = _torchrun_flags(role.argv(job.options.shell, "python")) is not None
            roles.append(job.with_processes(role, per_gpu=is_torchrun or not has_own_command))
        return roles

    def command_starts_ranks(self, role: RolePlan) -> bool:
        return _torchrun_flags(role.argv) is not None

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        nodes, problems = sum(role.replicas for role in roles), []
        for role in roles:
            flags = _torchrun_flags(role.argv) or {}
            # A shell variable can differ from node to node, and so can the command of a role with one node.
            for flag in sorted({"standalone", "node-rank"} & flags.keys()):
                if "$" not in flags[flag] and (nodes if flag == "standalone" else role.replicas) > 1:
                    problems.append(
                        f"command: torchrun's --{flag} keeps the {nodes} nodes from finding each other. "
                        "Remove it: the rendezvous is set for you."
                    )
            if flags.get("nnodes", "").isdecimal() and int(flags["nnodes"]) != nodes:
                problems.append(
                    f"command: torchrun's --nnodes={flags['nnodes']} differs from the job's {nodes} node(s). "
                    "Remove the flag and set num_nodes."
                )
        return problems

    def ranks(self, replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
        first = 0
        for role in roles:
            flags = _torchrun_flags(role.argv) or {}
            processes = flags.get("nproc-per-node", str(role.processes))
            if not processes.isdecimal() or flags.get("rdzv-backend", "static") != "static":
                break
            if role.name == replica.role.name:
                first += replica.number * int(processes)
                return range(first, first + int(processes))
            first += role.replicas * int(processes)
        return ()

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        role, roles = replica.role, layout.roles
        master, node = layout.addresses[roles[0].name][0], str(node_number(replica, roles))
        rendezvous = {
            "MASTER_ADDR": master.host,
            "MASTER_PORT": str(master.port),
            "NNODES": str(sum(one.replicas for one in roles)),
            "NODE_RANK": node,
            "NPROC_PER_NODE": str(role.processes),
        }
        node_env = {
            **rendezvous,
            # torchrun takes the defaults of its flags from these.
            **{f"PET_{name}": value for name, value in rendezvous.items()},
            "WORLD_SIZE": str(sum(one.replicas * one.processes for one in roles)),
            "LOCAL_WORLD_SIZE": str(role.processes),
            "GROUP_RANK": node,
        }
        if self.command_starts_ranks(role):
            return [Process(role.argv, node_env, rank=None)]
        return [
            Process(role.argv, {**node_env, "RANK": str(rank), "LOCAL_RANK": str(local_rank)}, rank)
            for local_rank, rank in enumerate(self.ranks(replica, roles))
        ] or [Process(role.argv, node_env, rank=None)]


def _torchrun_flags(argv: Sequence[str]) -> dict[str, str] | None:
    """The flags given to torchrun, or None if the command does not run torchrun."""
    for words in simple_commands(argv):
        if os.path.basename(words[0]) == "torchrun":
            return _flags(words[1:])
        if words[1:3] in (["-m", "torch.distributed.run"], ["-m", "torch.distributed.launch"]):
            return _flags(words[3:])
    return None


def _flags(words: list[str]) -> dict[str, str]:
    flags: dict[str, str] = {}
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).lstrip("-").partition("=")
        name = name.replace("_", "-")
        if not equals and name not in _TORCHRUN_SWITCHES and words and not words[0].startswith("-"):
            value = words.pop(0)
        flags[name] = value
    return flags


FRAMEWORK = PyTorch()
