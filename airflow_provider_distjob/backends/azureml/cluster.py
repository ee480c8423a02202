"""Reads Azure's record of a compute cluster."""

from typing import Any, NamedTuple, Self

from airflow_provider_distjob.backends.azureml.client import Json, explain


class ComputeCluster(NamedTuple):
    name: str
    scale: dict[str, Any]
    idle: int
    busy: int
    is_steady: bool
    errors: str
    is_updating: bool

    @classmethod
    def of(cls, record: Json) -> Self | None:
        """Returns None for other kinds of compute, which do not scale."""
        properties = (record.get("properties") or {}).get("properties") or {}
        if not properties.get("scaleSettings"):
            return None
        # The counts are null during an update.
        counts = properties.get("nodeStateCounts") or {}
        errors = "; ".join(explain(one.get("error", one)) for one in properties.get("errors") or [])
        is_steady = properties.get("allocationState") == "Steady"
        idle, busy = counts.get("idleNodeCount", 0), counts.get("runningNodeCount", 0)
        return cls(record["name"], properties["scaleSettings"], idle, busy, is_steady, errors, not counts)

    @property
    def max_nodes(self) -> int:
        return int(self.scale["maxNodeCount"])

    def __str__(self) -> str:
        text = f"the cluster {self.name} has {self.idle} idle and {self.busy} busy of at most {self.max_nodes}"
        if not self.is_steady:
            text += ", and is resizing"
        return f"{text}: {self.errors}" if self.errors else text
