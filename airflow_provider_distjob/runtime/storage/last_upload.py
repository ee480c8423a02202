"""Uploads the checkpoint folder when a round's ranks have ended, and holds a success back until that is done."""

from __future__ import annotations

import functools
import time

from airflow_provider_distjob.runtime.storage.bucket import StoreError
from airflow_provider_distjob.runtime.storage.exits import ExitKind
from airflow_provider_distjob.runtime.storage.machine import Machine, in_background
from airflow_provider_distjob.runtime.storage.machine_round import MachineRound
from airflow_provider_distjob.runtime.storage.manifests import END, Coverage, Label
from airflow_provider_distjob.runtime.storage.transfers import Upload

_SUCCESS_SECONDS = 3
_SUCCESS_POLL_SECONDS = 5
_SERVER_OUTAGES = 6
"""A successful job waits for the last uploads of its serving nodes for this many times the limit of an outage."""


class LastUpload:
    def __init__(self, machine: Machine) -> None:
        self.holds_unsaved_work = False
        self._machine = machine
        in_background(self._end_with_the_job)

    def note_stop(self, node: str, number: int) -> None:
        """Call this just before ranks are told to stop. A file that is being written now may be cut short."""
        if (current := self._machine.round) and current.writer.number == number:
            current.stopping.add(node)
            current.open_at_stop.update(self._machine.folder.open_for_writing())

    def has_job_succeeded(self) -> bool:
        """Wait a moment for the news that the ranks of all deciding nodes have succeeded."""
        if not (current := self._machine.round):
            return False
        deadline = time.monotonic() + _SUCCESS_SECONDS
        in_background(lambda: self._look_for_success(current, deadline))
        return current.job_succeeded.wait(_SUCCESS_SECONDS)

    def finish(self, node: str, number: int, exit_kind: ExitKind) -> None:
        """Returns once all that this node is responsible for is in the store. Raises if that has failed."""
        began = time.monotonic()
        with self._machine.lock:
            # The other nodes on this machine may have gone on to a round in which the name stands for one of them.
            if not (current := self._machine.round) or current.writer.number != number or node not in current.nodes:
                return
            current.exits[node] = exit_kind
            if exit_kind is ExitKind.SUCCEEDED:
                current.stopping.discard(node)
            if current.successes == current.deciders_of_job:
                current.job_succeeded.set()
            if current.successes and current.has_servers:
                in_background(functools.partial(current.writer.publish_success, current.successes))
            self._machine.lock.notify_all()
            if not current.has_ended:
                return  # The last node on this machine waits for the upload.
            self._add_end(current)
        self.holds_unsaved_work = True
        self._machine.wait_for_uploads(began)
        if self._machine.queue.failure:
            raise self._machine.queue.failure
        if exit_kind is ExitKind.SUCCEEDED and current.nodes[node].decides and current.has_servers:
            self._wait_for_servers(current)
        self.holds_unsaved_work = False

    def _add_end(self, current: MachineRound) -> None:
        job_has_succeeded = current.job_succeeded.is_set()
        covered = [one for name, one in current.nodes.items() if job_has_succeeded or name in current.exits]
        if len(covered) <= current.nodes_uploaded_at_end:
            return
        if not job_has_succeeded and (doubt := self._why_not_whole(current)):
            if self._machine.folder.has_changed(self._machine.folder.scan_without_logs()):
                self._machine.say(f"The last changes in the checkpoint folder are not uploaded, since {doubt}.")
            # Even an unchanged folder sends no part: its ranks may have been about to write their shards.
            return
        # A node that still runs may write to the folder.
        snapshot = self._machine.folder.snapshot(copy=len(current.exits) < len(current.nodes))
        current.nodes_uploaded_at_end = len(covered)
        self._machine.queue.add(Upload(current.writer, Label(END), snapshot, Coverage.of(covered, current.successes)))

    def _why_not_whole(self, current: MachineRound) -> str:
        if doubt := current.why_not_whole():
            return doubt
        # If this machine has written shards before and has no new one, another's new shard would be paired with it.
        is_writer = any(version.written for version in self._machine.folder.latest.files.values())
        is_behind = is_writer and not self._machine.folder.has_changed(self._machine.folder.scan_without_logs())
        return "this machine may have been about to save" if is_behind and current.was_interrupted else ""

    def _wait_for_servers(self, current: MachineRound) -> None:
        """The last deciding node waits for the other machines, since the job succeeds as soon as it exits."""
        began, seconds = time.monotonic(), self._machine.settings.outage_seconds
        looking = in_background(lambda: self._until_servers_have_uploaded(current))
        while looking.is_alive():
            looking.join(0.2)
            self._machine.outage.raise_after(seconds, began)
        if not current.is_saved:
            raise StoreError(f"Other nodes have not finished their upload in {_SERVER_OUTAGES * seconds:.0f} s.")

    def _until_servers_have_uploaded(self, current: MachineRound) -> None:
        writer, seconds = current.writer, _SERVER_OUTAGES * self._machine.settings.outage_seconds
        deadline = time.monotonic() + (seconds if current.counts_commits else self._machine.settings.outage_seconds)
        while writer.coverage(Label(END)).succeeded == current.deciders_of_job:
            if writer.coverage(Label(END)).is_complete(Label(END), writer.members):
                writer.complete(Label(END))
                break
            if time.monotonic() > deadline:
                if current.counts_commits:
                    return
                # A job whose ranks keep running through changes also outlives the loss of a worker.
                self._machine.warn("The last checkpoint lacks the files of a worker that has not uploaded them.")
                writer.complete(Label(END), without_missing=True)
                break
            time.sleep(0.5)
        current.is_saved = True

    def _look_for_success(self, current: MachineRound, deadline: float) -> None:
        while not current.job_succeeded.is_set():
            if current.writer.has_job_succeeded():
                current.job_succeeded.set()
            elif time.monotonic() > deadline:
                return
            time.sleep(0.2)

    def _end_with_the_job(self) -> None:
        """Upload for the nodes that only serve, such as MPI's workers, as soon as the deciding ones have succeeded."""
        while True:
            time.sleep(min(_SUCCESS_POLL_SECONDS, self._machine.settings.quiet_seconds))
            current = self._machine.round
            if not current or current.deciders - current.exits.keys() or len(current.exits) == len(current.nodes):
                continue
            self._look_for_success(current, deadline=0)
            if current.job_succeeded.is_set():
                with self._machine.lock:
                    try:
                        self._add_end(current)
                    except OSError as error:
                        self._machine.say(f"The last checkpoint cannot be copied for now: {error}.")
