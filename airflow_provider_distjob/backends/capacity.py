"""What a job's workers need, and how many such workers fit."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.sizing.core import Amounts, Node, slots, total_of
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import WorkerResources


class Capacity(NamedTuple):
    workers: int
    explanation: str

    @classmethod
    def on(cls, nodes: Sequence[Node], need: WorkerResources) -> Self:
        each, beside = Amounts(need.cpus, need.gpus, need.memory), Amounts(*need.beside)
        count, limit = slots(nodes, each, beside)
        free = total_of([node.free for node in nodes])
        text = f"{count} worker(s) of {each} fit, limited by {limit}. Free on {len(nodes)} node(s): {free}."
        if any(beside):
            text += f" Reserved for the job's other roles: {beside}."
        return cls(count, text)


def amounts_of(role: Role) -> Amounts:
    cpus, memory = role.cpu or role.cpu_limit, role.memory or role.memory_limit
    return Amounts(float(parse_quantity(cpus or "0")), role.gpu_count or 0, float(parse_quantity(memory or "0")))


def requested_resources(spec: JobSpec) -> WorkerResources:
    """What the job's options ask for, for one worker and for all other roles together."""
    worker = spec.worker_role
    others = [[role.replicas * part for part in amounts_of(role)] for role in spec.roles if role is not worker]
    cpus, gpus, memory = (sum(parts) for parts in zip((0, 0, 0), *others, strict=True))
    each = amounts_of(worker)._asdict()
    return WorkerResources(**each, node_selectors=worker.node_selectors, beside=(cpus, gpus, memory))
