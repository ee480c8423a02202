"""Counts how many like workers fit, node by node and GPU by GPU. Pure, and in whole numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

UNIT = 10_000
"""Ray counts a CPU or a GPU in this many parts."""


@dataclass(frozen=True)
class Stage:
    """What one actor needs, and how many are wanted.

    :param cpus: cores for each actor.
    :param gpus: GPUs for each actor: a share of one, or a whole number.
    :param batch_size: items a call. There are never more actors than batches.
    :param num_workers: the most actors. None or 0 is as many as fit.
    :param num_workers_per_node: the same, times the number of nodes.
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
    """Bytes."""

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
    """How many there would be on an endless cluster."""
    explanation: str


def check_need(need: Amounts) -> None:
    for name, amount in need._asdict().items():
        if isinstance(amount, bool) or not isinstance(amount, (int, float)):
            raise TypeError(f"{name} is {amount!r}, but must be a number.")
        if not 0 <= amount < math.inf or (amount and not _parts(amount)):
            raise ValueError(f"{name} is {amount!r}, but must be 0, or at least 0.0001.")
    if need.gpus > 1 and need.gpus % 1:
        raise ValueError(f"gpus is {need.gpus!r}, but must be a share of one GPU, or a whole number.")


def total_of(amounts: Sequence[Amounts]) -> Amounts:
    return Amounts(*(sum(_parts(one[index]) for one in amounts) / UNIT for index in range(len(Amounts._fields))))


def less(amounts: Amounts, reserved: Amounts) -> Amounts:
    return Amounts(*(max(0, _parts(has) - _parts(kept)) / UNIT for has, kept in zip(amounts, reserved)))


def slots(nodes: Sequence[Node], need: Amounts, reserved: Amounts = Amounts()) -> tuple[int, str]:  # noqa: B008
    """How many workers can be placed with the reservation left over, and what keeps out one more."""
    check_need(need)
    spare = less(total_of([node.free for node in nodes]), reserved)
    limits = {
        f"the free {name}{', less the reservation' if kept else ''}": _parts(has) // _parts(each)
        for name, has, each, kept in zip(("CPUs", "GPUs", "memory"), spare, need, reserved)
        if each
    }
    if not limits:
        # Any number would be placed, and each is still a process.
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
    """``node_count`` is for ``num_workers_per_node``, where ``nodes`` is only a sum."""
    need, wishes = Amounts(stage.cpus, stage.gpus, memory), _wishes(stage, items, node_count or len(nodes))
    fitting, fit_reason = slots(nodes, need, reserved)
    limits = {**wishes, fit_reason: fitting}
    reason = min(limits, key=limits.__getitem__)
    free = total_of([node.free for node in nodes])
    explanation = (
        f"{stage.name}: {limits[reason]} actor(s) of {need} each, limited by {reason}. "
        f"Free on {len(nodes)} node(s): {free}. Reserved: {reserved}."
    )
    return Sizing(limits[reason], min(wishes.values()), explanation)


def _wishes(stage: Stage, items: int, node_count: int) -> dict[str, int]:
    batches = -(-max(0, items) // max(1, stage.batch_size or 1))
    wishes = {f"the {batches:,} batch(es) of work": batches}
    if stage.num_workers and stage.num_workers > 0:
        wishes["num_workers"] = stage.num_workers
    per_node = stage.num_workers_per_node
    if per_node is not None:
        if isinstance(per_node, bool) or not isinstance(per_node, (int, float)):
            raise TypeError(f"num_workers_per_node is {per_node!r}, but must be a number.")
        if not 0 < float(per_node) < math.inf:
            raise ValueError(f"num_workers_per_node is {per_node!r}, but must be above 0.")
        wishes["num_workers_per_node"] = math.ceil(Fraction(str(per_node)) * max(1, node_count))
    return wishes


def _fit(free: Amounts, need: Amounts) -> int:
    counts = [_parts(has) // _parts(each) for has, each in zip(free, need) if each]
    if 0 < need.gpus < 1:
        # A share cannot span two devices. Ray fills one before the next, so what is not whole is on one.
        whole, rest = divmod(_parts(free.gpus), UNIT)
        counts.append(whole * (UNIT // _parts(need.gpus)) + rest // _parts(need.gpus))
    return min(counts)


def _parts(amount: float) -> int:
    """Rounded down as in Ray, but not for the error of a float such as 0.1 + 0.7."""
    return math.floor(round(amount * UNIT, 6))
