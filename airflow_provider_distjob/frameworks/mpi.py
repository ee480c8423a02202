"""MPI, Horovod and DeepSpeed: a launcher starts the ranks on the workers. ``mpi.sh`` does both sides."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.frameworks.api import LOOPBACK, Layout, Process, RolePlan, RoleReplica
from airflow_provider_distjob.frameworks.commands import simple_commands

STARTER = "starter"
"""The launcher's setting that says how ranks start: ``own`` if the command does it, else ``mpi`` or ``elastic``."""

_LAUNCHERS = {"mpirun", "mpiexec", "orterun", "prterun", "horovodrun", "deepspeed", "ds"}


def runs_a_launcher(argv: Sequence[str]) -> bool:
    # A suffix picks an implementation, as in mpirun.openmpi.
    return any(
        os.path.basename(words[0]).partition(".")[0] in _LAUNCHERS and not words[0].endswith((".sh", ".py"))
        for words in simple_commands(argv)
    )


def check(roles: Sequence[RolePlan]) -> list[str]:
    return []


def ranks(replica: RoleReplica, roles: Sequence[RolePlan]) -> Sequence[int]:
    return ()


def wire(replica: RoleReplica, layout: Layout) -> list[Process]:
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
    return [Process([*script, "launch", launcher.settings[STARTER], *launcher.argv], env, None, collects_ranks=True)]


def rehosting(before: Layout, after: Layout, notice: Mapping[str, Any] | None) -> Process:
    """What tells a running launcher of its new hosts. A script is told of those that come or go."""
    worker = after.role("worker")
    old, new = ([address.host for address in layout.addresses["worker"]] for layout in (before, after))
    changed = new[len(old) :] or old[len(new) :]
    if LOOPBACK in changed:
        changed = ["localhost"] * len(changed)
    env = {
        **(notice["envs"] if notice else {}),
        **wire(RoleReplica(after.role("launcher"), 0), after)[0].env,
        "DISTJOB_CHANGED": ",".join(f"{host}:{worker.processes}" for host in changed),
        "DISTJOB_LEAVING": " ".join(old[len(new) :]),
    }
    return Process(["/bin/sh", f"{after.library}/mpi.sh", "rehost", notice["script"] if notice else ""], env, None)
