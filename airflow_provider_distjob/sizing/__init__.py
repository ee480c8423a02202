"""How many actors fit a cluster. The functions have the names and arguments of NeMo Curator's."""

from airflow_provider_distjob.sizing.core import Stage
from airflow_provider_distjob.sizing.curator import (
    calculate_optimal_actors_for_resources,
    calculate_optimal_actors_for_stage,
    calculate_optimal_actors_for_stage_with_wait,
    create_named_ray_actor_pool_stage_adapter,
    get_available_actor_pool_resources,
    update_resource_baseline,
)

__all__ = [
    "Stage",
    "calculate_optimal_actors_for_resources",
    "calculate_optimal_actors_for_stage",
    "calculate_optimal_actors_for_stage_with_wait",
    "create_named_ray_actor_pool_stage_adapter",
    "get_available_actor_pool_resources",
    "update_resource_baseline",
]
