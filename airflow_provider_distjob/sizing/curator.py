"""Sizing functions with NeMo Curator's interface. Those that query a cluster need ``ray.init()`` first."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_provider_distjob.exceptions import NoResourcesAvailableError
from airflow_provider_distjob.sizing import ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, Node, Sizing, Stage, size_pool, subtract, total_of

log = logging.getLogger(__name__)


def get_available_actor_pool_resources(
    reserved_cpus: float = 0.0, reserved_gpus: float = 0.0, ignore_head_node: bool = False
) -> tuple[float, float]:
    """The free CPUs and GPUs of the cluster, less the reservation, and never below 0."""
    nodes = ray_capacity.live_nodes(ignore_head_node=ignore_head_node)
    return subtract(total_of([node.free for node in nodes]), Amounts(reserved_cpus, reserved_gpus))[:2]


def update_resource_baseline(
    resource_baseline: Sequence[float],
    reserved_cpus: float = 0.0,
    reserved_gpus: float = 0.0,
    ignore_head_node: bool = False,
) -> tuple[float, float]:
    """The most CPUs and the most GPUs that have been seen free, now included."""
    cpus, gpus = get_available_actor_pool_resources(reserved_cpus, reserved_gpus, ignore_head_node)
    return max(resource_baseline[0], cpus), max(resource_baseline[1], gpus)


def calculate_optimal_actors_for_resources(
    stage: Stage | Any, num_tasks: int, available_resources: Sequence[float], ignore_head_node: bool = False
) -> int:
    """How many actors fit these CPUs and GPUs, taken as one node. Only ``num_workers_per_node`` needs a cluster.

    :param stage: a :class:`Stage`, or a stage of Curator's.
    :raises NoResourcesAvailableError: if there is work, and no actor fits.
    """
    return _actor_count(_size_for_totals(_as_stage(stage), num_tasks, available_resources, ignore_head_node))


def calculate_optimal_actors_for_stage(
    stage: Stage | Any,
    num_tasks: int,
    reserved_cpus: float = 0.0,
    reserved_gpus: float = 0.0,
    ignore_head_node: bool = False,
) -> int:
    """How many actors can be placed now. A cluster with no workers gets 1, so that its autoscaler sees demand.

    :raises NoResourcesAvailableError: if there is work, and no actor fits.
    """
    nodes = ray_capacity.live_nodes(ignore_head_node=ignore_head_node)
    sizing = size_pool(nodes, _as_stage(stage), num_tasks, Amounts(reserved_cpus, reserved_gpus))
    if sizing.none_fits and not any(node.total.cpus or node.total.gpus for node in nodes):
        log.info("%s The cluster has no workers, so 1 actor is to wait for its autoscaler.", sizing.explanation)
        return 1
    return _actor_count(sizing)


def calculate_optimal_actors_for_stage_with_wait(
    stage: Stage | Any,
    num_tasks: int,
    resource_baseline: Sequence[float],
    reserved_cpus: float = 0.0,
    reserved_gpus: float = 0.0,
    ignore_head_node: bool = False,
    timeout: float = 5.0,
    interval: float = 0.2,
) -> int:
    """Wait until as many actors fit as the baseline would hold, or until the timeout, and return how many fit.

    While none fits, the autoscaler is shown the demand for one.

    :raises TimeoutError: if none fits by the timeout.
    """
    if timeout < 0 or interval <= 0:
        raise ValueError(f"timeout is {timeout} and interval {interval}, but must be at least 0 and above 0.")
    stage, deadline = _as_stage(stage), time.monotonic() + timeout
    target = max(1, _size_for_totals(stage, num_tasks, resource_baseline, ignore_head_node).actors)

    def measure() -> Sizing:
        nodes = ray_capacity.live_nodes(ignore_head_node=ignore_head_node)
        return size_pool(nodes, stage, num_tasks, Amounts(reserved_cpus, reserved_gpus))

    sizing = measure()
    if sizing.none_fits and timeout:
        with _demand_for(stage) as is_met:
            while not sizing.actors and not is_met() and time.monotonic() < deadline:
                time.sleep(min(interval, max(0, deadline - time.monotonic())))
                sizing = measure()
        # Ray frees the placement group's resources a moment after its removal.
        time.sleep(min(interval, 0.2))
        sizing = measure()
    while sizing.actors < min(target, sizing.wanted) and time.monotonic() < deadline:
        time.sleep(min(interval, max(0, deadline - time.monotonic())))
        sizing = measure()
    if sizing.none_fits:
        raise TimeoutError(f"No actor fitted within {timeout:g} s. {sizing.explanation}")
    return _actor_count(sizing)


def create_named_ray_actor_pool_stage_adapter(stage: Any, cls: type) -> Any:
    """Make ``cls`` a Ray actor class that the dashboard shows under the stage's name.

    :param stage: a :class:`Stage`, whose ``name`` is taken; or a class, function or instance, whose own name is.
    """
    import ray

    name = stage.name if isinstance(stage, Stage) else getattr(stage, "__name__", type(stage).__name__)
    plain = getattr(cls, "__ray_actor_class__", cls)
    return ray.remote(type(name, (plain,), {}))


@contextlib.contextmanager
def _demand_for(stage: Stage) -> Iterator[Any]:
    """Ask the autoscaler for one actor's resources, and yield a function that tells whether they have arrived.

    A placement group is used because, unlike ``request_resources``, it ends with the job.
    """
    import ray

    group = ray.util.placement_group([{"CPU": stage.cpus or 0.0001, "GPU": stage.gpus}])
    try:
        yield lambda: ray.util.placement_group_table(group)["state"] == "CREATED"
    finally:
        ray.util.remove_placement_group(group)


def _size_for_totals(stage: Stage, num_tasks: int, resources: Sequence[float], ignore_head_node: bool) -> Sizing:
    node_count = None
    if stage.num_workers_per_node is not None:
        node_count = len(ray_capacity.live_nodes(ignore_head_node=ignore_head_node))
    amounts = Amounts(*resources)
    return size_pool([Node("all", amounts, amounts)], stage, num_tasks, node_count=node_count)


def _actor_count(sizing: Sizing) -> int:
    if sizing.none_fits:
        raise NoResourcesAvailableError(sizing.explanation)
    log.info("%s", sizing.explanation)
    return sizing.actors


def _as_stage(stage: Any) -> Stage:
    if isinstance(stage, Stage):
        return stage
    # Curator's stages keep their needs in `resources`, and their counts may be methods.
    counts = {name: getattr(stage, name, None) for name in ("batch_size", "num_workers", "num_workers_per_node")}
    resources = getattr(stage, "resources", stage)
    called = {name: count() if callable(count) else count for name, count in counts.items()}
    return Stage(stage.name, resources.cpus, resources.gpus, **called)
