"""The actors of a pool: how many there are, and which of them are ready."""

from __future__ import annotations

import collections
import os
import time
from dataclasses import dataclass, field
from typing import Any

import ray

from airflow_provider_distjob.exceptions import JobFailedError, NoResourcesAvailableError
from airflow_provider_distjob.runtime.elastic.size_file import read_size
from airflow_provider_distjob.runtime.pool.actor import PoolActor
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.ranks import api
from airflow_provider_distjob.sizing import Stage, create_named_ray_actor_pool_stage_adapter, ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, size_pool, slots

_DEATHS_WHILE_BUILDING = 3


@dataclass(eq=False)
class ActorState:
    actor: Any
    starting: Any
    """The pending start-up call: first the one that waits for a node, then the one that builds. None once ready."""
    node_id: str = ""
    calls: collections.deque[Any] = field(default_factory=collections.deque)
    """The calls in flight, each with its chunk. The actor is working on the first."""
    busy_since: float = 0
    is_leaving: bool = False


class ActorGroup:
    def __init__(self, settings: PoolSettings, module: str, name: str, keywords: dict[str, Any]) -> None:
        self.workers: list[ActorState] = []
        self._settings = settings
        self._target = (module, name, keywords)
        self._stage = Stage(
            name,
            settings.cpus,
            settings.gpus,
            settings.batch_size,
            settings.worker_limit,
            settings.num_workers_per_node,
        )
        self._actor_class = create_named_ray_actor_pool_stage_adapter(self._stage, PoolActor)
        self._min_workers = settings.min_workers
        self._short_since: float | None = time.monotonic()
        self._deaths_while_building = 0
        self._has_explained = False
        self._announced: dict[str, Any] = {}

    @property
    def _placed(self) -> int:
        return len([worker for worker in self.workers if worker.node_id])

    @property
    def ready(self) -> list[ActorState]:
        """The actors that can take work. Empty until ``min_workers`` actors have been placed."""
        ready = [worker for worker in self.workers if worker.starting is None and not worker.is_leaving]
        return ready if self._placed >= self._min_workers else []

    def resize(self, items_left: int) -> None:
        settings, all_nodes = self._settings, ray_capacity.live_nodes()
        nodes = [node for node in all_nodes if not (settings.ignore_head_node and node.is_head)]
        need = Amounts(settings.cpus, settings.gpus, settings.memory)
        reserved = Amounts(settings.reserved_cpus, settings.reserved_gpus)
        sizing = size_pool(nodes, self._stage, items_left, reserved, memory=settings.memory)
        empty_nodes = [node._replace(free=node.total) for node in nodes]
        if environment.ON_RAY not in os.environ and not slots(empty_nodes, need, reserved)[0]:
            raise NoResourcesAvailableError(f"No actor fits this machine. {sizing.explanation}")
        placed = self._placed
        self._min_workers = min(self._min_workers, max(1, sizing.wanted))
        # Add back the placed actors, whose resources no longer count as free, unless they reserve nothing.
        count = min(sizing.wanted, slots(nodes, need, reserved)[0] + (placed if any(need) else 0))
        if not any(reserved):
            # Start actors even if they do not fit yet, because pending actors make an autoscaler add nodes.
            count = max(count, min(sizing.wanted, settings.worker_limit or self._min_workers))
        elif not slots(nodes, need)[0] and not placed:
            count = max(count, self._min_workers)
        size = read_size() or {"revision": 0, "workers": None}
        if size["workers"]:
            count = self._shrink_to(size["workers"])
        elif size["revision"] != self._announced.get("revision", 0):
            self._shrink_to(max(count, placed))  # A resize was undone, so remove the actors that it added.
        if not size["workers"] and (count > len(self.workers) or not self._has_explained):
            self._has_explained, waiting = True, max(0, count - placed - sizing.actors)
            growth = f"The pool has {placed}, and looks for more. " if placed else ""
            explanation = sizing.explanation
            if not settings.num_workers:
                explanation = explanation.replace("by num_workers.", "by max_workers.", 1)
            print(f"{growth}{explanation}" + (f" {waiting} more wait for capacity." if waiting else ""))
        excluded = next((node.name for node in all_nodes if node not in nodes), None)
        self.workers += [self._start(excluded) for _ in range(count - len(self.workers))]
        self._check_resource_timeout(placed, sizing.explanation)
        self._announce(size["revision"], slots(nodes, need, reserved)[0] if any(need) else 0, need)

    def _shrink_to(self, count: int) -> int:
        """Mark the surplus actors as leaving. Each is killed only when it has no call in flight, so no work is lost."""
        for number, worker in enumerate(sorted(self.workers, key=lambda one: (bool(one.starting), not one.node_id))):
            worker.is_leaving = number >= count
            if worker.is_leaving and not worker.calls:
                self.kill(worker)
        return count

    def _announce(self, revision: int, room: int, need: Amounts) -> None:
        unplaced = len(self.workers) - self._placed
        notes = {
            f"{unplaced} actor(s) of {need} wait for a place": unplaced,
            "its new actors are being built": any(worker.starting for worker in self.workers),
            "actors that are to leave are finishing their items": any(one.is_leaving for one in self.workers),
        }
        is_building = any(worker.starting and worker.node_id for worker in self.workers)
        built = None if is_building else len([worker for worker in self.workers if worker.starting is None])
        report = {"revision": revision, "workers": built, "room": room, "note": next(filter(notes.get, notes), "")}
        if report != self._announced:
            self._announced = report
            api.send("size", **report)

    def note_started(self, worker: ActorState) -> None:
        try:
            answer = ray.get(worker.starting)
        except ray.exceptions.RayError as error:
            self.kill(worker)
            if not is_node_loss(error):
                self._deaths_while_building += 1
            if self._deaths_while_building >= _DEATHS_WHILE_BUILDING:
                raise JobFailedError(f"The actor {self._stage.name} died each time it was built: {error}") from None
            return
        if not worker.node_id:
            worker.node_id, worker.starting = answer, worker.actor.build.remote(*self._target)
        elif answer:
            raise JobFailedError(
                f"The actor {self._stage.name} cannot be built: {answer['summary']}\n{answer['detail']}"
            )
        else:
            worker.starting, self._deaths_while_building = None, 0

    def kill(self, worker: ActorState) -> None:
        self.workers.remove(worker)
        ray.kill(worker.actor)

    def _start(self, excluded_node: str | None) -> ActorState:
        settings = self._settings
        actor = self._actor_class.options(
            num_cpus=settings.cpus,
            num_gpus=settings.gpus,
            memory=settings.memory or None,
            scheduling_strategy="SPREAD" if settings.num_workers_per_node else "DEFAULT",
            **({"label_selector": {"ray.io/node-id": f"!{excluded_node}"}} if excluded_node else {}),
        ).remote(settings.batch_size)
        return ActorState(actor, actor.node.remote())

    def _check_resource_timeout(self, placed: int, explanation: str) -> None:
        if placed >= self._min_workers:
            # ``min_workers`` applies only at the start. After that the pool continues with any number of actors.
            self._min_workers, self._short_since = 1, None
        elif self._short_since is None:
            self._short_since = time.monotonic()
        elif time.monotonic() - self._short_since > self._settings.resource_timeout:
            raise NoResourcesAvailableError(
                f"{placed} of the {self._min_workers} actor(s) that the pool needs found a place within the "
                f"resource_timeout of {self._settings.resource_timeout:g} s. {explanation}"
            )


def is_node_loss(error: Exception) -> bool:
    is_unreachable = isinstance(error, ray.exceptions.ActorUnavailableError) or getattr(error, "preempted", False)
    return is_unreachable or "node has died" in str(error) or "node was terminated" in str(error)
