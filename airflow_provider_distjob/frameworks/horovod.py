"""Horovod at a fixed size: an MPI job, without the options that only MPIJobBuilder has."""

from airflow_provider_distjob.frameworks.mpi import MPI, launcher_and_workers
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory


class Horovod(MPI):
    def roles(self, job: RoleFactory) -> list[Role]:
        return launcher_and_workers(job)


FRAMEWORK = Horovod()
