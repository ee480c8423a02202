"""Counts how many identical workers fit, node by node and GPU by GPU, in exact integer arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

UNIT = 10_000
"""Ray's fixed-point resolution: the number of units in one CPU or GPU."""


@dataclass(frozen=True)
class Stage:
    """What one actor needs, and how many are wanted.

    :param cpus: cores for each actor.
    :param gpus: GPUs for each actor: a share of one, or a whole number.
    :param batch_size: items per call. There are never more actors than batches.
    :param num_workers: the most actors. None or 0 is as many as fit.
    :param num_workers_per_node: the most actors for each node.
    """

    name: str
    cpus: float = 1.0
    gpus: float = 0.0
    batch_size: int | None = 1
    num_workers: int | None = None
    num_workers_per_node: float | None = None


class Amounts(NamedTuple):
    cpus: float = 0
    gpus: float = 0
    memory: float = 0
    """In bytes."""

    def __str__(self) -> str:
        memory = f", {self.memory / 2**30:.3g} GiB" if self.memory else ""
        return f"{self.cpus:g} CPUs, {self.gpus:g} GPUs{memory}"


class Node(NamedTuple):
    name: str
    free: Amounts
    total: Amounts
    is_head: bool = False


class Sizing(NamedTuple):
    actors: int
    wanted: int
    """The number of actors if resources were unlimited."""
    explanation: str

    @property
    def none_fits(self) -> bool:
        return self.wanted > 0 and self.actors == 0


def check_need(need: Amounts) -> None:
    for name, amount in need._asdict().items():
        if isinstance(amount, bool) or not isinstance(amount, (int, float)):
            raise TypeError(f"{name} is {amount!r}, but must be a number.")
        if not 0 <= amount < math.inf or (amount and not _units(amount)):
            raise ValueError(f"{name} is {amount!r}, but must be 0, or at least 0.0001.")
    if need.gpus > 1 and need.gpus % 1:
        raise ValueError(f"gpus is {need.gpus!r}, but must be a share of one GPU, or a whole number.")


def total_of(amounts: Sequence[Amounts]) -> Amounts:
    return Amounts(*(sum(_units(item[index]) for item in amounts) / UNIT for index in range(len(Amounts._fields))))


def subtract(amounts: Amounts, reserved: Amounts) -> Amounts:
    return Amounts(*(max(0, _units(has) - _units(kept)) / UNIT for has, kept in zip(amounts, reserved)))


def slots(nodes: Sequence[Node], need: Amounts, reserved: Amounts = Amounts()) -> tuple[int, str]:  # noqa: B008
    """Return how many workers fit beside the reservation, and which limit prevents one more."""
    check_need(need)
    spare = subtract(total_of([node.free for node in nodes]), reserved)
    limits = {
        f"the free {name}{', less the reservation' if kept else ''}": _units(has) // _units(each)
        for name, has, each, kept in zip(("CPUs", "GPUs", "memory"), spare, need, reserved)
        if each
    }
    if not limits:
        # Ray would place any number of workers that ask for nothing, but each is still a process.
        return max(1, int(spare.cpus)) if nodes else 0, "one for each free CPU, since they ask for nothing"
    limits["what fits on each node and each GPU"] = sum(_fit(node.free, need) for node in nodes)
    reason = min(limits, key=limits.__getitem__)
    return limits[reason], reason


def size_pool(
    nodes: Sequence[Node],
    stage: Stage,
    items: int,
    reserved: Amounts = Amounts(),  # noqa: B008
    *,
    memory: float = 0,
    node_count: int | None = None,
) -> Sizing:
    """Choose a pool's size. Give ``node_count`` if ``nodes`` is a single entry that sums up the cluster."""
    need, requested = Amounts(stage.cpus, stage.gpus, memory), _requested_sizes(stage, items, node_count or len(nodes))
    fitting, fit_reason = slots(nodes, need, reserved)
    limits = {**requested, fit_reason: fitting}
    reason = min(limits, key=limits.__getitem__)
    free = total_of([node.free for node in nodes])
    explanation = (
        f"{stage.name}: {limits[reason]} actor(s) of {need} each, limited by {reason}. "
        f"Free on {len(nodes)} node(s): {free}. Reserved: {reserved}."
    )
    return Sizing(limits[reason], min(requested.values()), explanation)


def _requested_sizes(stage: Stage, items: int, node_count: int) -> dict[str, int]:
    batches = -(-max(0, items) // max(1, stage.batch_size or 1))
    requested = {f"the {batches:,} batch(es) of work": batches}
    if stage.num_workers and stage.num_workers > 0:
        requested["num_workers"] = stage.num_workers
    per_node = stage.num_workers_per_node
    if per_node is not None:
        if isinstance(per_node, bool) or not isinstance(per_node, (int, float)):
            raise TypeError(f"num_workers_per_node is {per_node!r}, but must be a number.")
        if not 0 < float(per_node) < math.inf:
            raise ValueError(f"num_workers_per_node is {per_node!r}, but must be above 0.")
        requested["num_workers_per_node"] = math.ceil(Fraction(str(per_node)) * max(1, node_count))
    return requested


def _fit(free: Amounts, need: Amounts) -> int:
    counts = [_units(has) // _units(each) for has, each in zip(free, need) if each]
    if 0 < need.gpus < 1:
        # A share cannot span two devices. Ray fills them in turn, so only one device is partly free.
        whole, rest = divmod(_units(free.gpus), UNIT)
        counts.append(whole * (UNIT // _units(need.gpus)) + rest // _units(need.gpus))
    return min(counts)


def _units(amount: float) -> int:
    """Round down to whole units, as Ray does, after removing float error such as that of 0.1 + 0.7."""
    return math.floor(round(amount * UNIT, 6))
