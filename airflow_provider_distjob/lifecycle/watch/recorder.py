"""Records a job's statuses in a task's progress, for every task that submits, resizes or waits for the job."""

import pendulum

from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.lifecycle.watch.progress_store import ProgressStore
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import BackendStatus, JobState


class StatusRecorder:
    """An event gets the time at which it happened, which may be long before this task came to look."""

    def __init__(self, ref: JobRef, store: ProgressStore, redact: Redactor, log: Logger) -> None:
        self.progress = store.progress_for(ref)
        self.status: BackendStatus | None = None
        self._name = ref.submission
        self._store = store
        self._redact = redact
        self._log = log
        self._viewed = self._shown_from_logs

    def record(self, status: BackendStatus) -> bool:
        """Returns whether ``status`` is new. Nothing follows a final one."""
        # The backend's reason can quote what the job printed.
        if (reason := self._redact(status.reason)) != status.reason:
            status = status.model_copy(update={"reason": reason})
        if status == self.status or (self.status and self.status.state.is_finished):
            return False
        for name, address in status.links.items() - (self.status.links.items() if self.status else set()):
            if not status.state.is_finished:
                self._log.info("%s: %s", name, address)
        self.status = status
        self._record_states(status)
        if status.elastic:
            self._record_resizes(status.elastic.size)
        if self.progress.note_status(status):
            self._store.note_change()
        self._update_view(status)
        return True

    def note_output(self) -> None:
        self._store.note_change()
        if self.status and self._shown_from_logs != self._viewed:
            self._update_view(self.status)

    @property
    def _shown_from_logs(self) -> tuple[object, ...]:
        return self.progress.membership, self.progress.runs

    def _update_view(self, status: BackendStatus) -> None:
        self._viewed, progress = self._shown_from_logs, self.progress
        if progress.set_view(JobTabView.of(progress.membership.applied_to(status), progress.runs)):
            self._store.note_change()

    def _record_states(self, status: BackendStatus) -> None:
        progress, known, state = self.progress, self.progress.clock.milestones, status.state
        if not progress.view and status.submitted_at:
            progress.add_event("submitted", self._name, status.submitted_at.timestamp())
        if status.placed_at not in (None, status.started_at) and not known.placed_at and state is not JobState.STARTING:
            self._add_state(JobState.STARTING, "", status.placed_at)
        if status.started_at and not known.started_at and state is not JobState.RUNNING:
            self._add_state(JobState.RUNNING, "", status.started_at)
        began_at = {
            JobState.QUEUED: status.submitted_at,
            JobState.STARTING: status.placed_at,
            JobState.RUNNING: status.started_at,
            JobState.STOPPING: status.stopping_at,
        }.get(state, status.finished_at)
        reason = status.reason.partition("\n")[0]
        if self._add_state(state, reason, began_at) and not state.is_finished:
            self._log.info("%s is %s%s", self._name, state.value, f": {reason}" if reason else ".")

    def _add_state(self, state: JobState, reason: str, began_at: pendulum.DateTime | None) -> bool:
        if is_new := self.progress.add_state(state, reason, began_at.timestamp() if began_at else None):
            self._store.note_change()
        return is_new

    def _record_resizes(self, size: ElasticState) -> None:
        for change in self.progress.take_new_resizes(size):
            what = f"from {change.before} to {change.after} workers"
            event = ("resized", what) if change.state == "done" else ("not resized", f"{what}: {change.reason}")
            self.progress.add_event(*event, change.ended_at)
            self._log.info("%s was %s %s.", self._name, *event)
            self._store.note_change()
