"""The driver of a job on Ray: it supervises nodes that run in a placement group.

Usage: ``python -m airflow_provider_distjob.runtime.ray_gang``, as the entry point of a Ray job.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.job_submission import JobSubmissionClient
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from airflow_provider_distjob.frameworks.base import Address
from airflow_provider_distjob.runtime import ray_files
from airflow_provider_distjob.runtime.gang import NODE_EXIT_SECONDS, Ending, Gang
from airflow_provider_distjob.runtime.node import TICK
from airflow_provider_distjob.runtime.plan import Plan
from airflow_provider_distjob.runtime.ray_node import LIBRARY, DistJobNode, News
from airflow_provider_distjob.sizing import ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, slots, total_of

_KEPT_SECONDS = 7 * 24 * 60 * 60
_NODE_VERDICT_SECONDS = 40
"""Ray calls a node dead after about 30 seconds of silence."""

_EXPLAIN_AFTER_SECONDS = 2
_JOB_CONFIG = ("RAY_ADDRESS", "RAY_JOB_CONFIG_JSON_ENV_VAR")


@dataclass
class _Member:
    actor: Any
    call: Any = None
    """The call that it is working on."""
    node_id: str = ""
    ready_ranks: int = 0
    ports: list[int] = field(default_factory=list)
    is_lost: bool = False


class RayGang(Gang):
    def __init__(self, settings: dict[str, Any], logs: Path, client: JobSubmissionClient) -> None:
        self._name: str = settings["submission"]
        status_file = logs / ray_files.status_file(self._name)
        status_file.parent.mkdir(parents=True, exist_ok=True)
        plan = Plan.from_json((LIBRARY / ray_files.PLAN_FILE).read_text())
        super().__init__(plan, status_file, settings["limits"], announces_start=settings["announces_start"])
        self._settings = settings
        self._logs = logs
        self._client = client
        self._request = self._stop_request()
        self._group: Any = None
        self._members: dict[str, _Member] = {}
        self._status["log_bytes"] = dict.fromkeys(self._replicas, 0)
        self._next_explanation = time.monotonic() + _EXPLAIN_AFTER_SECONDS

    def _stop_request(self) -> Ending | None:
        try:
            asked = self._client.get_job_info(ray_files.stop_request(self._name)).metadata or {}
        except (RuntimeError, OSError):
            return None
        return Ending(asked["ending"], asked["reason"], asked["limit"] or None)

    def _requested_ending(self) -> Ending | None:
        if self._signalled and not self._request:
            self._request = self._stop_request() or Ending("cancelled", "it was stopped on Ray")
        if lost := next((name for name, member in self._members.items() if member.is_lost), None):
            return Ending("failed", f"the Ray actor of {lost} died")
        return self._request

    def _advance_start(self) -> None:
        roles, replicas = self._settings["roles"], self._plan.replicas
        if self._group is None:
            bundles = [roles[replica.role.name]["bundle"] for replica in replicas]
            selectors = [roles[replica.role.name]["selectors"] for replica in replicas]
            wishes = {"bundle_label_selector": selectors} if any(selectors) else {}
            self._group = ray.util.placement_group(bundles, "SPREAD", **wishes)
        elif not self._members and ray.util.placement_group_table(self._group)["state"] != "CREATED":
            self._explain_wait()
        elif not self._members:
            self._status.update(state="starting", reason="", placed_at=time.time())
            for index, replica in enumerate(replicas):
                bundle = roles[replica.role.name]["bundle"]
                actor = ray.remote(DistJobNode).options(
                    num_cpus=bundle.get("CPU", 0),
                    num_gpus=bundle.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                )
                member = self._members[replica.name] = _Member(actor.remote())
                member.call = member.actor.place.remote()
        elif all(member.node_id for member in self._members.values()) and not self._plan.addresses:
            self._start_nodes()

    def _explain_wait(self) -> None:
        if time.monotonic() < self._next_explanation:
            time.sleep(TICK)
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
        def address(name: str, port: int) -> Address:
            return Address(self._replicas[name]["host"], self._members[name].ports[port])

        replicas = self._plan.replicas
        addresses = {role.name: [address(r.name, 0) for r in replicas if r.role is role] for role in self._plan.roles}
        meeting_point = address(replicas[0].name, 1) if self._plan.has_stages else None
        self._plan = dataclasses.replace(self._plan, addresses=addresses, meeting_point=meeting_point)
        secrets = json.loads((LIBRARY / ray_files.ENV_FILE).read_bytes())["secrets"]
        # With these, a ray.init() in the job joins this cluster, with this job's code.
        joins = {name: os.environ[name] for name in _JOB_CONFIG if name in os.environ}
        plan_text = self._plan.to_json()
        for replica in replicas:
            own, member = self._settings["roles"][replica.role.name], self._members[replica.name]
            env = {**joins, **own["env"], **secrets}
            member.call = member.actor.start.remote(plan_text, replica.name, env, own["working_dir"])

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
                continue
            if not member.node_id:
                member.node_id, self._replicas[name]["host"], member.ports = answer
                continue
            news = answer or News(b"", None, False, 0)
            self._replicas[name]["has_output"], member.ready_ranks = True, news.ready_ranks
            self._write(name, news.output)
            self._note(name, news.exit_code, warned=news.warned, stopped=stopped)
            if news.exit_code is None:
                member.call = member.actor.poll.remote(stopped)

    def _write(self, replica: str, output: bytes) -> None:
        sizes = self._status["log_bytes"]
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

    def _stop_nodes(self, ending: Ending) -> Ending:
        deadline = time.monotonic() + self._plan.grace_period + NODE_EXIT_SECONDS
        members = self._members.values()
        while self._plan.addresses and any(one.call is not None for one in members) and time.monotonic() < deadline:
            self._note_exits(stopped=True)
            self._update()
            time.sleep(TICK)
        if ending.state == "failed":
            ending = self._loss() or ending
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get([member.actor.end.remote() for member in members if not member.is_lost], timeout=3)
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
        return ending

    def _loss(self) -> Ending | None:
        """The other ranks notice a lost node, and fail, well before Ray does."""
        silent = {name: one for name, one in self._members.items() if one.is_lost or one.call is not None}
        give_up = time.monotonic() + _NODE_VERDICT_SECONDS
        while silent and time.monotonic() < give_up:
            alive = {node.name for node in ray_capacity.live_nodes()}
            for name, member in silent.items():
                if member.node_id and member.node_id not in alive:
                    return Ending("preempted", f"{name} was on the Ray node {member.node_id[:8]}, which was lost")
            if ray.util.placement_group_table(self._group)["state"] == "RESCHEDULING":
                return Ending("preempted", "one of its Ray nodes was lost")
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
    ending = RayGang(json.loads((LIBRARY / ray_files.SETTINGS_FILE).read_bytes()), logs, client).run()
    print(f"The job has ended: {ending.state}. {ending.reason}\nIts nodes' output is in {logs / ray_files.FOLDER}.")
    return int(ending.state != "succeeded")


if __name__ == "__main__":
    sys.exit(main())
