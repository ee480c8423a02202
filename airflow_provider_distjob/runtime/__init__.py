"""What training code calls from inside a job.

This package ships with every job, and runs on Python 3.9 or later. Only ``ElasticLoop`` needs a library: torch.
Outside a job the same code runs as rank 0 of 1.
"""

from airflow_provider_distjob.runtime.loop.elastic_loop import ElasticLoop
from airflow_provider_distjob.runtime.ranks.api import (
    checkpoint_dir,
    commit_checkpoint,
    finish_steps,
    is_master,
    local_rank,
    rank,
    report,
    role,
    set_result,
    world_size,
)

__all__ = [
    "ElasticLoop",
    "checkpoint_dir",
    "commit_checkpoint",
    "finish_steps",
    "is_master",
    "local_rank",
    "rank",
    "report",
    "role",
    "set_result",
    "world_size",
]
