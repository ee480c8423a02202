"""The driver of a job on Ray: it supervises nodes that run in a placement group.

Usage: ``python -m airflow_provider_distjob.runtime.ray.supervisor``, as the entry point of a Ray job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import random
import shutil
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.job_submission import JobSubmissionClient
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_provider_distjob.frameworks.layout import Address, RoleReplica
from airflow_provider_distjob.runtime.agent.node import TICK_SECONDS
from airflow_provider_distjob.runtime.protocol import ray_files
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.ray.node_actor import LIBRARY, DistJobNode, NodeUpdate
from airflow_provider_distjob.runtime.supervisor.base import NODE_EXIT_SECONDS, JobEnding, Supervisor
from airflow_provider_distjob.sizing import ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, slots, total_of

_KEPT_SECONDS = 7 * 24 * 60 * 60
_NODE_VERDICT_SECONDS = 40
"""Ray calls a node dead after about 30 seconds of silence."""

_EXPLAIN_AFTER_SECONDS = 2
_PARTLY_PLACED_SECONDS = (10, 20)
_SIZE_LOOK_SECONDS = 1
_REQUEST_LOOK_SECONDS = 3
_TIDYING_SECONDS = 10
_JOB_CONFIG = ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR")


@dataclass
class _NodeHandle:
    actor: Any
    call: Any = None
    """The call that it is working on."""
    node_id: str = ""
    ready_ranks: int = 0
    ports: list[int] = field(default_factory=list)
    is_lost: bool = False
    has_started: bool = False
    is_leaving: bool = False
    size: dict[str, Any] | None = None
    """What it has yet to be told."""


class RaySupervisor(Supervisor):
    def __init__(self, settings: dict[str, Any], logs: Path, client: JobSubmissionClient) -> None:
        self._name: str = settings["submission"]
        status_file = logs / ray_files.status_file(self._name)
        status_file.parent.mkdir(parents=True, exist_ok=True)
        plan = Plan.from_json((LIBRARY / ray_files.PLAN_FILE).read_text())
        super().__init__(
            plan, status_file, settings["limits"], settings["size"], announces_start=settings["announces_start"]
        )
        self._settings = settings
        self._logs = logs
        self._client = client
        self._request: JobEnding | None = None
        self._has_looked = threading.Event()
        threading.Thread(target=self._look_for_stop_requests, daemon=True).start()
        self._places: dict[str, tuple[Any, int]] = {}
        """Each node's placement group, and its bundle there."""
        self._next_size_look = 0.0
        self._next_letting_go = time.monotonic() + random.uniform(*_PARTLY_PLACED_SECONDS)
        self._members: dict[str, _NodeHandle] = {}
        self._status["log_bytes"] = dict.fromkeys(self._replicas, 0)
        self._next_explanation = time.monotonic() + _EXPLAIN_AFTER_SECONDS

    def _look_for_stop_requests(self) -> None:
        """For as long as the job runs, since Ray's own stop may never be sent, or be lost.

        It has a thread of its own, so that a dashboard that hangs does not hold up the supervision.
        """
        while not self._request:
            self._read_stop_request()
            self._has_looked.set()
            time.sleep(_REQUEST_LOOK_SECONDS)

    def _read_stop_request(self) -> None:
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            stored = self._client.get_job_info(ray_files.stop_request(self._name)).metadata or {}
            self._request = JobEnding.requested(json.loads(stored.get("stop", "{}")))

    def _requested_ending(self) -> JobEnding | None:
        # The watchers of a job that was cancelled while pending take it for ended, so it must start nothing.
        self._has_looked.wait()
        if not self._request and self._signalled:
            self._read_stop_request()
        if not self._request and self._signalled:
            self._request = JobEnding("cancelled", "it was stopped on Ray")
        if lost := next(
            (name for name, member in self._members.items() if member.is_lost and name not in self._unsettled), None
        ):
            return JobEnding("failed", f"the Ray actor of {lost} died")
        return self._request

    def _advance_start(self) -> None:
        replicas = self._plan.replicas
        if not self._places:
            # A group is given back only whole, so each node that may leave has its own.
            kept = len(self._plan.resized(self._size["least"]).replicas) if self._size else len(replicas)
            for together in [replicas[:kept], *([replica] for replica in replicas[kept:])]:
                self._ask_for_places(together)
        elif not self._members and not all(self._is_placed(replica.name) for replica in replicas):
            self._explain_wait()
            self._let_go_of_a_part()
        elif not self._members:
            self._status.update(state="starting", reason="", placed_at=time.time())
            for replica in replicas:
                self._make_actor(replica)
        elif all(member.node_id for member in self._members.values()) and not self._plan.addresses:
            self._start_nodes()

    def _let_go_of_a_part(self) -> None:
        """Two elastic jobs that each hold some of their groups would wait for each other for ever."""
        if time.monotonic() < self._next_letting_go:
            return
        self._next_letting_go = time.monotonic() + random.uniform(*_PARTLY_PLACED_SECONDS)
        groups = self._groups()
        if len(groups) > 1 and any(self._is_placed(name) for name, (_, index) in self._places.items() if not index):
            for group in groups:
                ray.util.remove_placement_group(group)
            self._places.clear()
            time.sleep(1)

    def _ask_for_places(self, replicas: list[RoleReplica]) -> None:
        roles = [self._settings["roles"][replica.role.name] for replica in replicas]
        selectors = [role["selectors"] for role in roles]
        wishes = {"bundle_label_selector": selectors} if any(selectors) else {}
        group = ray.util.placement_group([role["bundle"] for role in roles], "SPREAD", **wishes)
        self._places.update({replica.name: (group, index) for index, replica in enumerate(replicas)})

    def _is_placed(self, name: str) -> bool:
        group, index = self._places[name]
        return bool(index) or ray.util.placement_group_table(group)["state"] == "CREATED"

    def _make_actor(self, replica: RoleReplica) -> None:
        bundle = self._settings["roles"][replica.role.name]["bundle"]
        actor = ray.remote(DistJobNode).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(*self._places[replica.name]),
        )
        member = self._members[replica.name] = _NodeHandle(actor.remote())
        member.call = member.actor.place.remote()

    def _stored_size(self, revision: int) -> dict[str, Any] | None:
        if time.monotonic() < self._next_size_look:
            return None
        try:
            stored = self._client.get_job_info(ray_files.size_request(self._name, revision)).metadata or {}
        except (RuntimeError, OSError):
            self._next_size_look = time.monotonic() + _SIZE_LOOK_SECONDS
            return None
        size: dict[str, Any] = json.loads(stored["size"])
        return size

    def delete_size_requests(self) -> None:
        """Only once the job has ended: until then, that Ray refuses an id twice is what settles a race."""
        give_up = time.monotonic() + _TIDYING_SECONDS
        for revision in range(1, self._size["revision"] + 1) if self._size else ():
            name = ray_files.size_request(self._name, revision)
            with contextlib.suppress(RuntimeError, OSError):
                while not self._client.get_job_status(name).is_terminal() and time.monotonic() < give_up:
                    time.sleep(0.5)
                self._client.delete_job(name)

    def _publish_size(self, size: dict[str, Any]) -> None:
        self._members[size["speaker"]].size = size

    def _add_node(self, replica: RoleReplica) -> str:
        if replica.name not in self._places:
            self._ask_for_places([replica])
        if (member := self._members.get(replica.name)) is None:
            if not self._is_placed(replica.name):
                bundle = ", ".join(
                    f"{n:g} {name}" for name, n in self._settings["roles"][replica.role.name]["bundle"].items()
                )
                return f"{replica.name} waits for a Ray node with {bundle} free"
            self._make_actor(replica)
        elif member.node_id and not member.has_started:
            self._start_node(replica)
        return ""

    def _remove_node(self, name: str) -> bool:
        if (member := self._members.get(name)) and member.has_started and member.call is not None:
            member.is_leaving = True
            return False
        if member:
            ray.kill(self._members.pop(name).actor)
        if name in self._places:
            ray.util.remove_placement_group(self._places.pop(name)[0])
        return True

    def _explain_wait(self) -> None:
        if time.monotonic() < self._next_explanation:
            time.sleep(TICK_SECONDS)
            return
        self._next_explanation = time.monotonic() + 5
        nodes, parts = ray_capacity.live_nodes(), []
        for role in self._plan.roles:
            own = self._settings["roles"][role.name]
            need = Amounts(*(own["bundle"].get(name, 0) for name in ("CPU", "GPU", "memory")))
            labelled = f" on nodes labelled {own['selectors']}" if own["selectors"] else ""
            parts.append(f"{role.replicas} x {role.name} of {need}{labelled} (room for {slots(nodes, need)[0]})")
        total = total_of([node.total for node in nodes])
        self._status["reason"] = f"it needs {' and '.join(parts)}; the cluster's {len(nodes)} node(s) have {total}"

    def _start_nodes(self) -> None:
        replicas, placed = self._plan.replicas, self._plan.with_addresses(lambda replica: self._address(replica.name))
        rendezvous_address = self._address(replicas[0].name, 1) if placed.has_rendezvous else None
        self._plan = dataclasses.replace(placed, rendezvous_address=rendezvous_address)
        for replica in replicas:
            self._start_node(replica)

    def _address(self, name: str, port: int = 0) -> Address:
        return Address(self._replicas[name]["host"], self._members[name].ports[port])

    def _start_node(self, replica: RoleReplica) -> None:
        secrets = json.loads((LIBRARY / ray_files.ENV_FILE).read_bytes())["secrets"]
        # With these, a ray.init() in the job joins this cluster, with this job's code.
        joins = {name: os.environ[name] for name in _JOB_CONFIG if name in os.environ}
        own, member = self._settings["roles"][replica.role.name], self._members[replica.name]
        plan, env = self._plan.with_own_address(self._address(replica.name)), {**joins, **own["env"], **secrets}
        member.has_started = True
        member.call = member.actor.start.remote(plan.to_json(), replica.name, env, own["working_dir"], bool(self._size))

    def _note_exits(self, *, stopped: bool) -> None:
        busy = {member.call: name for name, member in self._members.items() if member.call is not None}
        for call in ray.wait(list(busy), num_returns=len(busy), timeout=0)[0] if busy else ():
            name, member = busy[call], self._members[busy[call]]
            member.call = None
            try:
                answer = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                self._write(name, f"[distjob] The node cannot start: {error.cause}\n".encode())
                self._replicas[name]["has_output"] = True
                self._note(name, 127, warned=False, stopped=False)
                continue
            except ray.exceptions.RayError:
                member.is_lost = True
                if name in self._unsettled:
                    self._note(name, 1, warned=False, stopped=False)
                continue
            if not member.node_id:
                member.node_id, self._replicas[name]["host"], member.ports = answer
                continue
            news = answer or NodeUpdate(b"", None, False, 0)
            self._replicas[name]["has_output"], member.ready_ranks = True, news.ready_ranks
            self._write(name, news.output)
            self._note(name, news.exit_code, warned=news.warned, stopped=stopped)
            if news.exit_code is None:
                member.call, member.size = member.actor.poll.remote(stopped or member.is_leaving, member.size), None

    def _write(self, replica: str, output: bytes) -> None:
        sizes = self._status["log_bytes"]
        sizes.setdefault(replica, 0)
        # A full disk costs lines, and the node's marks say so later.
        with contextlib.suppress(OSError):
            while output:
                start = sizes[replica] % ray_files.SEGMENT_BYTES
                piece, output = output[: ray_files.SEGMENT_BYTES - start], output[ray_files.SEGMENT_BYTES - start :]
                with (self._logs / ray_files.segment_file(self._name, replica, sizes[replica])).open("ab") as file:
                    file.truncate(start)
                    file.write(piece)
                sizes[replica] += len(piece)

    def _ready_ranks(self) -> int:
        return sum(member.ready_ranks for member in self._members.values())

    def _stop_nodes(self, ending: JobEnding) -> JobEnding:
        deadline = time.monotonic() + self._plan.grace_period + NODE_EXIT_SECONDS
        members = self._members.values()
        while self._plan.addresses and any(one.call is not None for one in members) and time.monotonic() < deadline:
            self._note_exits(stopped=True)
            self._update()
            time.sleep(TICK_SECONDS)
        if ending.state == "failed":
            ending = self._loss() or ending
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get([member.actor.end.remote() for member in members if not member.is_lost], timeout=3)
        for group in self._groups():
            ray.util.remove_placement_group(group)
        return ending

    def _groups(self) -> list[Any]:
        return [group for group, index in self._places.values() if not index]

    def _loss(self) -> JobEnding | None:
        """The other ranks notice a lost node, and fail, well before Ray does."""
        silent = {name: one for name, one in self._members.items() if one.is_lost or one.call is not None}
        give_up = time.monotonic() + _NODE_VERDICT_SECONDS
        while silent and time.monotonic() < give_up:
            alive = {node.name for node in ray_capacity.live_nodes()}
            for name, member in silent.items():
                if member.node_id and member.node_id not in alive:
                    return JobEnding("preempted", f"{name} was on the Ray node {member.node_id[:8]}, which was lost")
            if any(ray.util.placement_group_table(group)["state"] == "RESCHEDULING" for group in self._groups()):
                return JobEnding("preempted", "one of its Ray nodes was lost")
            time.sleep(1)
        return None


def _log_folder() -> Path:
    """Ray does not say where it is, but keeps it beside the folder of its sockets."""
    own = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    return Path(own["RayletSocketName"]).parents[1] / "logs"


def _prune(logs: Path) -> None:
    for status in logs.glob(ray_files.status_file("*")):
        with contextlib.suppress(OSError, ValueError):
            if time.time() - json.loads(status.read_bytes()).get("finished_at", time.time()) > _KEPT_SECONDS:
                shutil.rmtree(status.parent)


def main() -> int:
    context = ray.init(log_to_driver=False)
    logs, client = _log_folder(), JobSubmissionClient(f"http://{context.dashboard_url}")
    _prune(logs)
    gang = RaySupervisor(json.loads((LIBRARY / ray_files.SETTINGS_FILE).read_bytes()), logs, client)
    ending = gang.run()
    gang.delete_size_requests()
    print(f"The job has ended: {ending.state}. {ending.reason}\nIts nodes' output is in {logs / ray_files.FOLDER}.")
    return int(ending.state != "succeeded")


if __name__ == "__main__":
    sys.exit(main())
