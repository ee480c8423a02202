"""Chooses the node that coordinates a job, so that any node can be lost and no two parts of a job train apart.

The *voters* are the nodes that the job knows of. A node coordinates only while a quorum of them has lately confirmed
that it follows that node: this is its *lease*. It passes the lease on to its followers, whose ranks commit nothing
without one. A lease is shorter than the silence after which a node is given up, so by then that node has stopped.

A quorum is a majority of the voters that are not known to be dead. Silence proves nothing, since the silent nodes may
be going on by themselves. As in Raft, coordinators are told apart by their *term*, and while the voters change, a
quorum of the old ones is needed as well as one of the new. Nothing here does I/O.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.elastic.membership import (
    FINAL_PHASES,
    Coordinator,
    Membership,
    NodeReport,
    NodesSeen,
    WantedSize,
    name_of,
)

_HEARTBEATS_PER_TIMEOUT = 30
_LATE_HEARTBEATS = 3
_LEASE_SHARE = 0.7
_SENIORS = 4


class SharedRecord(NamedTuple):
    """What every node keeps of the job, so that any of them can coordinate it."""

    term: int = 0
    serial: int = 0
    voter_sets: Sequence[Sequence[str]] = ()
    """Each has the longest-serving node first. There are several until all voters know of the last."""
    contacts: Mapping[str, Sequence[Any]] = {}
    membership: Membership = Membership()

    @property
    def version(self) -> tuple[int, int]:
        return self.term, self.serial

    @property
    def voters(self) -> list[str]:
        return list(self.contacts)


class PeerStatus(NamedTuple):
    report: NodeReport
    contact: Sequence[Any]
    """The host and port at which it listens for other nodes, if it does."""
    leader: str
    """The node that it follows. Its own id if it coordinates, or wants to."""
    leader_contact: Sequence[Any]
    term: int
    promised_to: str
    """The only node that it will follow in that term."""
    version: Sequence[int]
    has_lease: bool
    struck_off: Sequence[str]
    size_report: Mapping[str, Any]
    unled_since: float
    """The wall time at which its last coordinator fell silent. It is 0 while the node is led, or never was."""

    @property
    def promise(self) -> tuple[int, str]:
        return self.term, self.promised_to


class PeerMessage(NamedTuple):
    status: PeerStatus
    sent_at: float
    echo: float | None
    """The last ``sent_at`` that came the other way. Leases count from it, so no two clocks are ever compared."""
    lease_seconds: float
    record: SharedRecord | None

    @classmethod
    def from_json(cls, data: Sequence[Any]) -> PeerMessage:
        (report, *status), *times, record = data
        if record:
            record = SharedRecord(*record)._replace(membership=Membership(*record[-1]))
        return cls._make([PeerStatus(NodeReport(*report), *status), *times, record])


class _Heard(NamedTuple):
    message: PeerMessage
    at: float


class Peer:
    """One node's part in the rendezvous. Times are on that node's monotonic clock."""

    def __init__(
        self,
        report: NodeReport,
        contact: Sequence[Any],
        coordinator: Coordinator,
        *,
        first_leader: str,
        timeout: float,
        breaks_ties: bool,
        now: float,
    ) -> None:
        """Without ``breaks_ties``, half of the voters are no quorum until a supervisor says who is lost."""
        self.id = report.id
        self.report = report
        self.record = SharedRecord()
        self.leader = ""
        self.lease_until = -math.inf
        self.size_report: Mapping[str, Any] = {}
        self.connected: set[str] = set()
        self.heartbeat_seconds = timeout / _HEARTBEATS_PER_TIMEOUT
        self.is_replaced = False
        self._contact = contact
        self._coordinator = coordinator
        self._first_leader = first_leader
        self._timeout = timeout
        self._breaks_ties = breaks_ties
        self._term, self._promised_to = 0, ""
        self._heard: dict[str, _Heard] = {}
        self._followed_at: dict[str, float] = {}
        self._dead: set[str] = set()
        self._struck_off: set[str] = set()
        """The dead nodes that cannot have voted this one out first, and so no longer count towards a quorum."""
        self._newest = {name_of(self.id): self.id}
        """The last node of each name that this one knows of."""
        self._running_names: set[str] = set()
        self._now = self._watching_since = now
        self._leading_since = math.inf
        self._led_at = self._unled_since = 0.0
        self._voters_version = (0, 0)

    @property
    def has_lease(self) -> bool:
        return self._now < self.lease_until

    @property
    def status(self) -> PeerStatus:
        leads = self.leader == self.id
        return PeerStatus(
            self.report,
            self._contact,
            self.leader,
            self._contact_of(self.leader),
            self._term,
            self._promised_to,
            self.record.version,
            leads and self.has_lease,
            sorted(self._struck_off & self.record.contacts.keys()),
            self.size_report if leads else {},
            self._unled_since,
        )

    def message_to(self, node: str | None, known_version: Sequence[int], now: float) -> PeerMessage:
        """``node`` is None until the other side of a connection has said who it is."""
        heard = self._heard.get(node or "")
        grants = self.leader == self.id and node in self.record.contacts and self.record.term == self._term
        return PeerMessage(
            self.status,
            now,
            heard.message.sent_at if heard else None,
            max(0, self.lease_until - now) if grants else 0,
            self.record if self.record.version > tuple(known_version) else None,
        )

    def receive(self, message: PeerMessage, now: float) -> None:
        status, node = message.status, message.status.report.id
        if message.record and message.record.version > self.record.version:
            if not self.record.voter_sets:
                # A new first node gave itself a lease, since it took the job for one that had yet to start.
                self.lease_until = -math.inf
            self.record = message.record
            # A new node learns of the voters only now, and some may have been replaced, even by itself.
            for voter in self.record.voters:
                if voter < self._newest.get(name_of(voter), voter):
                    self._note_dead(voter, is_struck_off=False)
        if node in self._dead or node == self.id:
            return
        if node not in self._heard:
            self._note_successor(node, now)
        self._heard[node] = _Heard(message, now)
        for other in status.struck_off:
            self._note_dead(other, is_struck_off=True)
        if status.leader == self.id:
            self._followed_at[node] = now
        if node == self.leader == status.leader:
            self.size_report = status.size_report
            if message.echo is not None and message.lease_seconds and self.record.term == status.term:
                self.lease_until = max(self.lease_until, message.echo + message.lease_seconds)

    def note_refused(self, contact: Sequence[Any], now: float) -> None:
        """A node listens for as long as it lives. A firewall can refuse too, but the connections go silent first."""
        for node, heard in self._heard.items():
            is_sudden = now - heard.at < _LATE_HEARTBEATS * self.heartbeat_seconds
            if is_sudden and node not in self.connected and tuple(heard.message.status.contact) == tuple(contact):
                self._note_dead(node, now < self.lease_until)

    def note_roster(self, nodes: Mapping[str, Sequence[Any] | None], now: float) -> None:
        """Take a supervisor's list of the nodes that it runs. An id with no contact stands for a name that has none."""
        for node in nodes:
            self._note_successor(node, now)
        self._running_names = {name_of(node) for node, contact in nodes.items() if contact}

    def tick(self, now: float, wall_time: float) -> None:
        # A node that was itself held up has not been listening, so it cannot tell who was silent.
        was_held_up, self._now = now - self._now > self._timeout / 3, now
        is_well_led = self._is_well_led()
        if was_held_up or is_well_led:
            self._watching_since = now
        # Training goes on only with a lease, and not as soon as some node claims to coordinate.
        if is_well_led and self.has_lease:
            self._led_at, self._unled_since = wall_time, 0
        elif was_held_up or (self.leader == self.id and self.has_lease):
            self._led_at = self._unled_since = 0
        else:
            self._unled_since = self._led_at
        self.is_replaced |= any(name_of(one) == name_of(self.id) and one > self.id for one in self.record.voters)
        self._choose_leader()
        if self.leader == self.id and self._renew_lease():
            self._leading_since = min(self._leading_since, now)
            self._coordinate(wall_time)
        else:
            self._leading_since = math.inf

    def contacts_to_dial(self) -> set[tuple[Any, ...]]:
        """While its leader is on time, a node needs only the senior ones. Else all nodes look for each other."""
        if self.record.membership.phase in FINAL_PHASES:
            return set()
        needed = self._watched() if self._is_well_led() else {*self.record.voters, self.leader}
        unseen = needed - {self.id, *self._dead, *self.connected}
        wanted = [self._contact_of(one) for one in unseen]
        if not self.leader:
            statuses = [self._status_of(one) for one in self.connected & self._heard.keys()]
            wanted += [one.leader_contact for one in statuses if one.leader not in self.connected]
        return {tuple(one) for one in wanted if one} - {tuple(self._contact)}

    def names_to_dial(self) -> list[str]:
        """A new node looks for the first leader, which may be gone. So a coordinator looks for new nodes too."""
        if self.leader == self.id:
            return self.missing_names() if self.record.membership.round else []
        return [] if self.leader or self.record.voters else [self._first_leader]

    def needs_connection_to(self, node: str) -> bool:
        return node in self.connected and (node in self._watched() or not self._is_well_led())

    def awaits_first_round(self) -> bool:
        """Whether the job has yet to start for certain, or its leader is there to give up if it is not so."""
        others = [self._status_of(one).report for one in self.connected & self._heard.keys()]
        return self.leader not in ("", self.id) or any(not one.predecessors for one in others)

    def missing_names(self) -> list[str]:
        here = {name_of(one) for one in {self.id, *self.connected} - self._dead}
        return [name for name in self._node_names() if name not in here]

    def _watched(self) -> set[str]:
        """Only a node that was connected to another can tell that it has died, and its successor needs to know."""
        seniors = self.record.voters[:_SENIORS]
        return {self.leader, *(self.record.voters if self.id in seniors else seniors)}

    def _node_names(self) -> list[str]:
        size = max(self.record.membership.size, self.report.size, key=lambda one: one[0])
        return self._coordinator.node_names(WantedSize(*size))

    def _note_successor(self, successor: str, now: float) -> None:
        self._newest[name_of(successor)] = max(successor, self._newest.get(name_of(successor), ""))
        for node in {*self.record.voters, *self._heard, self.id}:
            if name_of(node) == name_of(successor) and node < successor:
                self._note_dead(node, now < self.lease_until)

    def _note_dead(self, node: str, is_struck_off: bool) -> None:
        self.is_replaced |= node == self.id
        self._dead.add(node)
        if is_struck_off:
            self._struck_off.add(node)

    def _status_of(self, node: str) -> PeerStatus:
        return self._heard[node].message.status

    def _contact_of(self, node: str) -> Sequence[Any]:
        if node == self.id:
            return self._contact
        return self._status_of(node).contact if node in self._heard else self.record.contacts.get(node, ())

    def _silence(self, node: str) -> float:
        heard = self._heard.get(node)
        return 0 if node == self.id else self._now - max(heard.at if heard else -math.inf, self._watching_since)

    def _is_gone(self, node: str) -> bool:
        return node in self._dead or self._silence(node) > self._timeout

    def _is_well_led(self) -> bool:
        heard = self._heard.get(self.leader)
        if heard is None or self.leader not in self.connected or self.leader in self._dead:
            return False
        return heard.message.status.has_lease and self._now - heard.at < _LATE_HEARTBEATS * self.heartbeat_seconds

    def _choose_leader(self) -> None:
        if self.is_replaced:
            self.leader, self.lease_until = "", -math.inf
            return
        places = {node: place for place, node in enumerate(self.record.voters)}

        def seniority(node: str) -> tuple[float, str]:
            return places.get(node, math.inf), node

        others = [one for one in self.connected & self._heard.keys() if not self._is_gone(one)]
        claims = {one: self._status_of(one) for one in others if self._status_of(one).leader == one}
        in_office = [one for one in claims if claims[one].has_lease and claims[one].version[0] >= self.record.term]
        best = max(in_office, key=lambda one: claims[one].term) if in_office else min(claims, key=seniority, default="")
        if self.leader == self.id:
            if self.has_lease:
                return
        elif self.leader and not self._is_gone(self.leader) and self._status_of(self.leader).leader == self.leader:
            # Its leader may be counting on this node, unless another has since won a later term.
            is_outdated = bool(in_office) and claims[best].version[0] > self._status_of(self.leader).term
            self._follow(best if is_outdated else self.leader)
            return
        if in_office or (best and (not places or seniority(best) < seniority(self.id))):
            self._follow(best)
        elif places:
            has_senior = any(not self._is_gone(one) and seniority(one) < seniority(self.id) for one in places)
            self.leader = "" if has_senior else self.id
        else:
            self.leader = self.id if name_of(self.id) == self._first_leader else ""

    def _follow(self, node: str) -> None:
        self.leader, status = node, self._status_of(node)
        if status.term > self._term:
            self._term, self._promised_to = status.term, node

    def _followers(self) -> dict[str, PeerMessage]:
        messages = {one: heard.message for one, heard in self._heard.items() if one not in self._dead}
        return {one: message for one, message in messages.items() if message.status.leader == self.id}

    def _renew_lease(self) -> bool:
        """Returns whether a quorum follows this node in its present term."""
        followers = self._followers()
        promises = [(self._term, self._promised_to), *(one.status.promise for one in followers.values())]
        rivals = [term for term, node in promises if node != self.id and term >= self._term]
        if rivals or self.record.term > self._term:
            self._term, self._promised_to = max([*rivals, self.record.term]) + 1, self.id
        confirmed = {self.id: self._now}
        for node, message in followers.items():
            if message.status.promise == (self._term, self.id) and message.echo is not None:
                confirmed[node] = message.echo
        until = self._quorum_confirmed_at(confirmed) + _LEASE_SHARE * self._timeout
        self.lease_until = max(self.lease_until, until)
        return self._now < until

    def _quorum_confirmed_at(self, confirmed: Mapping[str, float]) -> float:
        if not self.record.voter_sets:
            return self._now  # The first round needs every node, so the first leader has no rival.
        times = [
            self._majority_at(voters, confirmed) for voters in self.record.voter_sets if {*voters} - self._struck_off
        ]
        # When every name is accounted for, there is no other part of the job.
        by_name = {name_of(node): at for node, at in sorted(confirmed.items())}
        voters = {*self.record.voters} - self._struck_off
        names = self._running_names or {*map(name_of, voters), *self._node_names()}
        return max(min(times, default=-math.inf), min(by_name.get(name, -math.inf) for name in names))

    def _majority_at(self, voters: Sequence[str], confirmed: Mapping[str, float]) -> float:
        times = [confirmed.get(one, -math.inf) for one in voters if one not in self._struck_off]
        newest_first, half = sorted(times, reverse=True), len(times) // 2
        if self._breaks_ties and len(times) % 2 == 0:
            return max(newest_first[half], min(newest_first[half - 1], times[0]))
        return newest_first[half]

    def _coordinate(self, wall_time: float) -> None:
        record, followers = self.record, self._followers()
        known = {*record.voters, *record.membership.members}
        # A node that has just replaced a frozen coordinator never heard from it. The voters know since when.
        statuses = [self.status, *map(self._status_of, (known - self._dead) & self._heard.keys())]
        unled = [one.unled_since for one in statuses if record.term < self._term]
        leaderless_for = wall_time - min(filter(None, unled), default=wall_time)
        gone = {one: max(self._silence(one), leaderless_for) for one in known if self._is_left_out(one)}
        present = {one for one in followers if one in self.connected and not self._is_gone(one)}
        reports = {one: self._status_of(one).report for one in present | (known & self._followed_at.keys())}
        heard_at = [self._followed_at.get(one, -math.inf) for one in known - gone.keys() - {self.id}]
        seen = NodesSeen(
            {**reports, self.id: self.report}, gone, self._now, min([self._now, *heard_at]), wall_time, self._term
        )
        membership = self._coordinator.decide(record.membership, seen)
        self.size_report = self._coordinator.size_report(membership, seen)
        record = record._replace(membership=membership)
        if membership.members or record.voter_sets:
            voters = [one for one in record.voters if one not in gone]
            voters += sorted({self.id, *present} - {*voters}, key=lambda one: (one != self.id, one))
            record = self._with_voters(record._replace(term=self._term), voters, followers)
        if record != self.record:
            self.record = record._replace(serial=record.serial + 1)
        for node in self._heard.keys() - known - self.connected:
            del self._heard[node]
            self._followed_at.pop(node, None)

    def _is_left_out(self, node: str) -> bool:
        if node in self._dead:
            return True
        if node == self.id:
            return False
        # Nodes that were cut off together with this one get a moment to connect again.
        leading_for = self._now - self._leading_since
        if leading_for > _LATE_HEARTBEATS * self.heartbeat_seconds and self._is_gone(node):
            return True
        followed_at = max(self._followed_at.get(node, -math.inf), self._watching_since, self._leading_since)
        return self._now - followed_at > self._timeout

    def _with_voters(
        self, record: SharedRecord, voters: list[str], followers: Mapping[str, PeerMessage]
    ) -> SharedRecord:
        sets = [*record.voter_sets]
        if not sets or voters != list(sets[-1]) or record.term != self.record.term:
            sets, self._voters_version = [*sets, voters], (record.term, record.serial + 1)
        elif all(
            one == self.id or (one in followers and tuple(followers[one].status.version) >= self._voters_version)
            for one in voters
        ):
            sets = sets[-1:]
        everyone = dict.fromkeys(one for voter_set in sets for one in voter_set)
        return record._replace(voter_sets=sets, contacts={one: list(self._contact_of(one)) for one in everyone})
