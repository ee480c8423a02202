"""The settings of a pool's driver. Each is described at ``RayActorPoolOperator``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PoolSettings:
    items: list[Any] | str
    batch_size: int | None = None
    cpus: float = 1
    gpus: float = 0
    memory: int = 0
    """In bytes."""
    num_workers: int | None = None
    num_workers_per_node: float | None = None
    min_workers: int = 1
    max_workers: int | None = None
    reserved_cpus: float = 0
    reserved_gpus: float = 0
    ignore_head_node: bool = False
    resource_timeout: float = 600
    max_item_retries: int = 2
    item_timeout: float | None = None
    on_error: str = "fail"
    output_path: str | None = None

    @property
    def worker_limit(self) -> int | None:
        return self.num_workers or self.max_workers
