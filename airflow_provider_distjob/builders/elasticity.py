"""Which jobs can be resized, and within what range."""

from __future__ import annotations

from airflow_provider_distjob.spec.config import Framework
from airflow_provider_distjob.spec.fields import MAX_REPLICAS
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState

DEFAULT_MAX_WORKERS = 1000
"""As in Arena."""

WHAT_IS_ELASTIC = (
    "A PyTorch, MPI, Horovod or DeepSpeed job, or a Volcano job of one task, is elastic if its min_workers or "
    "max_workers leave room for more than one size. An ET job and an actor pool always are."
)


def initial_elastic_state(spec: JobSpec) -> ElasticState | None:
    """None for a job whose size is fixed."""
    options, pool = spec.options, spec.function and spec.function.pool
    if pool:
        min_nodes, max_nodes = pool.get("min_workers", 1), pool.get("max_workers", MAX_REPLICAS)
        return ElasticState.of(None, min_nodes, max_nodes, leader_replica=f"{spec.roles[0].name}-0", is_pool=True)
    is_et = spec.framework is Framework.ET
    can_re_form = spec.wiring in ("pytorch", "mpi") or (spec.wiring == "volcano" and len(spec.roles) == 1)
    if not can_re_form or not spec.scalable_role or not (is_et or options.given("min_workers", "max_workers")):
        return None
    fixed = spec.workers - spec.scalable_role.replicas
    min_nodes, max_nodes = max(options.min_workers or 1, fixed + 1), options.max_workers or DEFAULT_MAX_WORKERS
    size = ElasticState.of(
        spec.workers, min_nodes, max_nodes, leader_replica=f"{spec.master_role.name}-0", accepts_script=is_et
    )
    return size if size.min_nodes < size.max_nodes else None
