"""Works out how many actors fit a cluster. The functions have the same names and arguments as in NeMo Curator."""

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
