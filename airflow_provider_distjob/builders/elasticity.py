"""Which jobs can be resized, and within what range."""

from airflow_provider_distjob.frameworks.api import ResizeMode
from airflow_provider_distjob.frameworks.et import DEFAULT_MAX_WORKERS
from airflow_provider_distjob.spec.fields import MAX_REPLICAS
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState

WHAT_IS_ELASTIC = (
    "A PyTorch, MPI, Horovod or DeepSpeed job, or a Volcano job of one task, is elastic if its min_workers or "
    "max_workers leave room for more than one size. An ET job, an actor pool and a Ray job on Kubernetes always are."
)


def initial_elastic_state(spec: JobSpec) -> ElasticState | None:
    """The size and range with which a job starts, or None if its size is fixed."""
    options, pool = spec.options, spec.pool
    if spec.definition.has_replaceable_workers:
        return ElasticState.of(spec.workers, options.min_workers or 1, options.max_workers or MAX_REPLICAS)
    if pool:
        min_nodes, max_nodes = pool.get("min_workers", 1), pool.get("max_workers", MAX_REPLICAS)
        return ElasticState.of(None, min_nodes, max_nodes, leader_replica=f"{spec.roles[0].name}-0", is_pool=True)
    mode = spec.definition.resize_mode
    updates_hosts = mode is ResizeMode.UPDATE_HOSTS
    is_wanted = updates_hosts or options.given("min_workers", "max_workers")
    if not (mode and is_wanted and spec.scalable_role and spec.has_one_worker_role):
        return None
    fixed = spec.workers - spec.scalable_role.replicas
    min_nodes, max_nodes = max(options.min_workers or 1, fixed + 1), options.max_workers or DEFAULT_MAX_WORKERS
    size = ElasticState.of(
        spec.workers, min_nodes, max_nodes, leader_replica=f"{spec.master_role.name}-0", accepts_script=updates_hosts
    )
    return size if size.min_nodes < size.max_nodes else None
