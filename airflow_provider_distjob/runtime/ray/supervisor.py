"""The driver of a job on Ray: it supervises nodes that run in a placement group.

Usage: ``python -m airflow_provider_distjob.runtime.ray.supervisor``, as the entry point of a Ray job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import random
import sys
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.job_submission import JobSubmissionClient
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_provider_distjob.frameworks.layout import Address, RoleReplica
from airflow_provider_distjob.runtime.agent.node import TICK_SECONDS
from airflow_provider_distjob.runtime.protocol import environment, ray_files
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.ray.deaths import death_reason, draining_nodes
from airflow_provider_distjob.runtime.ray.node_actor import LIBRARY, DistJobNode, NodeUpdate
from airflow_provider_distjob.runtime.ray.retention import prune
from airflow_provider_distjob.runtime.ray.segmented_log import SegmentedLog
from airflow_provider_distjob.runtime.supervisor.base import NODE_EXIT_SECONDS, JobEnding, Supervisor
from airflow_provider_distjob.sizing import ray_capacity
from airflow_provider_distjob.sizing.core import slots, total_of

_NODE_DEATH_SECONDS = 40
"""Ray calls a node dead after about 30 seconds of silence."""

_EXPLAIN_AFTER_SECONDS = 2
_PARTLY_PLACED_SECONDS = (10, 20)
_SIZE_POLL_SECONDS = 1
_STOP_POLL_SECONDS = 3
_CLEAN_UP_SECONDS = 900
"""By default, Ray fails a job that stays pending this long. Neither the verdict nor the nodes wait for clean-up."""

_JOB_MONITOR_SECONDS = 10
"""Ray's job monitor notices that a job has ended within three of its passes, each a second or more."""

_JOB_CONFIG = ("RAY_ADDRESS", environment.RAY_JOB_CONFIG)


@dataclass
class _NodeHandle:
    actor: Any
    call: Any = None
    """The actor call that is in flight."""
    node_id: str = ""
    ready_ranks: int = 0
    ports: list[int] = field(default_factory=list)
    death: str = ""
    """Ray's reason, once the actor has died."""
    has_started: bool = False
    has_started_ranks: bool = False
    is_leaving: bool = False
    files: dict[str, Any] = field(default_factory=dict)
    """What has yet to be passed to the actor, by the name of the file."""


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
        self._draining: Collection[str] = ()
        self._has_polled = threading.Event()
        threading.Thread(target=self._poll_stop_requests, daemon=True).start()
        self._bundles: dict[str, tuple[Any, int]] = {}
        """For each node, its placement group and the index of its bundle there."""
        self._next_size_poll_at = 0.0
        self._next_release_at = time.monotonic() + random.uniform(*_PARTLY_PLACED_SECONDS)
        self._nodes: dict[str, _NodeHandle] = {}
        self._files: dict[str, Any] = {}
        self._node_logs: dict[str, SegmentedLog] = {}
        self._status["log_bytes"] = dict.fromkeys(self._replicas, 0)
        self._next_explanation_at = time.monotonic() + _EXPLAIN_AFTER_SECONDS

    def _poll_stop_requests(self) -> None:
        """Poll for a stored cancel while the job runs, since Ray's own stop may never be sent, or may be lost.

        This has a thread of its own, so that a dashboard that hangs does not hold up the supervision.
        """
        while not self._request:
            self._read_stop_request()
            self._has_polled.set()
            if self._plan.elastic:
                self._draining = draining_nodes()
            time.sleep(_STOP_POLL_SECONDS)

    def _read_stop_request(self) -> None:
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            stored = self._client.get_job_info(ray_files.stop_request(self._name)).metadata or {}
            self._request = JobEnding.requested(json.loads(stored.get("stop", "{}")))

    def _requested_ending(self) -> JobEnding | None:
        # Wait for the first poll. A job cancelled while pending must start nothing, since watchers see it as ended.
        self._has_polled.wait()
        if not self._request and self._signalled:
            self._read_stop_request()
        if not self._request and self._signalled:
            self._request = JobEnding("cancelled", "it was stopped on Ray")
        for name, node in self._nodes.items():
            if node.death and name not in self._unsettled:
                return JobEnding("failed", f"the Ray actor of {name} died: {node.death}")
        return self._request

    def _advance_start(self) -> None:
        replicas = self._plan.replicas
        if self._plan.addresses:
            return
        if not self._bundles:
            # A placement group can be released only as a whole, so each node that may be removed gets its own.
            kept = len(self._plan.resized(self._size["least"]).replicas) if self._size else len(replicas)
            for together in [replicas[:kept], *([replica] for replica in replicas[kept:])]:
                self._request_placement_group(together)
        elif not self._nodes and not all(self._is_placed(replica.name) for replica in replicas):
            self._explain_wait()
            self._release_partial_placement()
        elif not self._nodes:
            self._status.update(state="starting", reason="", placed_at=time.time())
            for replica in replicas:
                self._make_actor(replica)
        elif all(node.node_id for node in self._nodes.values()):
            self._start_nodes()

    def _release_partial_placement(self) -> None:
        """Release a partial placement now and then. Otherwise two jobs that each hold a part would deadlock."""
        if time.monotonic() < self._next_release_at:
            return
        self._next_release_at = time.monotonic() + random.uniform(*_PARTLY_PLACED_SECONDS)
        groups = self._groups()
        if len(groups) > 1 and any(self._is_placed(name) for name, (_, index) in self._bundles.items() if not index):
            for group in groups:
                ray.util.remove_placement_group(group)
            self._bundles.clear()
            time.sleep(1)

    def _request_placement_group(self, replicas: list[RoleReplica]) -> None:
        roles = [self._settings["roles"][replica.role.name] for replica in replicas]
        selectors = [role["selectors"] for role in roles]
        options = {"bundle_label_selector": selectors} if any(selectors) else {}
        group = ray.util.placement_group([role["bundle"] for role in roles], "SPREAD", **options)
        self._bundles.update({replica.name: (group, index) for index, replica in enumerate(replicas)})

    def _is_placed(self, name: str) -> bool:
        group, index = self._bundles[name]
        return bool(index) or ray.util.placement_group_table(group)["state"] == "CREATED"

    def _make_actor(self, replica: RoleReplica) -> None:
        bundle = self._settings["roles"][replica.role.name]["bundle"]
        actor = ray.remote(DistJobNode).options(
            num_cpus=bundle.get("CPU", 0),
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(*self._bundles[replica.name]),
        )
        node = self._nodes[replica.name] = _NodeHandle(actor.remote())
        node.call = node.actor.place.remote()

    def _stored_size(self, revision: int) -> dict[str, Any] | None:
        if time.monotonic() < self._next_size_poll_at:
            return None
        try:
            stored = self._client.get_job_info(ray_files.size_request(self._name, revision)).metadata or {}
        except (RuntimeError, OSError):
            self._next_size_poll_at = time.monotonic() + _SIZE_POLL_SECONDS
            return None
        size: dict[str, Any] = json.loads(stored["size"])
        return size

    def delete_size_requests(self) -> None:
        """Call this only after the job has ended. Until then the stored ids are what keeps two resizes from racing."""
        last_revision = self._size["revision"] if self._size else 0
        names = [ray_files.size_request(self._name, revision) for revision in range(1, last_revision + 1)]
        if not names:
            return
        self._delete_when_ended(names)
        # If a record is deleted before Ray's job monitor has seen the job end, the monitor writes it back as failed.
        time.sleep(_JOB_MONITOR_SECONDS)
        self._delete_when_ended(names)

    def _delete_when_ended(self, names: list[str]) -> None:
        wait_until = time.monotonic() + _CLEAN_UP_SECONDS
        for name in names:
            with contextlib.suppress(RuntimeError, OSError):
                while not self._client.get_job_status(name).is_terminal() and time.monotonic() < wait_until:
                    time.sleep(0.5)
                self._client.delete_job(name)

    def _publish(self, file_name: str, content: dict[str, Any]) -> None:
        self._files[file_name] = content
        for node in self._nodes.values():
            node.files[file_name] = content

    def _add_node(self, replica: RoleReplica) -> str:
        if replica.name not in self._bundles:
            self._request_placement_group([replica])
        if (node := self._nodes.get(replica.name)) is None:
            group, index = self._bundles[replica.name]
            table = ray.util.placement_group_table(group)
            if table["state"] != "CREATED" or table["bundles_to_node_id"][index] in self._draining:
                bundle = self._settings["roles"][replica.role.name]["bundle"]
                amounts = ", ".join(f"{amount:g} {name}" for name, amount in bundle.items())
                return f"{replica.name} waits for a Ray node with {amounts} free"
            self._make_actor(replica)
        elif node.node_id and not node.has_started:
            self._start_node(replica)
        return ""

    def _remove_node(self, name: str) -> bool:
        if (node := self._nodes.get(name)) and node.has_started and node.call is not None:
            node.is_leaving = True
            return False
        if node:
            ray.kill(self._nodes.pop(name).actor)
        # A node that shares its placement group can only be lost. Ray then places its bundle again.
        if name in self._bundles and [group for group, _ in self._bundles.values()].count(self._bundles[name][0]) == 1:
            ray.util.remove_placement_group(self._bundles.pop(name)[0])
        return True

    def _explain_wait(self) -> None:
        if time.monotonic() < self._next_explanation_at:
            time.sleep(TICK_SECONDS)
            return
        self._next_explanation_at = time.monotonic() + 5
        nodes, parts = ray_capacity.live_nodes(), []
        for role in self._plan.roles:
            role_settings = self._settings["roles"][role.name]
            need = ray_capacity.amounts_in(role_settings["bundle"])
            labelled = f" on nodes labelled {role_settings['selectors']}" if role_settings["selectors"] else ""
            parts.append(f"{role.replicas} x {role.name} of {need}{labelled} (room for {slots(nodes, need)[0]})")
        total = total_of([node.total for node in nodes])
        self._status["reason"] = f"it needs {' and '.join(parts)}; the cluster's {len(nodes)} node(s) have {total}"

    def _start_nodes(self) -> None:
        replicas, placed = self._plan.replicas, self._plan.with_addresses(lambda replica: self._address(replica.name))
        rendezvous_address = self._address(replicas[0].name, 1) if placed.needs_start_barrier else None
        self._plan = dataclasses.replace(placed, rendezvous_address=rendezvous_address)
        for replica in replicas:
            self._start_node(replica)

    def _address(self, name: str, port: int = 0) -> Address:
        return Address(self._replicas[name]["host"], self._nodes[name].ports[port])

    def _start_node(self, replica: RoleReplica) -> None:
        secrets = json.loads((LIBRARY / ray_files.ENV_FILE).read_bytes())["secrets"]
        # These variables make ``ray.init()`` in the job join this cluster, with this job's code.
        ray_env = {name: os.environ[name] for name in _JOB_CONFIG if name in os.environ}
        role_settings, node = self._settings["roles"][replica.role.name], self._nodes[replica.name]
        plan = self._plan.with_own_address(self._address(replica.name), contact := self._address(replica.name, 1))
        env = {
            **ray_env,
            **role_settings["env"],
            **secrets,
            **(self._enrol(replica.name, contact) if plan.elastic else {}),
        }
        node.has_started = True
        files = self._files if self._size else None
        node.call = node.actor.start.remote(plan.to_json(), replica.name, env, role_settings["working_dir"], files)

    def _collect_exits(self, *, stopped: bool) -> None:
        busy = {node.call: name for name, node in self._nodes.items() if node.call is not None}
        if not busy:
            return
        for call in ray.wait(list(busy), num_returns=len(busy), timeout=0)[0]:
            name, node = busy[call], self._nodes[busy[call]]
            node.call = None
            try:
                answer = ray.get(call)
            except ray.exceptions.RayTaskError as error:
                self._write(name, f"[distjob] The node cannot start: {error.cause}\n".encode())
                self._replicas[name]["has_output"] = True
                self._record_node(name, 127, warned=False, stopped=False)
                continue
            except ray.exceptions.RayError as error:
                node.death = death_reason(error)
                if not stopped and self._lose_node(name):
                    self._write(name, f"[distjob] The Ray actor of this node died: {node.death}\n".encode())
                elif name in self._unsettled:
                    self._record_node(name, 1, warned=False, stopped=False)
                continue
            if not node.node_id:
                node.node_id, self._replicas[name]["host"], node.ports = answer
                continue
            update = answer or NodeUpdate(b"", None, False, 0)
            self._replicas[name].update(has_output=True, is_started=True)
            node.ready_ranks, node.has_started_ranks = update.ready_ranks, update.has_started_ranks
            self._write(name, update.output)
            self._note_wait(update.waiting)
            self._record_node(name, update.exit_code, warned=update.warned, stopped=stopped)
            if update.exit_code is None:
                is_to_stop = stopped or node.is_leaving or node.node_id in self._draining
                node.call, node.files = node.actor.poll.remote(is_to_stop, node.files), {}

    def _note_wait(self, waiting: dict[str, str] | None) -> None:
        if self._status["state"] != "stopping" and (waiting or self._status.get("is_idle")):
            reason, since = waiting["reason"] if waiting else "", self._status.get("lacks_room_since") or time.time()
            self._status.update(is_idle=bool(waiting), lacks_room_since=since if reason else None)
            if self._status["state"] == "running":
                self._status["reason"] = reason

    def _write(self, replica: str, output: bytes) -> None:
        if replica not in self._node_logs:
            max_bytes = self._settings["roles"][self._plan.replica(replica).role.name]["max_log_bytes"]
            self._node_logs[replica] = SegmentedLog(self._logs, self._name, replica, self._plan.nonce, max_bytes)
        log = self._node_logs[replica]
        log.write(output)
        self._status["log_bytes"][replica] = log.size
        if log.gaps:
            self._status.setdefault("log_gaps", {})[replica] = log.gaps

    def _has_started_ranks(self, name: str) -> bool:
        return name in self._nodes and self._nodes[name].has_started_ranks

    def _ready_ranks(self) -> int:
        return sum(node.ready_ranks for node in self._nodes.values())

    def _stop_nodes(self, ending: JobEnding) -> JobEnding:
        deadline = time.monotonic() + self._plan.stop_seconds + NODE_EXIT_SECONDS
        handles = self._nodes.values()
        while any(one.has_started and one.call is not None for one in handles) and time.monotonic() < deadline:
            self._collect_exits(stopped=True)
            self._update()
            time.sleep(TICK_SECONDS)
        if ending.state == "failed" and not self._roster.is_started:
            ending = self._preemption() or ending
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get([node.actor.end.remote() for node in handles if not node.death], timeout=3)
        for group in self._groups():
            ray.util.remove_placement_group(group)
        return ending

    def _groups(self) -> list[Any]:
        return [group for group, index in self._bundles.values() if not index]

    def _preemption(self) -> JobEnding | None:
        """Find out whether a lost node caused the failure. Ranks fail well before Ray declares a node dead."""
        silent = {name: one for name, one in self._nodes.items() if one.death or one.call is not None}
        wait_until = time.monotonic() + _NODE_DEATH_SECONDS
        while silent and time.monotonic() < wait_until:
            alive = {node.name for node in ray_capacity.live_nodes()}
            for name, node in silent.items():
                if node.node_id and node.node_id not in alive:
                    return JobEnding("preempted", f"{name} was on the Ray node {node.node_id[:8]}, which was lost")
            if any(ray.util.placement_group_table(group)["state"] == "RESCHEDULING" for group in self._groups()):
                return JobEnding("preempted", "one of its Ray nodes was lost")
            time.sleep(1)
        return None


def _log_folder() -> Path:
    """Ray has no API for its log folder, but keeps it beside the folder of its sockets."""
    this_node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
    return Path(this_node["RayletSocketName"]).parents[1] / "logs"


def main() -> int:
    # This process calls only its own cluster, which a proxy may not reach. The job's nodes do not inherit this.
    os.environ["no_proxy"] = "*"
    context = ray.init(log_to_driver=False)
    logs, client = _log_folder(), JobSubmissionClient(f"http://{context.dashboard_url}")
    prune(logs, client)
    supervisor = RaySupervisor(json.loads((LIBRARY / ray_files.SETTINGS_FILE).read_bytes()), logs, client)
    ending = supervisor.run()
    supervisor.delete_size_requests()
    print(f"The job has ended: {ending.state}. {ending.reason}\nIts nodes' output is in {logs / ray_files.FOLDER}.")
    return int(ending.state != "succeeded")


if __name__ == "__main__":
    sys.exit(main())
