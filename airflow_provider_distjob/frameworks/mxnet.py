"""MXNet: servers and workers that meet at a scheduler, or a tuner with its tracker and servers."""

import json
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Layout, Process, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse, with_replicas

ROLES_BY_MODE = {"MXTrain": ("worker", "scheduler", "server"), "MXTune": ("tuner", "tunertracker", "tunerserver")}
_SERVER_KEY = "tuner-server-key"
# A scheduler exits with 0 even when a worker has died, and a controller takes that for the job's success.
_OUTLAST_THE_WORKERS = '"$@" || exit; while sleep 3600; do :; done'


class MXNet(FrameworkDefinition):
    title = "MXNet"
    role_names = (*ROLES_BY_MODE["MXTrain"], *ROLES_BY_MODE["MXTune"])
    kubernetes_kinds = ("MXJob", "VolcanoJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        mode, roles = job.options.mode, []
        deciding, *serving = ROLES_BY_MODE[mode]
        if unknown := sorted(job.options.roles.keys() - {deciding, *serving}):
            refuse(f"mode is {mode}, whose roles are {', '.join([deciding, *serving])}, not {unknown[0]}.")
        # Training needs a scheduler and a server. For tuning, the tracker and the servers are optional.
        helper = {"replicas": 1 if mode == "MXTrain" else 0, "runs_function": False, "decides": False, "gpu_count": 0}
        for role in with_replicas(job.role(deciding), *(job.role(name, **helper) for name in serving)):
            key = (role.pod_template.get("metadata") or {}).get("annotations", {}).get(_SERVER_KEY)
            roles.append(job.with_processes(replace(role, settings={_SERVER_KEY: key} if key else {})))
        return job.runnable(roles)

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        role, addresses = replica.role, layout.addresses
        config = {
            "cluster": {
                name: [{"url": host, "port": port} for host, port in role_addresses]
                for name, role_addresses in addresses.items()
            },
            "labels": {one.name: one.settings.get(_SERVER_KEY, "") for one in layout.roles},
            "task": {"type": role.name, "index": replica.number},
        }
        env = {"MX_CONFIG": json.dumps(config, separators=(",", ":"))}
        if "scheduler" in addresses:
            scheduler = addresses["scheduler"][0]
            env.update(
                DMLC_ROLE=role.name,
                DMLC_PS_ROOT_URI=scheduler.host,
                DMLC_PS_ROOT_PORT=str(scheduler.port),
                DMLC_NUM_SERVER=str(len(addresses.get("server", ()))),
                DMLC_NUM_WORKER=str(len(addresses.get("worker", ()))),
            )
            env.update({"DMLC_NODE_HOST": LOOPBACK} if scheduler.host == LOOPBACK else {"DMLC_USE_KUBERNETES": "1"})
            if role.name == "worker":
                env["DMLC_WORKER_ID"] = str(replica.number)
        argv = role.argv
        if role.name in ("scheduler", "server"):
            # Importing MXNet is what starts either.
            argv = argv or [layout.python, "-c", "import mxnet"]
        if role.name == "scheduler":
            argv = ["/bin/sh", "-c", _OUTLAST_THE_WORKERS, "sh", *argv]
        return self.single_process(replica, layout, argv, env)


FRAMEWORK = MXNet()
