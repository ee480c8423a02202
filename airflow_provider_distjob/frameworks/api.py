"""What a framework declares: its roles, the variables of its processes, and what it needs from a backend."""

from __future__ import annotations

import abc
import enum
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from airflow_provider_distjob.frameworks.layout import Layout, Process, RolePlan, RoleReplica, node_number
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory


class Capability(enum.Enum):
    """Something that a framework may need and a backend may offer. The value is how an error describes it."""

    MASTER_ADDRESS = "torch.distributed's variables"
    TF_CONFIG = "TF_CONFIG"
    PEER_ADDRESSES = "the addresses of its nodes before they start"
    LAUNCHER = "a launcher that starts processes on other nodes"
    RAY_CLUSTER = "Ray"


class ResizeMode(enum.Enum):
    RESTART = "All ranks are started again at the new size. The job is elastic if it is given a range."
    UPDATE_HOSTS = "The ranks keep running and their launcher gets a new list of hosts. The job is always elastic."


class FrameworkDefinition(abc.ABC):
    """The defaults describe a job of identical workers with one process each. No method does any I/O."""

    title: ClassVar[str]
    """What errors call it."""
    needs: ClassVar[frozenset[Capability]] = frozenset({Capability.PEER_ADDRESSES})
    can_also_use: ClassVar[frozenset[Capability]] = frozenset()
    """Other ways of starting the ranks, for a backend that starts them itself, as Azure ML does."""
    role_names: ClassVar[Sequence[str]] = ("worker",)
    """The keys that the option ``roles`` may have. Empty if other options name the roles."""
    resize_mode: ClassVar[ResizeMode | None] = None
    applies_options: ClassVar[Sequence[str]] = ()
    """Resource options that the framework applies itself, so that they have an effect on every backend."""
    kubernetes_kinds: ClassVar[Sequence[str]] = ("VolcanoJob",)
    """The custom resources that can hold the job. The first is what ``kubernetes_kind="native"`` means."""
    default_kubernetes_kind: ClassVar[str] = "Job"
    has_replaceable_workers: ClassVar[bool] = False
    """Whether the nodes that serve the first one may come and go. Each process then says when its node has started."""

    def roles(self, job: RoleFactory) -> list[Role]:
        """The roles that the job's options describe. The role of rank 0 comes first."""
        return job.runnable([job.with_processes(job.role("worker"))])

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        """One line for each problem with these roles."""
        if (processes := max(role.processes for role in roles)) > 1:
            return [
                f"processes_per_node is {processes}, but {self.title} runs one process on a node, with all of its GPUs."
                " Remove it, or add nodes."
            ]
        return []

    def ranked_roles(self, roles: Sequence[RolePlan]) -> list[RolePlan]:
        """The roles whose processes are ranks, in order. The others serve them, as a parameter server does."""
        return [role for role in roles if role.decides]

    def ranks(self, replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
        """The ranks that run on a node. Empty if it has none, or if they are known only once the job runs."""
        node, each = node_number(replica, self.ranked_roles(roles)), replica.role.processes
        return () if node is None else range(node * each, (node + 1) * each)

    @abc.abstractmethod
    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        """The processes to start on a node, each with the variables through which it finds the others."""

    def default_variables(self, role: RolePlan) -> dict[str, str]:
        """Variables for the role's processes that yield to the job's, the image's and the machine's."""
        return {}

    def command_starts_ranks(self, role: RolePlan) -> bool:
        """True if the role's command is a launcher such as torchrun or mpirun."""
        return False

    def scalable_role(self, roles: Sequence[Role]) -> Role | None:
        """The role whose number of replicas ``num_nodes`` sets."""
        return next((role for role in roles if role.name in ("worker", "executor")), None)

    def host_update(self, before: Layout, after: Layout, script: Mapping[str, Any] | None) -> Process:
        """With ``ResizeMode.UPDATE_HOSTS``, the process that gives a running launcher its new hosts."""
        raise NotImplementedError

    def fewest_workers(self, roles: Sequence[RolePlan]) -> int | None:
        """With ``has_replaceable_workers``, the number of workers with which the job can start."""
        return None

    def with_own_cluster(self) -> FrameworkDefinition | None:
        """For a framework that runs on a cluster of its kind, the definition of a job that brings one."""
        return None

    def variant(self, roles: Sequence[Role | RolePlan]) -> FrameworkDefinition:
        """The definition that applies to these roles, for a framework that can be started in more than one way."""
        return self

    def single_process(
        self, replica: RoleReplica, layout: Layout, argv: Sequence[str], env: Mapping[str, str]
    ) -> list[Process]:
        """A node's only process, with the standard variables added. A process that is no rank gets ``RANK=-1``."""
        ranked = self.ranked_roles(layout.roles)
        rank, world_size = node_number(replica, ranked), sum(role.replicas for role in ranked)
        standard = {"RANK": str(-1 if rank is None else rank), "WORLD_SIZE": str(world_size), "LOCAL_RANK": "0"}
        return [Process(argv, {**env, **standard}, rank)]
