"""MPI: a launcher starts the ranks on the workers. ``mpi.sh`` runs on both sides."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition, ResizeMode
from airflow_provider_distjob.frameworks.commands import commands_of
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Layout, Process, RolePlan, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory

STARTER = "starter"
"""The launcher's setting that says how ranks start: ``own`` if the command does it, else ``mpi`` or ``elastic``."""

_LAUNCHERS = {"mpirun", "mpiexec", "orterun", "prterun", "horovodrun", "deepspeed", "ds"}
_SSH_PORT = 2222


class MPI(FrameworkDefinition):
    title = "MPI"
    needs = frozenset({Capability.LAUNCHER})
    role_names = ("launcher", "worker")
    resize_mode = ResizeMode.RESTART
    kubernetes_kinds = ("MPIJob", "VolcanoJob", "TrainingJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        launcher, worker = launcher_and_workers(job)
        return [
            replace(launcher, mounts_claims=job.options.enable_mount_pvc_on_launcher),
            replace(worker, gpu_topology=job.options.enable_gpu_topology),
        ]

    def check(self, roles: Sequence[RolePlan]) -> list[str]:
        return []

    def ranked_roles(self, roles: Sequence[RolePlan]) -> list[RolePlan]:
        return []  # The launcher numbers the ranks when it starts them.

    def command_starts_ranks(self, role: RolePlan) -> bool:
        return role.settings.get(STARTER) == "own"

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        launcher, worker, workers = layout.role("launcher"), layout.role("worker"), layout.addresses["worker"]
        on_one_machine = workers[0].host == LOOPBACK
        if on_one_machine and replica.role is worker:
            return []
        world_size = worker.replicas * worker.processes
        env = {
            "DISTJOB_HOSTS": "localhost" if on_one_machine else " ".join(address.host for address in workers),
            "DISTJOB_SLOTS": str(world_size if on_one_machine else worker.processes),
            "DISTJOB_SSH_PORT": "" if on_one_machine else str(workers[0].port),
            "DISTJOB_PYTHON": layout.python,
            "WORLD_SIZE": str(world_size),
            "NNODES": str(worker.replicas),
            "NPROC_PER_NODE": str(worker.processes),
            # For ranks that also use torch.distributed. The worker's own port is taken by sshd.
            "MASTER_ADDR": workers[0].host,
            "MASTER_PORT": str(layout.addresses["launcher"][0].port),
        }
        script = ["/bin/sh", f"{layout.library}/mpi.sh"]
        if replica.role is worker:
            return [Process([*script, "serve"], env, rank=None)]
        argv = [*script, "launch", launcher.settings[STARTER], *launcher.argv]
        return [Process(argv, env, rank=None, collects_ranks=True)]


def launcher_and_workers(job: RoleFactory, starter: str = "mpi", **envs: int) -> list[Role]:
    port = job.options.ssh_port or _SSH_PORT
    variables = {name: str(value) for name, value in {**envs, "targetport": port}.items()}
    launcher = job.role("launcher", replicas=1, gpu_count=0, envs=variables)
    worker = job.role("worker", runs_function=False, decides=False, launched_by="launcher", port=port, envs=variables)
    is_launcher = _runs_a_launcher(launcher.argv(job.options.shell, "python"))
    where = job.options.command_runs_on or ("launcher" if is_launcher else "ranks")
    launcher = replace(launcher, settings={STARTER: "own" if where == "launcher" else starter})
    worker = job.with_processes(job.without_command(worker), per_gpu=True)
    return job.runnable([launcher, worker], allow_entry_point=False)


def _runs_a_launcher(argv: Sequence[str]) -> bool:
    # A suffix picks an implementation, as in mpirun.openmpi.
    return any(
        command.program.partition(".")[0] in _LAUNCHERS and not command.program.endswith((".sh", ".py"))
        for command in commands_of(argv)
    )


FRAMEWORK = MPI()
