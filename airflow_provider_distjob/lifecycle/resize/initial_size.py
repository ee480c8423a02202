"""Chooses a job's number of workers, and the range in which it can be resized, when it is submitted."""

from airflow_provider_distjob.backends.api import Backend, ReportsCapacity, Resizable, StartsClusters
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.builders.elasticity import initial_elastic_state
from airflow_provider_distjob.lifecycle.actions import check_job
from airflow_provider_distjob.lifecycle.resize.capacity import capacity_source, read_capacity
from airflow_provider_distjob.lifecycle.resize.resizer import cannot_resize
from airflow_provider_distjob.spec.fields import MAX_REPLICAS
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState


def with_cluster_nodes(backend: Backend, spec: JobSpec) -> JobSpec:
    """A Ray job has ``num_nodes`` nodes only where the backend starts a cluster for it."""
    if not (definition := spec.definition.with_own_cluster()) or spec.options.manifest:
        return spec
    if isinstance(backend, StartsClusters):
        return backend.with_cluster_nodes(spec, definition)
    return spec.model_copy(update={"is_auto": False})


async def with_initial_size(backend: Backend, spec: JobSpec, log: Logger) -> JobSpec:
    spec = with_cluster_nodes(backend, spec)
    options, was_auto = spec.options, spec.is_auto
    if was_auto:
        min_nodes, max_nodes = options.min_workers or 1, options.max_workers or MAX_REPLICAS
        # Check the job first, so that its own problems are reported before any problem with reading the capacity.
        await check_job(backend, spec.resized(min_nodes), log)
        fitting, explanation = await read_capacity(backend, capacity_source(backend).worker_resources(spec), log)
        spec = spec.resized(max(min_nodes, min(fitting, max_nodes)))
        why = "as many as fit"
        if fitting > max_nodes:
            why = "max_workers allows no more"
        elif fitting < min_nodes:
            why = "the fewest allowed, which may have to wait"
        log.info("num_nodes is auto, which comes to %d: %s. %s", spec.workers, why, explanation)
    return with_elastic_range(backend, spec, None if was_auto else log)


def with_fewest_workers(backend: Backend, spec: JobSpec, log: Logger) -> JobSpec:
    """Size a job without asking the backend what is free."""
    spec = with_cluster_nodes(backend, spec)
    if spec.is_auto:
        log.warning("num_nodes is auto, which depends on what is free. This shows the fewest.")
        spec = spec.resized(spec.options.min_workers or 1)
    return with_elastic_range(backend, spec, log)


def with_elastic_range(backend: Backend, spec: JobSpec, log: Logger | None) -> JobSpec:
    size = initial_elastic_state(spec)
    obstacle: str | None = "its framework cannot change size, or its range is one size"
    if size:
        obstacle = backend.why_not_resizable(spec) if isinstance(backend, Resizable) else cannot_resize(backend)
    if obstacle and log and spec.options.given("min_workers", "max_workers"):
        log.warning("The job keeps its size, since %s: min_workers and max_workers only bound it.", obstacle)
    if obstacle or not size:
        return spec
    need = backend.worker_resources(spec) if isinstance(backend, ReportsCapacity) else None
    return spec.model_copy(update={"size": size.model_copy(update={"need": need})})


def with_size_from_last_place(spec: JobSpec, workers: int | None, size: ElasticState | None) -> JobSpec:
    """Keep what scale tasks have changed, if this place gives the job the same size and range as the last one did."""
    if not (size and size.changes and (own := spec.size)):
        return spec
    if (spec.workers, own.min_nodes, own.max_nodes) != (workers, size.min_nodes, size.max_nodes):
        return spec
    kept = own.model_copy(update={name: getattr(size, name) for name in ("workers", "nodes", "settled", "changes")})
    return (spec.resized(size.workers) if size.workers else spec).model_copy(update={"size": kept})


def with_previous_size(backend: Backend, spec: JobSpec, workers: int | None, size: ElasticState | None) -> JobSpec:
    """Give a job that is submitted again the size that it had before."""
    spec = with_cluster_nodes(backend, spec)
    auto_count = (workers or 1) if spec.is_auto else None
    count = size.workers if size else auto_count
    return (spec.resized(count) if count else spec).model_copy(update={"size": size})
