"""An elastic job with no processes: the real election and coordinator, over a network that the model controls.

Its nodes stand in for an agent and a loop. A step is committed by a rank once every member of its round has sent its
share, and the rank can reach them all; a model is the list of the rounds in which its steps were taken.
"""

import collections
import json
import random

from airflow_provider_distjob.frameworks.layout import RolePlan
from airflow_provider_distjob.runtime.elastic import membership as states
from airflow_provider_distjob.runtime.elastic.election import Peer, PeerMessage
from airflow_provider_distjob.runtime.elastic.membership import NodeReport, WantedSize, name_of, node_id
from airflow_provider_distjob.runtime.elastic.rounds import RoundCoordinator
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan

TIMEOUT, TICK = 6, 0.2
FAULTS = (
    "kill",
    "kill two",
    "kill leader",
    "kill rank",
    "notice",
    "freeze",
    "vanish",
    "partition",
    "cut one",
    "resize",
)


class BrokenPromise(Exception):
    pass


class Node:
    def __init__(self, job, name, number):
        self.job, self.name = job, name
        self.id = node_id(name, number)
        self.clock_offset = job.random.uniform(-1e4, 1e4)
        self.contact = (self.id, 1)
        self.peer = Peer(
            NodeReport(self.id, ("host", 1), predecessors=number - 1),
            self.contact,
            RoundCoordinator(job.plan, job.plan.elastic, supervised=job.supervised),
            first_leader="worker-0",
            timeout=TIMEOUT,
            breaks_ties=not job.supervised,
            now=self.now,
        )
        self.is_alive, self.has_machine, self.frozen_until, self.side = True, True, 0, 0
        self.ready_at = None
        """When its ranks reach their loop. None if it has none."""
        self.round, self.model, self.is_paused, self.departure = None, None, False, ""
        self.joined, self.finished_round, self.roster = None, 0, {}

    @property
    def now(self):
        return self.job.now + self.clock_offset

    @property
    def is_running(self):
        return self.is_alive and self.job.now >= self.frozen_until

    def act(self):
        membership = self.peer.record.membership
        key = (membership.round, membership.began_at, tuple(membership.members))
        is_member = membership.includes(self.id)
        is_leaving = self.departure == states.TOLD_TO_STOP
        if self.peer.is_replaced or (is_leaving and (self.is_paused or not self.round or not membership.is_live)):
            self.job.kill(self)
            return
        is_kept = membership.is_live or (self.round and membership.phase == states.RUN)
        if not is_kept or (self.round and not is_member and not (is_leaving and self.id in membership.members)):
            self.ready_at = self.round = self.model = self.joined = None
            self.departure = self.departure if is_member or is_leaving else ""
        may_join = is_member and not membership.is_broken and (membership.phase == states.RUN or membership.is_live)
        if may_join and membership.round > (self.round or (0,))[0] and not self.departure:
            self.round, self.is_paused = key, False
        is_standby = membership.is_live and self.id not in membership.members
        if self.ready_at is None and (self.round or is_standby) and not self.departure:
            self.ready_at = self.job.now + self.job.random.uniform(0.2, 2)
        is_linked = self.ready_at is not None and self.job.now >= self.ready_at
        if self.round and (membership.is_broken or membership.phase == states.WAIT or key != self.round):
            self.is_paused = True
        if is_linked and self.round and not self.is_paused:
            self.train(membership)
        if not is_linked:
            state = states.STARTED if self.ready_at or self.round else states.IDLE
        elif self.is_paused or not self.round:
            state = states.PAUSED
        else:
            state = states.READY if self.joined == self.round else states.STARTED
        changes = {
            "departure": self.departure,
            "holds_state": self.model is not None,
            "finished_round": self.finished_round,
        }
        self.peer.report = self.peer.report._replace(round=membership.round, state=state, **changes)

    def train(self, membership):
        members = [self.job.nodes[one] for one in self.round[2]]
        can_reach = all(self.job.can_talk(self, one) or not one.is_alive for one in members)
        if self.joined != self.round:
            offers = self.job.offers[self.round]
            offers.setdefault(self.id, self.model)
            if len(offers) == len(members) and can_reach:
                held = [one for one in offers.values() if one is not None]
                if self.round[0] > 1 and membership.keeps_ranks and not held:
                    raise BrokenPromise("a round goes on in place, and none of its nodes has the model")
                self.model, self.joined = max(held, key=len) if held else self.job.checkpoint, self.round
                self.job.note_join(self)
            return
        shares = self.job.shares[self.round, len(self.model)]
        shares.setdefault(self.id, membership.phase != states.RUN or bool(self.departure))
        if len(shares) == len(members) and can_reach and self.now < self.peer.lease_until:
            self.job.note_commit(self)
            self.model, self.is_paused = (*self.model, self.round), any(shares.values())
            self.finished_round = self.round[0] * self.is_paused
            if self is members[0] and len(self.model) % 5 == 0:
                self.job.checkpoint = self.model


class ElasticJob:
    def __init__(self, seed, faults=FAULTS):
        self.random = random.Random(seed)
        self.supervised = self.random.random() < 0.4
        workers, fewest = self.random.randint(2, 5), self.random.randint(1, 2)
        limits = {"min_workers": fewest, "max_losses": 1000, "node_seconds": TIMEOUT, "wait_seconds": 1e6}
        elastic = ElasticPlan("worker", 0, "worker-0", True, False, **limits)
        self.plan = Plan([RolePlan("worker", workers, 1, ["true"])], "python", "", {}, "pytorch", "n", 1, None, elastic)
        self.size = WantedSize(-1, workers, workers, workers)
        self.faults = faults
        self.is_rejecting = self.random.random() < 0.3
        """Whether a partition is a firewall's, which refuses new connections."""
        self.now, self.nodes, self.due, self.story = 0, {}, {}, []
        self.links = {}
        """The messages under way on each connection, by its two ends, the sender first."""
        self.offers, self.shares = collections.defaultdict(dict), collections.defaultdict(dict)
        self.checkpoint, self.commits, self.newest_round, self.heals_at = (), 0, None, 0

    def run(self):
        """Returns the promise that was broken, if any."""
        try:
            self.wait_until_whole()
            for _ in range(self.random.randint(1, 6)):
                self.inject(self.random.choice(self.faults))
                self.pass_time(self.random.choice([0, 0.2, 0.4, 0.8, 2, TIMEOUT, 2 * TIMEOUT]))
            self.wait_until_whole()
        except BrokenPromise as error:
            return str(error)
        return None

    def wait_until_whole(self):
        for _ in range(20 * TIMEOUT):
            commits = self.commits
            self.pass_time(1)
            training = [
                one for one in self.live() if one.joined == self.newest_round and one.joined and not one.is_paused
            ]
            is_whole = {one.name for one in training} == {*self.names(self.size.workers)}
            if (
                is_whole
                and self.commits > commits
                and self.now > max(self.heals_at, *(one.frozen_until for one in training))
            ):
                return
        if self.supervised or not self.needs_its_task():
            raise BrokenPromise("the job does not come back to its size")

    def needs_its_task(self):
        """True after a total loss, and when half of the voters are lost, among them one that is never replaced."""
        voters = {name_of(voter) for one in self.live() for voter in one.peer.record.voters}
        has_quorum = any(one.peer.has_lease for one in self.live())
        return not voters or (not has_quorum and not voters <= {one.name for one in self.live()})

    def live(self):
        return [one for one in self.nodes.values() if one.is_alive]

    def names(self, workers):
        return [f"worker-{number}" for number in range(workers)]

    def can_talk(self, one, other):
        return one.side == other.side or self.now >= self.heals_at

    def kill(self, node, *, with_machine=False):
        node.is_alive, node.has_machine = False, not with_machine
        self.due[node.name] = self.now + self.random.choice([0.2, 1, 2 * TIMEOUT]) + with_machine * TIMEOUT

    def inject(self, fault):
        live, rng = self.live(), self.random
        if not live:
            return
        node = (
            rng.choice([one for one in live if one.peer.leader == one.id] or live)
            if rng.random() < 0.4
            else rng.choice(live)
        )
        self.story.append(f"{self.now:.1f}: {fault} {node.id}")
        if fault.startswith("kill") and fault != "kill rank":
            node = next((one for one in live if one.peer.leader == one.id), node) if fault == "kill leader" else node
            for one in [node, rng.choice(live)][: 1 + (fault == "kill two")]:
                self.kill(one)
        elif fault == "kill rank" and node.round:
            node.departure, node.model, node.ready_at = node.departure or "a rank was killed", None, None
        elif fault == "notice":
            node.departure = states.TOLD_TO_STOP
        elif fault == "vanish":
            self.kill(node, with_machine=True)
        elif fault == "freeze":
            node.frozen_until = self.now + rng.uniform(0.5, 3 * TIMEOUT)
        elif fault in ("partition", "cut one"):
            for one in self.nodes.values():
                one.side = one is node if fault == "cut one" else rng.randrange(rng.choice([2, 2, 3]))
            self.heals_at = self.now + rng.uniform(0.5, 4 * TIMEOUT)
        elif fault == "resize" and self.size.settled == self.size.workers == self.size.nodes:
            after, before = rng.randint(self.plan.elastic.min_workers, 5), self.size.workers
            self.size = WantedSize(self.size.revision + 2, after, max(before, after), min(before, after))

    def pass_time(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.act_as_backend()
            # Several messages pass in a tick, so a fault may fall anywhere in a regroup.
            for _ in range(self.random.randint(1, 2)):
                running = [one for one in self.nodes.values() if one.is_running]
                for node in self.random.sample(running, len(running)):
                    self.exchange(node)

    def act_as_backend(self):
        for name in self.names(self.size.nodes):
            earlier = [one for one in self.nodes.values() if one.name == name]
            if not any(one.is_alive for one in earlier) and self.now >= self.due.get(name, 0):
                node = Node(self, name, len(earlier) + 1)
                node.side = self.random.randrange(2)
                self.nodes[node.id] = node
        for node in self.live():
            if node.name not in self.names(self.size.nodes):
                node.departure = states.TOLD_TO_STOP
            # A supervisor tells every node the size, and Kubernetes only one.
            if self.supervised or node is min(self.live(), key=lambda one: one.name):
                node.peer.report = node.peer.report._replace(size=self.size)
        roster = {}
        for node in self.nodes.values() if self.supervised else ():
            is_missed = not node.is_alive and (node.has_machine or self.now >= self.due[node.name] - 0.4)
            roster[node.name] = (f"{node.id}+", None) if is_missed else (node.id, node.contact)
        for node in filter(lambda one: one.is_running and one.roster != roster, self.live()):
            node.peer.note_roster(dict(roster.values()), node.now)
            node.roster = roster
        reached = {(one.peer.size_report.get("revision"), one.peer.size_report.get("workers")) for one in self.live()}
        if self.size.nodes != self.size.settled and (self.size.revision, self.size.workers) in reached:
            self.size = WantedSize(self.size.revision + 1, *[self.size.workers] * 3)

    def exchange(self, node):
        peer = node.peer
        for (sender, receiver), queue in list(self.links.items()):
            if receiver is node and (sender, receiver) in self.links:
                is_reachable = self.can_talk(sender, node) and sender.has_machine
                while queue and is_reachable and self.random.random() < 0.9:
                    peer.receive(queue.popleft(), node.now)
                    queue.heard_at = self.now
                if (is_reachable and not sender.is_alive and not queue) or self.now - queue.heard_at > TIMEOUT / 4:
                    del self.links[sender, node]
                    self.links.pop((node, sender), None)
        peer.connected = {
            sender.id
            for (sender, receiver), queue in self.links.items()
            if receiver is node and queue.heard_at > queue.opened_at
        }
        node.act()
        if not node.is_alive:
            return
        peer.tick(node.now, self.now)
        for other in self.dialled_by(node):
            if other.has_machine and not other.is_alive if self.can_talk(node, other) else self.is_rejecting:
                peer.note_refused(other.contact, node.now)
            elif self.can_talk(node, other) and other.is_alive and (node, other) not in self.links:
                self.links[node, other], self.links[other, node] = Link(self.now), Link(self.now)
        for (sender, receiver), queue in self.links.items():
            if sender is node:
                message = peer.message_to(receiver.id, queue.version, node.now)
                if message.record:
                    message, queue.version = (
                        PeerMessage.from_json(json.loads(json.dumps(message))),
                        message.record.version,
                    )
                queue.append(message)

    def dialled_by(self, node):
        names = node.peer.names_to_dial()
        by_name = [one for one in self.live() if one.name in names]
        return [*(self.nodes[host] for host, _ in sorted(node.peer.contacts_to_dial())), *by_name]

    def note_join(self, node):
        if not self.newest_round or node.round[1] > self.newest_round[1]:
            self.newest_round = node.round

    def note_commit(self, node):
        self.commits += 1
        # A node that leaves by agreement may be the last to learn that the step which all have finished is whole.
        is_agreed = any(self.shares[node.round, len(node.model)].values())
        # If all that went on without it have been lost since, it is the job again.
        has_rival = node.id not in self.newest_round[2] and any(
            self.nodes[one].is_alive for one in self.newest_round[2]
        )
        if has_rival and not is_agreed:
            raise BrokenPromise(f"{name_of(node.id)} commits after the job has gone on without it")


class Link(collections.deque):
    def __init__(self, now):
        super().__init__()
        self.opened_at = self.heard_at = now - 1e-6
        self.version = (0, 0)
