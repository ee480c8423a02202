"""JAX: one process group, which ``jax.distributed.initialize()`` joins without arguments."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Layout, Process, RolePlan, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse


class JAX(FrameworkDefinition):
    title = "JAX"

    def roles(self, job: RoleFactory) -> list[Role]:
        worker = job.with_processes(job.role("worker"), per_gpu=True)
        gpus = worker.gpu_count or 0
        if gpus % worker.processes:
            refuse(
                f"processes_per_node is {worker.processes}, but JAX gives each process an equal share of the node's "
                f"{gpus} GPU(s). Use a number that divides gpu_count, or remove it."
            )
        return job.runnable([replace(worker, settings={"gpus_per_process": str(gpus // worker.processes)})])

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        return []

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        role, (host, port) = replica.role, layout.addresses["worker"][0]
        world_size, gpus = str(role.replicas * role.processes), int(role.settings["gpus_per_process"])
        shared = {
            "JAX_COORDINATOR_ADDRESS": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            # JAX has no variables of its own for the number of processes and this process's id. It reads Open MPI's
            # whenever this one is set, whatever its value.
            "OMPI_MCA_orte_hnp_uri": "",
            "OMPI_COMM_WORLD_SIZE": world_size,
            "WORLD_SIZE": world_size,
        }
        if host == LOOPBACK:
            # By default the coordinator listens on every interface.
            shared["JAX_COORDINATOR_BIND_ADDRESS"] = f"{host}:{port}"
        processes = []
        for local_rank, rank in enumerate(self.ranks(replica, layout.roles)):
            env = {
                **shared,
                **dict.fromkeys(["RANK", "OMPI_COMM_WORLD_RANK"], str(rank)),
                **dict.fromkeys(["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"], str(local_rank)),
            }
            if gpus > 1:
                # Otherwise JAX takes only the GPU whose number is the local rank.
                env["JAX_LOCAL_DEVICE_IDS"] = ",".join(map(str, range(local_rank * gpus, (local_rank + 1) * gpus)))
            processes.append(Process(role.argv, env, rank))
        return processes


FRAMEWORK = JAX()
