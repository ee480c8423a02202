"""Decides who is in each round of an elastic job, and how the job ends. It does no I/O.

A round is the work of one set of nodes. For any change, the round is halted, and the next one begins once all that are
left of it have confirmed that. Ranks in an ``ElasticLoop`` pause for this, and any others are started again. Only the
coordinator knows whether a rank has failed for want of a peer, so only it decides that a failure fails the job.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from airflow_provider_distjob.runtime.elastic.membership import (
    DONE,
    FAILED,
    FINAL_PHASES,
    FROZEN,
    HALT,
    IDLE,
    OUT_OF_LOSSES,
    OUT_OF_TIME,
    PAUSED,
    READY,
    RUN,
    SETTING_UP,
    STARTED,
    SUCCEEDED,
    WAIT,
    Coordinator,
    Membership,
    NodeReport,
    NodesSeen,
    WantedSize,
    name_of,
)
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan

_FAILURE_SECONDS = 1
"""A rank may notice the loss of a peer before anything else. Its failure counts once all nodes have outlived it."""
_ROUNDS_PER_TERM = 1000
_MAX_EVENTS = 10
_MAX_NAMED = 8


class RoundCoordinator(Coordinator):
    def __init__(self, plan: Plan, elastic: ElasticPlan, *, supervised: bool, started_at: float = 0) -> None:
        """``started_at`` is when this node started. If all nodes are replacements, nothing earlier is known."""
        self._started_at = started_at
        self._plan = plan
        self._elastic = elastic
        self._supervised = supervised
        self._seen = NodesSeen({}, {}, 0, 0, 0)
        self._failed_at = math.inf

    def decide(self, current: Membership, seen: NodesSeen) -> Membership:
        self._seen = seen
        if current.phase in FINAL_PHASES:
            return current
        newest = max((one.size for one in seen.reports.values()), key=lambda size: size[0])
        current = current._replace(size=newest) if newest[0] > current.size[0] else current
        if not current.round:
            return self._first_round(current)
        current = self._with_departures(self._with_failed_newcomers(current))
        if current.phase in FINAL_PHASES:
            return current
        if self._has_succeeded(current):
            return current._replace(phase=SUCCEEDED)
        if self._has_failed_member(current):
            self._failed_at = min(self._failed_at, seen.now)
            is_sure = seen.heard_from_all_at > self._failed_at + _FAILURE_SECONDS
            return current._replace(phase=FAILED) if is_sure else current
        self._failed_at = math.inf
        return self._while_running(current) if current.phase == RUN else self._while_halted(current)

    def node_names(self, size: WantedSize) -> list[str]:
        return self._names(size.nodes or self._plan.workers)

    def wanted_names(self, current: Membership) -> list[str]:
        return self._names(self._size(current).workers)

    def size_report(self, current: Membership, seen: NodesSeen) -> dict[str, Any]:
        """``workers`` is None while the job is between sizes."""
        size, workers, ready = self._size(current), self._workers(current.members), self._candidates(current)
        present = {name_of(one.id) for one in self._present()}
        missing = [name for name in self.wanted_names(current) if name not in present]
        starting = [name for name in self.wanted_names(current) if name not in ready]
        late = [one for one in current.members if self._state(current, one) not in (READY, DONE)]
        if missing:
            note = f"{len(missing)} node(s) have not called in, such as {missing[0]}"
        elif current.phase == HALT:
            note = (
                "its ranks have yet to finish a step" if current.is_live else "its ranks are stopping, to start again"
            )
        elif workers != size.workers and not starting:
            note = "some of its ranks have finished, so it does not start anew"
        elif late and not self._elastic.restarts:
            note = "its launcher is reaching the new hosts, or running the request's script"
        else:
            note = f"the ranks of {len(starting or late)} node(s) are starting" if starting or late else ""
        problems = [one.problem for one in seen.reports.values() if one.problem and one.round == current.round]
        return {
            "revision": max(0, size.revision),
            "workers": workers if current.phase in (RUN, SUCCEEDED) and not late else None,
            "note": note,
            "problem": problems[0] if problems and workers == size.workers else "",
        }

    def _first_round(self, current: Membership) -> Membership:
        size, reports = self._size(current), {name_of(node): one for node, one in sorted(self._seen.reports.items())}
        sizes = [size.workers, self._plan.workers, size.settled]
        if any(one.predecessors for one in reports.values()):
            # Replacements that meet may be cut off from a job that still runs, unless they are all of its nodes. Only
            # a supervisor tells them how many those are. A first node that knows of no round shows that there is none.
            has_first_node = any(not reports[name].predecessors for name in reports.keys() & {*self._names(sizes[1])})
            if not (self._supervised or has_first_node) or not reports.keys() >= {*self._names(size.nodes)}:
                return current
        if not current.setup and self._plan.leader in reports:
            current = current._replace(setup=reports[self._plan.leader].setup)
        ready = self._candidates(current)
        # If the nodes for the wanted size are not all there, start at the first size instead of waiting for them.
        for names in map(self._names, sizes):
            if ready.keys() >= {*names}:
                current = self._next_round(current, [ready[name] for name in names], keeps_ranks=False)
                current = current._replace(workers_before=self._workers(names), first_began_at=current.began_at)
                # The count of losses was lost too. It was at least this.
                if losses := min(reports[name].predecessors for name in names):
                    current = self._with_loss(current._replace(losses=losses - 1), "all of its nodes")
                    current = current._replace(has_loss=False, paused_at=self._started_at)
                    current = self._with_event(current, "node left", "all nodes were lost")
                return current
        return current

    def _with_failed_newcomers(self, current: Membership) -> Membership:
        for node in (one.id for one in self._present() if one.state == FAILED and one.id not in current.members):
            text = f"{name_of(node)} failed before it could join, and its log says why"
            if not any(event[2] == text for event in current.events):
                current = self._with_event(current, "not joined", text)
        return current

    def _with_departures(self, current: Membership) -> Membership:
        reasons = {one: reason for one in current.members if (reason := self._why_departed(current, one))}
        if not reasons:
            return current
        lost = [one for one in reasons if not self._has_notice(one)]
        needed = [one for one in reasons if self._elastic.restarts or self._decides(one)]
        settled = self._names(self._size(current).settled)
        if not self._elastic.heals and any(name_of(one) in settled for one in needed):
            return current._replace(phase=FAILED)
        waited = max(
            self._elastic.node_seconds if reasons[one] == FROZEN else self._seen.gone.get(one, 0) for one in reasons
        )
        current = current._replace(
            departed=[*current.departed, *reasons],
            phase=HALT if needed and current.phase == RUN else current.phase,
            paused_at=current.paused_at or self._seen.wall_time - waited,
        )
        for reason in dict.fromkeys(reasons.values()):
            names = _listed([name_of(one) for one in reasons if reasons[one] == reason])
            current = self._with_event(current, "node left", f"{names}: {reason}")
        return self._with_loss(current, f"{name_of(lost[0])}: {reasons[lost[0]]}") if lost else current

    def _why_departed(self, current: Membership, node: str) -> str:
        if node in current.departed or (self._decides(node) and self._state(current, node) == DONE):
            return ""
        if (report := self._seen.reports.get(node)) and report.departure:
            return report.departure
        if node not in self._seen.gone:
            return ""
        silence = self._seen.gone[node]
        is_sudden = silence < self._elastic.node_seconds / 2
        return "it was killed, or its machine was lost" if is_sudden else f"it did not answer for {silence:.0f} s"

    def _with_loss(self, current: Membership, reason: str) -> Membership:
        if current.has_loss:
            return current
        current, limit = current._replace(losses=current.losses + 1, has_loss=True), self._elastic.max_losses
        if limit is None or current.losses <= limit:
            return current
        reason = f"it lost {reason}. That is one loss more than max_preemptions allows"
        return self._with_event(current, "given up", reason)._replace(phase=OUT_OF_LOSSES)

    def _has_succeeded(self, current: Membership) -> bool:
        deciding = [one for one in current.members if self._decides(one)]
        # Every rank of a loop has done the same work, but only the first has the result.
        needed = [one for one in deciding if not current.is_live or one == deciding[0] or current.includes(one)]
        is_done = all(current.includes(one) and self._state(current, one) == DONE for one in needed)
        # Ranks that are being stopped may exit with 0. Those in a loop are not stopped for a halt.
        return is_done and bool(needed) and (current.phase == RUN or (current.phase == HALT and current.is_live))

    def _has_failed_member(self, current: Membership) -> bool:
        """Ranks may fail when a node has left, and when their peers are being stopped."""
        if current.phase != RUN and (current.departed or not current.is_live):
            return False
        needed = [one for one in current.members if self._elastic.restarts or self._decides(one)]
        return any(self._state(current, one) == FAILED for one in needed)

    def _while_running(self, current: Membership) -> Membership:
        states = {one: self._state(current, one) for one in current.members}
        if any(self._seen.reports[one].holds_state for one in states if states[one] in (READY, PAUSED)):
            current = current._replace(is_live=True)
        if current.paused_at and not current.departed and {*states.values()} <= {READY, DONE}:
            before, after = current.workers_before, self._workers(current.members)
            paused = max(0.001, self._seen.wall_time - current.paused_at)
            change = f"on {after}" if before == after else f"from {before} to {after}"
            kind = "regrouped" if current.keeps_ranks else "restarted"
            current = self._with_event(current, kind, f"{change} workers; training paused for {paused:.1f} s")
            current = current._replace(
                paused_at=0, paused_seconds=current.paused_seconds + paused, workers_before=after
            )
        if PAUSED in states.values():
            return current._replace(phase=HALT, paused_at=current.paused_at or self._seen.wall_time)
        chosen = self._choose(current)
        is_unchanged = {*chosen} == {*current.members} and not current.departed
        if is_unchanged or any(self._decides(one) and states[one] == DONE for one in states):
            return current
        if not self._elastic.restarts and self._is_enough(current, chosen):
            return self._next_round(current, chosen, keeps_ranks=True)._replace(paused_at=0)
        # A loop trains until the end of its step.
        return current._replace(
            phase=HALT, paused_at=current.paused_at or (0 if current.is_live else self._seen.wall_time)
        )

    def _while_halted(self, current: Membership) -> Membership:
        states = {one: self._state(current, one) for one in current.members if one not in self._seen.gone}
        reports = [self._seen.reports[one] for one in states if states[one] != STARTED]
        error = next((one.collective_error for one in reports if one.collective_error), "")
        if error or not all(self._can_finish_step(current, one) for one in current.members):
            current = current._replace(is_broken=True)
        if not current.is_live:
            is_halted = {*states.values()} <= {IDLE}
        else:
            is_halted = all(states[one] in (IDLE, PAUSED, DONE) for one in states if current.includes(one))
        if not is_halted:
            return current
        current = current._replace(paused_at=current.paused_at or self._seen.wall_time)
        if current.is_live and not self._holders(current):
            return current._replace(is_live=False)
        if error and current.is_live and current.phase == HALT and not current.departed:
            current = self._after_collective_error(current, error, [one for one in states if states[one] == DONE])
        if current.phase in FINAL_PHASES:
            return current
        chosen = self._choose(current)
        if self._is_enough(current, chosen):
            return self._next_round(current, chosen, keeps_ranks=current.is_live)
        return self._waiting(current, chosen)

    def _can_finish_step(self, current: Membership, node: str) -> bool:
        state = self._state(current, node)
        if node in self._seen.gone or state == IDLE:
            return False
        if state == PAUSED:
            return self._seen.reports[node].finished_round == current.round
        return node not in current.departed or (self._has_notice(node) and state == READY)

    def _after_collective_error(self, current: Membership, error: str, finished: Sequence[str]) -> Membership:
        if finished:
            reason = (
                f"the ranks of {name_of(finished[0])} have finished while other ranks were still training. All ranks "
                "must make the same calls to ElasticLoop.batches(). To end one early, call stop() on the loop"
            )
            return self._with_event(current, "given up", reason)._replace(phase=FAILED)
        current = self._with_event(current, "connection lost", error)
        return self._with_loss(current, f"a connection between its ranks: {error}")

    def _waiting(self, current: Membership, chosen: Sequence[str]) -> Membership:
        holders, limit = self._holders(current), self._elastic.wait_seconds
        if current.phase != WAIT or holders != list(current.members):
            missing = _listed([name for name in self.wanted_names(current) if name not in map(name_of, chosen)])
            if current.phase != WAIT:
                text = f"for {missing}, up to {limit:.0f} s, with min_workers of {self._elastic.min_workers}"
                current = self._with_event(current, "waiting", text)
            return self._next_round(current, holders, keeps_ranks=True)._replace(phase=WAIT)
        return current._replace(phase=OUT_OF_TIME) if self._seen.wall_time - current.paused_at > limit else current

    def _next_round(self, current: Membership, nodes: Sequence[str], *, keeps_ranks: bool) -> Membership:
        lasted = max(0, self._seen.wall_time - current.began_at)
        return current._replace(
            # An earlier coordinator may have begun rounds that only some nodes have heard of.
            round=max(current.round + 1, (self._seen.term - 1) * _ROUNDS_PER_TERM),
            phase=RUN,
            members={one: current.members.get(one) or self._seen.reports[one].address for one in nodes},
            began_at=max(self._seen.wall_time, current.began_at + 0.001),
            keeps_ranks=keeps_ranks,
            departed=(),
            is_broken=False,
            has_loss=False,
            missing_nodes=max(0, self._size(current).settled - self._workers(nodes)),
            missing_node_seconds=current.missing_node_seconds + current.missing_nodes * lasted,
        )

    def _choose(self, current: Membership) -> list[str]:
        """The next round's nodes. A resize waits for all of its nodes, and one that was lost is taken back at once."""
        size, ready = self._size(current), self._candidates(current)
        names = self._names(size.workers)
        if not ready.keys() >= {*names}:
            settled = {*self._names(size.settled)}
            names = [name for name in ready if name in settled or ready[name] in current.members]
        roles = [role.name for role in self._plan.roles]
        replicas = sorted(map(self._plan.replica, names), key=lambda one: (roles.index(one.role.name), one.number))
        chosen = [ready[replica.name] for replica in replicas]
        if not current.is_live:
            return chosen
        # Nodes that were to leave stay for a round if only they have the model.
        holders, wanted = self._holders(current), {*chosen}
        return list(dict.fromkeys([*([one for one in holders if one in wanted] or holders), *chosen]))

    def _candidates(self, current: Membership) -> dict[str, str]:
        """The id of each node that could be in the next round, by its name."""
        state = PAUSED if current.is_live else IDLE
        # A launcher's worker that was taken off its list still serves, and can be put back.
        takes_any = current.phase == RUN and not self._elastic.restarts
        nodes = [one.id for one in self._present() if (one.state == state or takes_any) and not one.departure]
        if current.phase == RUN:
            nodes = [one for one in (*nodes, *current.members) if one not in current.departed]
        return {name_of(node): node for node in sorted(nodes)}

    def _holders(self, current: Membership) -> list[str]:
        reports = {one.id: one for one in self._present() if one.holds_state and one.state != DONE}
        return [one for one in current.members if current.is_live and current.includes(one) and one in reports]

    def _is_enough(self, current: Membership, nodes: Sequence[str]) -> bool:
        """Ranks cannot be started without the nodes of the other roles, such as a launcher."""
        required = {one.name for one in self._plan.replicas if one.role.name != self._elastic.role}
        has_required = current.is_live or required <= {*map(name_of, nodes)}
        return has_required and self._workers(nodes) >= self._elastic.min_workers

    def _with_event(self, current: Membership, kind: str, text: str) -> Membership:
        # An event's time is also its id.
        at = max(self._seen.wall_time, current.events[-1][0] + 0.001 if current.events else 0)
        return current._replace(events=[*current.events[1 - _MAX_EVENTS :], [at, kind, text]])

    def _present(self) -> list[NodeReport]:
        return [one for one in self._seen.reports.values() if one.id not in self._seen.gone and one.state != SETTING_UP]

    def _state(self, current: Membership, node: str) -> str:
        """A node that has yet to speak of the current round may be starting its ranks, whatever it said last."""
        report = self._seen.reports.get(node)
        return report.state if report and report.round == current.round else STARTED

    def _has_notice(self, node: str) -> bool:
        return node in self._seen.reports and self._seen.reports[node].has_notice

    def _decides(self, node: str) -> bool:
        return self._plan.replica(name_of(node)).role.decides

    def _workers(self, nodes: Collection[str]) -> int:
        launchers = len(self._plan.replicas) - self._plan.workers
        return max(0, len(nodes) - launchers)

    def _size(self, current: Membership) -> WantedSize:
        size, first = WantedSize(*current.size), self._plan.workers
        return size if size.revision >= 0 else WantedSize(-1, first, first, first)

    def _names(self, workers: int) -> list[str]:
        return [replica.name for replica in self._plan.resized(workers).replicas]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
