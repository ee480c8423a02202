"""Restores a machine's checkpoint folder, and has it uploaded when its ranks commit.

One uploader serves all nodes of a job that share the folder. Each of its public methods is called from its own thread.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol.setup import CheckpointUpload
from airflow_provider_distjob.runtime.storage import checkpoints
from airflow_provider_distjob.runtime.storage.autosave import save_when_quiet
from airflow_provider_distjob.runtime.storage.bucket import Bucket, StoreError
from airflow_provider_distjob.runtime.storage.folder import CheckpointFolder
from airflow_provider_distjob.runtime.storage.last_upload import LastUpload
from airflow_provider_distjob.runtime.storage.machine import STORE, Machine, in_background
from airflow_provider_distjob.runtime.storage.machine_round import MachineRound
from airflow_provider_distjob.runtime.storage.manifests import (
    AUTOSAVE,
    COMMIT,
    COMMITS_PER_PROCESS,
    END,
    Coverage,
    Label,
    Member,
)
from airflow_provider_distjob.runtime.storage.transfers import Outage, Upload

_PEER_SECONDS = 30
"""How long a rank that commits waits for the others on its machine."""

_UPLOADS_BEFORE_CHECK = {COMMIT: 3, AUTOSAVE: 60}

_NO_AUTOSAVES = (
    "No checkpoint has been saved for a while, since another machine is busy writing or uploading, or is lost."
)
_UNEVEN_COMMITS = (
    "No checkpoint is saved until every rank has called runtime.commit_checkpoint(), and {}. "
    "Call it on all ranks, also on those that write nothing."
)


class Uploader:
    def __init__(
        self,
        settings: CheckpointUpload,
        access: Mapping[str, Any],
        folder: Path,
        copies: Path,
        submission: str,
        tell: Callable[[str, str], None],
    ) -> None:
        self._machine = machine = Machine(settings, access, CheckpointFolder(folder, copies), tell)
        self.last_upload = LastUpload(machine)
        self._access = access
        self._submission = submission
        self._name = os.urandom(4).hex()
        self._resumed_from: checkpoints.Checkpoint | None = None
        self._has_restored = False
        self._solo_commits = itertools.count(1)
        machine.queue.on_done = self._check_other_machines
        machine.queue.start()
        in_background(lambda: save_when_quiet(machine))

    def restore(self) -> None:
        """Fill the folder for a node that will join a running job, unless other nodes already use it."""
        with self._machine.lock:
            if not self._has_restored:
                self._restore("", 0, has_ranks=False)

    def begin(
        self, node: str, number: int, attempt: str, members: Sequence[Member], keeps_ranks: bool, counts_commits: bool
    ) -> None:
        """Add a node to a round. The first one of the round makes the folder equal to the newest checkpoint.

        With ``keeps_ranks``, ranks run on from the last round, so only a machine that is new to the job restores.
        ``attempt`` is empty if the job's nodes have no leader to agree on one.
        """
        with self._machine.lock:
            if self._machine.round is None or self._machine.round.writer.number != number:
                if not (keeps_ranks and self._has_restored):
                    has_ranks = any(one.ranks for one in members if one.name == node)
                    self._restore("" if keeps_ranks else attempt, number, has_ranks=has_ranks)
                if keeps_ranks:
                    self._machine.queue.note_stored(())
                writer = checkpoints.RoundWriter(
                    self._machine.bucket,
                    self._resumed_from,
                    submission=self._submission,
                    attempt=attempt or self._submission.replace("-", ""),
                    number=number,
                    members=members,
                    machine=self._name,
                    kept=self._machine.settings.kept,
                    adds_to_newest=keeps_ranks,
                )
                self._machine.round = MachineRound(writer, counts_commits=counts_commits)
                # Only a loop keeps ranks that commit.
                self._machine.round.is_loop = self._machine.round.expects_commits = keeps_ranks and counts_commits
            self._machine.round.nodes[node] = next(member for member in members if member.name == node)

    def commit(self, rank: int, pid: int, world_size: int) -> None:
        """Returns once the rank may write to the folder again."""
        with self._machine.lock:
            current = self._machine.round
            if not current or not current.counts_commits:
                return
            if current.is_loop:
                if rank == 0:
                    self.commit_alone()
                return
            current.expects_commits = True
            commits = current.commits
            if (number := commits.add(rank, pid, current.ranks_here(world_size))) == commits.last_agreed:
                self._machine.upload_copy(current, Label(COMMIT, number), Coverage.of(current.nodes.values()))
                self._machine.lock.notify_all()
            elif commits.unmatched[rank] >= _UPLOADS_BEFORE_CHECK[COMMIT]:
                self._machine.warn(_UNEVEN_COMMITS.format("some ranks have called it more often than others"))
            elif commits.unmatched[rank] == 1 or number % COMMITS_PER_PROCESS == 1:
                is_over = self._machine.lock.wait_for(
                    lambda: commits.last_agreed >= number or current.stopping, _PEER_SECONDS
                )
                if not is_over and not commits.last_agreed:
                    self._machine.warn(
                        _UNEVEN_COMMITS.format(
                            f"rank {rank} has waited {_PEER_SECONDS} s for the others on its machine"
                        )
                    )

    def commit_alone(self) -> None:
        """Make a checkpoint of this machine's folder, in which a loop's first rank has saved all that it needs."""
        with self._machine.lock:
            if current := self._machine.round:
                label = Label(COMMIT, next(self._solo_commits))
                self._machine.upload_copy(current, label, Coverage.of(current.writer.members))

    def expect_commits(self, is_loop: bool = False) -> None:
        """A trainer is about to save, and will commit. A pause in the middle of its first save is no quiet moment."""
        with self._machine.lock:
            if current := self._machine.round:
                current.expects_commits = current.counts_commits
                current.is_loop |= is_loop

    def _restore(self, attempt: str, round_number: int, *, has_ranks: bool) -> None:
        began = time.monotonic()
        on_attempt = Outage(STORE, self._machine.say).with_limit(self._machine.settings.outage_seconds, began)
        bucket = Bucket(self._machine.settings.url, self._access, on_attempt, self._machine.settings.outage_seconds)
        if self._machine.round is None:
            bucket.check()
        # The last round's upload may have outlasted its time, and still be reading the folder.
        self._machine.wait_for_uploads(began)
        if attempt:
            self._resumed_from = newest = checkpoints.checkpoint_to_resume(bucket, attempt, round_number)
        else:
            self._resumed_from = newest = checkpoints.newest_checkpoint(bucket)
        files = newest.files if newest else {}
        self._machine.folder.path.mkdir(parents=True, exist_ok=True)
        try:
            checkpoints.download(bucket, self._machine.folder.remove_all_but(files), self._machine.folder.path)
        except StoreError as error:
            if not (newest and error.lacks_object):
                raise
            remedy = f"Delete {bucket.url}/{newest.key} to resume from the one before it."
            raise StoreError(f"The newest checkpoint is damaged. {error} {remedy}") from None
        self._machine.folder.note_restored(files)
        self._has_restored = True
        # Commits do not wait for a machine without ranks, so what it has restored can be pruned before it uploads.
        self._machine.queue.note_stored(files.values() if has_ranks else ())
        if newest:
            self._machine.say(
                f"Restored a checkpoint of {newest} from {bucket.url}, in {time.monotonic() - began:.1f} s."
            )

    def _check_other_machines(self, done: Upload) -> None:
        """Completing a checkpoint deletes all earlier parts, so an old part that is still there shows a stall."""
        current, kind = self._machine.round, done.label.kind
        if not current or kind == END or not done.coverage.with_ranks:
            return
        current.unconfirmed = [*(label for label in current.unconfirmed if label.kind == kind), done.label]
        if len(current.unconfirmed) >= _UPLOADS_BEFORE_CHECK[kind]:
            oldest, current.unconfirmed = current.unconfirmed[0], []
            if done.writer.coverage(oldest).nodes:
                self._machine.warn(
                    _UNEVEN_COMMITS.format("other machines are behind") if kind == COMMIT else _NO_AUTOSAVES
                )
