"""The settings of a pool's driver. Each is described at ``RayActorPoolOperator``."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.packages.on_demand import STORE_CLIENT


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
    columns: list[str] | None = None
    column_types: dict[str, str] = field(default_factory=dict)
    batch_format: str = "rows"
    items_format: str | None = None
    output_format: str | None = None

    @property
    def has_column_batches(self) -> bool:
        return self.batch_format != "rows"

    @property
    def packages(self) -> list[str]:
        """What the pool needs whatever the formats of its files turn out to be."""
        uses_store = any(isinstance(path, str) and names.is_url(path) for path in (self.items, self.output_path))
        for_batches = {"rows": [], "arrow": ["pyarrow"]}.get(self.batch_format, ["pyarrow", self.batch_format])
        return [*for_batches, *(STORE_CLIENT if uses_store else ())]

    @property
    def worker_limit(self) -> int | None:
        return self.num_workers or self.max_workers
