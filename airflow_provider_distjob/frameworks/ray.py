"""Ray: one driver, which starts its own workers on a Ray cluster."""

import math
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import Layout, Process, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse
from airflow_provider_distjob.sizing.quantities import parse_quantity

CPUS_VARIABLE = "DISTJOB_RAY_CPUS"
"""How many CPUs to give a Ray cluster that is started just for this job."""


class Ray(FrameworkDefinition):
    title = "a Ray driver"
    needs = frozenset({Capability.RAY_CLUSTER})
    role_names = ("driver",)
    applies_options = ("cpu",)

    def roles(self, job: RoleFactory) -> list[Role]:
        if (nodes := job.options.worker_count) != 1:
            refuse(f"num_nodes is {nodes}, but a Ray driver runs once, and starts its own workers. Remove it.")
        driver = job.with_processes(job.role("driver"))
        settings = {CPUS_VARIABLE: str(math.ceil(parse_quantity(driver.cpu)))} if driver.cpu else {}
        return job.runnable([replace(driver, settings=settings)], allow_entry_point=False)

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        argv = [layout.python, "-m", "airflow_provider_distjob.runtime.ray.local_cluster", *replica.role.argv]
        return self.single_process(replica, layout, argv, replica.role.settings)


FRAMEWORK = Ray()
