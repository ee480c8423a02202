"""The state of one round of a job, as the uploader of one machine sees it."""

from __future__ import annotations

import collections
import threading

from airflow_provider_distjob.runtime.storage.checkpoints import RoundWriter
from airflow_provider_distjob.runtime.storage.exits import ExitKind
from airflow_provider_distjob.runtime.storage.manifests import COMMITS_PER_PROCESS, Label, Member


class CommitCounter:
    """Numbers each rank's commits, so that those which belong together get the same number on every machine.

    The count starts again with each process. If a launcher restarts the ranks when only some have made a commit, their
    later ones would otherwise be paired with the wrong step for good.
    """

    def __init__(self) -> None:
        self.last_agreed = 0
        self.unmatched: collections.Counter[int] = collections.Counter()
        """How often each rank has committed since all were last at the same number."""
        self._numbers: dict[int, int] = {}
        self._processes: dict[int, int] = {}

    def add(self, rank: int, pid: int, ranks_here: int) -> int:
        """Returns the commit's number. It becomes ``last_agreed`` once all ranks on this machine are at it."""
        number = self._numbers.get(rank, 0)
        if self._processes.get(rank, pid) != pid:
            number += COMMITS_PER_PROCESS - number % COMMITS_PER_PROCESS
        self._numbers[rank], self._processes[rank] = (number := number + 1), pid
        self.unmatched[rank] += 1
        if len(self._numbers) >= ranks_here and {*self._numbers.values()} == {number}:
            self.last_agreed = number
            self.unmatched.clear()
        return number


class MachineRound:
    """What has happened on this machine since the job's ranks were last started."""

    def __init__(self, writer: RoundWriter, *, counts_commits: bool) -> None:
        self.writer = writer
        self.counts_commits = counts_commits
        """False if ranks join while others run, since they would number the same commit differently."""
        self.nodes: dict[str, Member] = {}
        self.commits = CommitCounter()
        self.expects_commits = False
        self.is_loop = False
        """True if the ranks are in an ``ElasticLoop``. Any of them can be lost, so the first commits for all."""
        self.unconfirmed: list[Label] = []
        """The labels that this machine has uploaded since it last made sure that the other machines follow."""
        self.stopping: set[str] = set()
        """The nodes whose processes are being stopped, or have ended other than with success."""
        self.open_at_stop: set[str] = set()
        self.exits: dict[str, ExitKind] = {}
        self.nodes_uploaded_at_end = 0
        self.job_succeeded = threading.Event()
        self.is_saved = False
        self.deciders_of_job = len([member for member in writer.members if member.decides])
        self.has_servers = self.deciders_of_job < len(writer.members)

    @property
    def deciders(self) -> set[str]:
        return {name for name, member in self.nodes.items() if member.decides}

    @property
    def has_ended(self) -> bool:
        """True once every node here has ended, or every deciding one has succeeded."""
        succeeded = {name for name, exit_kind in self.exits.items() if exit_kind is ExitKind.SUCCEEDED}
        return len(self.exits) == len(self.nodes) or bool(self.deciders and self.deciders <= succeeded)

    @property
    def successes(self) -> int:
        return len([name for name in self.deciders if self.exits.get(name) is ExitKind.SUCCEEDED])

    @property
    def was_interrupted(self) -> bool:
        return ExitKind.INTERRUPTED in self.exits.values()

    @property
    def autosaves(self) -> bool:
        has_ranks_left = len(self.exits) < len(self.nodes) and not self.job_succeeded.is_set()
        return has_ranks_left and not self.expects_commits and not self.stopping

    def ranks_here(self, world_size: int) -> int:
        """A launcher may start more ranks than were planned, so this is the planned share of the real number."""
        planned = sum(member.ranks for member in self.nodes.values())
        return max(1, world_size * planned // sum(member.ranks for member in self.writer.members))

    def why_not_whole(self) -> str:
        if ExitKind.KILLED in self.exits.values():
            return "a rank was killed or crashed, perhaps while it was saving"
        if not self.was_interrupted:
            return ""
        if self.expects_commits:
            return "not every rank had called runtime.commit_checkpoint() for them when the ranks ended"
        return f"{min(self.open_at_stop)} was being written when the ranks were stopped" if self.open_at_stop else ""
