"""TensorFlow: every node reads the cluster, and its own place in it, from ``TF_CONFIG``."""

import json
from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_distjob.frameworks.api import Capability, FrameworkDefinition
from airflow_provider_distjob.frameworks.layout import Layout, Process, RolePlan, RoleReplica
from airflow_provider_distjob.frameworks.roles import Role, RoleFactory, refuse, with_replicas

_ROLE_OPTIONS = ("port", "cpu", "cpu_limit", "memory", "memory_limit")


class TensorFlow(FrameworkDefinition):
    title = "TensorFlow"
    needs = frozenset({Capability.TF_CONFIG})
    role_names = ("chief", "worker", "ps", "evaluator")
    kubernetes_kinds = ("TFJob", "VolcanoJob")

    def roles(self, job: RoleFactory) -> list[Role]:
        options, roles = job.options, with_replicas(*(_role(job, name) for name in self.role_names))
        names = {role.name for role in roles}
        for absent in sorted({*self.role_names} - names):
            its_options = [name for name in type(options).model_fields if name.startswith(f"{absent}_")]
            unused = [name for name in options.given(*its_options) if name != "worker_count"]
            if absent in options.role_sequence:
                unused.append("role_sequence")
            if unused:
                refuse(
                    f"{', '.join(unused)} concerns the role {absent}, and the job has none. Add one, or remove that."
                )
        # When a chief coordinates parameter servers, the workers only serve it and never exit.
        deciding = {"chief"} if {"chief", "ps"} <= names else {"chief", "worker"}
        return job.runnable([job.with_processes(replace(role, decides=role.name in deciding)) for role in roles])

    def ranked_roles(self, roles: Sequence[RolePlan]) -> list[RolePlan]:
        return [role for name in ("chief", "worker") for role in roles if role.name == name]

    def processes(self, replica: RoleReplica, layout: Layout) -> list[Process]:
        # The evaluator only reads checkpoints. If it were listed in the cluster, the others would wait for it.
        cluster = {
            role: [f"{host}:{port}" for host, port in addresses]
            for role, addresses in layout.addresses.items()
            if role != "evaluator"
        }
        task = {"type": replica.role.name, "index": replica.number}
        config = json.dumps({"cluster": cluster, "task": task, "environment": "cloud"}, separators=(",", ":"))
        return self.single_process(replica, layout, replica.role.argv, {"TF_CONFIG": config})


def _role(job: RoleFactory, name: str) -> Role:
    options, sequence = job.options, job.options.role_sequence
    counts = {"chief": options.enable_chief, "ps": options.ps_count, "evaluator": options.enable_evaluator}
    return job.role(
        name,
        replicas=int(counts.get(name, options.worker_count)),
        stage=sequence.index(name) if name in sequence else len(sequence),
        image=options.ps_image if name == "ps" else options.worker_image,
        gpu_count=options.ps_gpu if name == "ps" else None,
        node_selectors=getattr(options, f"{name}_selectors") or None,
        **{key: getattr(options, f"{name}_{key}", None) for key in _ROLE_OPTIONS},
    )


FRAMEWORK = TensorFlow()
