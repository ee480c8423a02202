"""Elastic Horovod, as in Arena's ET jobs: horovodrun follows a host discovery script while the ranks run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.frameworks.api import Capability, ResizeMode
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Layout, Process, RoleReplica
from airflow_provider_distjob.frameworks.mpi import MPI, launcher_and_workers
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory

DEFAULT_MAX_WORKERS = 1000
"""Arena's default, which every elastic job shares."""


class ElasticHorovod(MPI):
    needs = frozenset({Capability.LAUNCHER, Capability.PEER_ADDRESSES})
    resize_mode = ResizeMode.UPDATE_HOSTS
    kubernetes_kinds = ("TrainingJob", "MPIJob", "VolcanoJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        fewest, most = job.options.min_workers or 1, job.options.max_workers or DEFAULT_MAX_WORKERS
        return launcher_and_workers(job, "elastic", minWorkers=fewest, maxWorkers=most)

    def host_update(self, before: Layout, after: Layout, script: Mapping[str, Any] | None) -> Process:
        worker = after.role("worker")
        old, new = ([address.host for address in layout.addresses["worker"]] for layout in (before, after))
        leaving = list((Counter(old) - Counter(new)).elements())
        changed = list((Counter(new) - Counter(old)).elements()) or leaving
        if LOOPBACK in changed:
            changed = ["localhost"] * len(changed)
        env = {
            **(script["envs"] if script else {}),
            **self.processes(RoleReplica(after.role("launcher"), 0), after)[0].env,
            "DISTJOB_CHANGED": ",".join(f"{host}:{worker.processes}" for host in changed),
            "DISTJOB_LEAVING": " ".join(leaving),
        }
        return Process(["/bin/sh", f"{after.library}/mpi.sh", "rehost", script["script"] if script else ""], env, None)


FRAMEWORK = ElasticHorovod()
