"""Reads the free capacity of each node of a Ray cluster from its dashboard."""

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.ray.client import RayClient
from airflow_provider_distjob.sizing.core import Amounts, Node

_RESOURCES = ("CPU", "GPU", "memory")
_FIGURE = r"([\d.e+-]+)([KMGT]iB|B)?"
_USAGE = re.compile(rf"(?m)^{_FIGURE}/{_FIGURE} (CPU|GPU|memory)\b(?: \({_FIGURE} used of {_FIGURE} reserved)?")


async def free_nodes(api: RayClient, selectors: Mapping[str, str]) -> list[Node]:
    listed = (await api.json("GET", "/api/v0/nodes?detail=1&limit=10000"))["data"]["result"]["result"]
    selected = [one for one in listed if selectors.items() <= (one.get("labels") or {}).items()]
    alive = [one for one in selected if one["state"] == "ALIVE"]
    # This text is meant for the web page, but it is the only usage by node that works with both of Ray's autoscalers.
    # Without nocache, the dashboard replies with what it found for the previous request, however long ago that was.
    usage = (await api.json("GET", "/nodes?view=summary&nocache=1"))["data"].get("nodeLogicalResources") or {}
    if alive and not usage:
        raise TransientBackendError("Ray's dashboard does not yet say what its nodes have in use.")
    return [node_of(one, usage.get(one["node_id"], "")) for one in alive]


def node_of(record: Mapping[str, Any], usage: str) -> Node:
    used = {}
    for line in _USAGE.finditer(usage):
        # The first figure leaves out what placement groups have reserved but do not use.
        used[line[5]] = _number(line[1], line[2]) - _number(line[6], line[7]) + _number(line[8], line[9])
    total = Amounts(*(record["resources_total"].get(name, 0) for name in _RESOURCES))
    free = Amounts(*(max(0, has - used.get(name, 0)) for name, has in zip(_RESOURCES, total, strict=True)))
    return Node(record["node_id"], free, total, record["is_head_node"])


def _number(figure: str | None, unit: str | None) -> float:
    return float(float(figure or 0) * 1024 ** "BKMGT".index((unit or "B")[0]))
