"""The actors of a pool: how many there are, and which of them are ready."""

from __future__ import annotations

import collections
import math
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ray

from airflow_provider_distjob.exceptions import JobFailedError, NoResourcesAvailableError
from airflow_provider_distjob.runtime.elastic.size_file import read_size
from airflow_provider_distjob.runtime.pool import actor_process
from airflow_provider_distjob.runtime.pool.actor import ActorPlace, PoolActor
from airflow_provider_distjob.runtime.pool.actor_data import PackedPlan
from airflow_provider_distjob.runtime.pool.actor_exit import LAST_OUTPUT_SECONDS, ActorExit, given_exit_timeout
from airflow_provider_distjob.runtime.pool.agent_connection import AgentConnection, AgentServer, log
from airflow_provider_distjob.runtime.pool.chunks import Chunk
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import write_json
from airflow_provider_distjob.runtime.ranks import api
from airflow_provider_distjob.runtime.ray.deaths import death_reason, draining_nodes, is_node_loss
from airflow_provider_distjob.sizing import Stage, create_named_ray_actor_pool_stage_adapter, ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, size_pool, slots

_DEATHS_WHILE_BUILDING = 3
_FINISH_CALL_SECONDS = 2
"""How long an actor that is no longer needed may go on with its call before it gets SIGTERM."""
_SLOW_EXIT_SECONDS = 3


class Call(NamedTuple):
    answer: Any
    """Ray's reference to it."""
    chunk: Chunk
    time_limit: float = math.inf


@dataclass(eq=False)
class ActorState:
    actor: Any
    starting: Any
    """The pending start-up call: first the one that waits for a node, then the one that builds. None once ready."""
    agent: AgentConnection
    is_connected: bool = False
    label: str = ""
    node_id: str = ""
    calls: collections.deque[Call] = field(default_factory=collections.deque)
    """The calls in flight. The actor is working on the first."""
    reach: range = range(0)
    """The items at which it can go on reading without a jump."""
    busy_since: float = 0
    is_leaving: bool = False


class ActorGroup:
    def __init__(
        self, settings: PoolSettings, module: str, name: str, keywords: dict[str, Any], plan: PackedPlan
    ) -> None:
        self.workers: list[ActorState] = []
        self._settings = settings
        self._module = module
        self._target = (name, keywords, plan)
        self._draining: set[str] = set()
        self._agents = AgentServer(ray.util.get_node_ip_address())
        self._runtime_env = actor_process.runtime_env()
        self._exit_timeout = given_exit_timeout()
        self._exits: list[ActorExit] = []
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
        self._waiting_file = os.environ.get(environment.WAITING_FILE)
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
        ready = [worker for worker in ready if worker.node_id not in self._draining]
        return ready if self._placed >= self._min_workers else []

    def resize(self, items_left: int) -> None:
        self._leave_draining_nodes()
        settings, has_own_cluster = self._settings, environment.RAY_NODE in os.environ
        all_nodes = [node for node in ray_capacity.live_nodes() if node.name not in self._draining]
        nodes = [node for node in all_nodes if not ((settings.ignore_head_node or has_own_cluster) and node.is_head)]
        need = Amounts(settings.cpus, settings.gpus, settings.memory)
        reserved = Amounts(settings.reserved_cpus, settings.reserved_gpus)
        sizing = size_pool(nodes, self._stage, items_left, reserved, memory=settings.memory)
        empty_nodes = [node._replace(free=node.total) for node in nodes]
        if environment.ON_RAY not in os.environ and not has_own_cluster and not slots(empty_nodes, need, reserved)[0]:
            raise NoResourcesAvailableError(f"No actor fits this machine. {sizing.explanation}")
        placed, room = self._placed, slots(nodes, need, reserved)[0]
        self._min_workers = min(self._min_workers, max(1, sizing.wanted))
        # Add back the placed actors, whose resources no longer count as free, unless they reserve nothing.
        count = min(sizing.wanted, room + (placed if any(need) else 0))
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
            log(f"{growth}{explanation}" + (f" {waiting} more wait for capacity." if waiting else ""))
        excluded = next((node.name for node in all_nodes if node not in nodes), None)
        self.workers += [self._start(excluded) for _ in range(count - len(self.workers))]
        self._check_resource_timeout(placed, placed + room, sizing.explanation)
        self._announce(size["revision"], room if any(need) else 0, need)

    def _leave_draining_nodes(self) -> None:
        """An actor on a node that has been given notice finishes its items, and exits while it still can."""
        self._draining |= draining_nodes()
        for worker in [one for one in self.workers if one.node_id in self._draining and not one.calls]:
            log(f"The actor {worker.label} leaves, since its node is being removed.")
            self.retire(worker)

    def has_lost_its_node(self, worker: ActorState, error: Exception) -> bool:
        return is_node_loss(error) or worker.node_id in self._draining | draining_nodes()

    def _shrink_to(self, count: int) -> int:
        """Mark the surplus actors as leaving. Each exits only when it has no call in flight, so no work is lost."""
        for number, worker in enumerate(sorted(self.workers, key=lambda one: (bool(one.starting), not one.node_id))):
            worker.is_leaving = number >= count
            if worker.is_leaving and not worker.calls:
                self.retire(worker)
        return count

    def _announce(self, revision: int, room: int, need: Amounts) -> None:
        unplaced = len(self.workers) - self._placed
        notes = {
            f"{unplaced} actor(s) of {need} wait for a place": unplaced,
            "its new actors are being built": any(worker.starting for worker in self.workers),
            "actors that are to leave are finishing their items": any(one.is_leaving for one in self.workers),
            "actors that have left are cleaning up": self._exits,
        }
        is_changing = self._exits or any(worker.starting and worker.node_id for worker in self.workers)
        built = None if is_changing else len([worker for worker in self.workers if worker.starting is None])
        report = {"revision": revision, "workers": built, "room": room, "note": next(filter(notes.get, notes), "")}
        if report != self._announced:
            self._announced = report
            api.send("size", **report)

    def note_started(self, worker: ActorState) -> None:
        try:
            answer = ray.get(worker.starting)
        except ray.exceptions.RayError as error:
            last_output = self.remove_dead(worker, error)
            if not self.has_lost_its_node(worker, error):
                self._deaths_while_building += 1
            if self._deaths_while_building >= _DEATHS_WHILE_BUILDING:
                problem = f"The actor {self._stage.name} died each time it was built: {death_reason(error)}."
                raise JobFailedError(f"{problem}\n{last_output}".rstrip()) from None
            log(f"An actor is replaced, since it died while it was built: {death_reason(error)}.")
            return
        if not worker.node_id:
            self._note_placed(worker, answer)
        elif answer:
            raise JobFailedError(
                f"The actor {self._stage.name} cannot be built: {answer['summary']}\n{answer['detail']}"
            )
        else:
            worker.starting, self._deaths_while_building = None, 0

    def _note_placed(self, worker: ActorState, place: ActorPlace) -> None:
        worker.label = f"{self._stage.name} pid={place.pid}"
        if place.host != worker.agent.invitation.host:
            worker.label += f", ip={place.host}"
        if place.connection_error:
            log(
                f"The actor {worker.label} cannot connect to the driver at {place.connection_error}. Its last lines "
                "may be lost, and it cannot clean up if it is stopped while busy. Open all ports between Ray's nodes."
            )
        else:
            worker.is_connected = True
            worker.agent.open(worker.label)
        worker.node_id, worker.starting = place.node_id, worker.actor.build.remote(*self._target)

    def remove_dead(self, worker: ActorState, error: Exception) -> str:
        """Returns the actor's last lines, for an error message. After a crash they hold its stack."""
        if worker.is_connected and not is_node_loss(error):
            worker.agent.has_ended.wait(LAST_OUTPUT_SECONDS)
        self._kill(worker)
        return worker.agent.last_lines and f"The actor's last output:\n{worker.agent.last_lines}"

    def retire(self, worker: ActorState, interrupt_after: float = _FINISH_CALL_SECONDS) -> None:
        """Start the actor's exit, which ``advance_exits`` carries on."""
        if not worker.node_id:
            self._kill(worker)  # It has run none of the user's code.
            return
        leaving = ActorExit(
            worker.actor, worker.label, worker.agent if worker.is_connected else None, self._exit_timeout
        )
        if last_call := worker.calls[-1].answer if worker.calls else worker.starting:
            leaving.interrupt(last_call, interrupt_after)
        self.workers.remove(worker)
        self._exits.append(leaving)

    def advance_exits(self) -> None:
        self._exits = [leaving for leaving in self._exits if not leaving.advance()]

    def close(self, *, is_cancelled: bool) -> None:
        """End every actor, and wait for that. A cancel sets no limit here, since it has the job's grace period."""
        if is_cancelled:
            self._exit_timeout = math.inf
        for worker in list(self.workers):
            self.retire(worker, 0 if is_cancelled else _FINISH_CALL_SECONDS)
        explain_at = time.monotonic() + _SLOW_EXIT_SECONDS
        while self._exits:
            if time.monotonic() > explain_at:
                explain_at, names = math.inf, "; ".join(leaving.label for leaving in self._exits[:5])
                limit = " They are killed when the grace_period ends." if is_cancelled else ""
                log(f"Waiting for {len(self._exits)} actor(s) to exit: {names}.{limit}")
            self.advance_exits()
            time.sleep(0.02)

    def _kill(self, worker: ActorState) -> None:
        self.workers.remove(worker)
        ray.kill(worker.actor)
        worker.agent.close()

    def _start(self, excluded_node: str | None) -> ActorState:
        settings = self._settings
        actor = self._actor_class.options(
            num_cpus=settings.cpus,
            num_gpus=settings.gpus,
            memory=settings.memory or None,
            runtime_env=self._runtime_env,
            scheduling_strategy="SPREAD" if settings.num_workers_per_node else "DEFAULT",
            **({"label_selector": {"ray.io/node-id": f"!{excluded_node}"}} if excluded_node else {}),
        ).remote(settings.batch_size, self._module)
        agent = self._agents.invite()
        return ActorState(actor, actor.start.remote(agent.invitation, actor_process.variables_from_driver()), agent)

    def _check_resource_timeout(self, placed: int, fitting: int, explanation: str) -> None:
        lacks_room = bool(self._waiting_file) and fitting < self._min_workers
        if self._waiting_file and placed >= self._min_workers:
            os.unlink(self._waiting_file)
            self._waiting_file = None
        elif self._waiting_file:
            reason = f"the cluster has room for {fitting} of the {self._min_workers} actor(s) that the pool needs"
            write_json(Path(self._waiting_file), {"reason": reason if lacks_room else ""})
        if placed >= self._min_workers:
            # ``min_workers`` applies only at the start. After that the pool continues with any number of actors.
            self._min_workers, self._short_since = 1, None
        elif self._short_since is None or self._exits or lacks_room:
            # The task's failover_after and queue_timeout bound the wait of a pool that may move.
            self._short_since = time.monotonic()
        elif time.monotonic() - self._short_since > self._settings.resource_timeout:
            raise NoResourcesAvailableError(
                f"{placed} of the {self._min_workers} actor(s) that the pool needs found a place within the "
                f"resource_timeout of {self._settings.resource_timeout:g} s. {explanation}"
            )
