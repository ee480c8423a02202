"""Airflow as it really behaves towards one task: its clears, retries and resets, and the calls that it answers."""

import itertools

from airflow_provider_distjob.backends.logger import SilentLogger
from airflow_provider_distjob.lifecycle.services import (
    ENDED_TASK_STATES,
    AirflowUnavailableError,
    TaskKey,
    TryEndedError,
)
from airflow_provider_distjob.lifecycle.submission.record import ClearMark, Phase, TaskRecord
from airflow_provider_distjob.lifecycle.submission.states import TaskStatus
from airflow_provider_distjob.lifecycle.submission.whereabouts import whereabouts_in
from tests.model.processes import effect, require


class Task:
    def __init__(self, run_id, retries, deferrable):
        self.key, self.retries, self.deferrable = TaskKey(dag_id="d", task_id="t", run_id=run_id), retries, deferrable
        self._ids = (f"{number:04} {run_id}" for number in itertools.count())
        self.id, self.state, self.try_number, self.max_tries = next(self._ids), None, 0, retries
        self.places, self.has_store = (None,), False
        self.clears = self.clears_of_run = 0
        self.clears_of_try, self.last_started = {}, None
        self.xcoms, self.record, self.result = {}, None, None
        self.event = self.trigger_id = self.worker = None
        self.has_just_deferred = False
        """Until the scheduler has heard that the worker which deferred has exited."""

    @property
    def has_ended(self):
        return self.state in ENDED_TASK_STATES

    @property
    def clear_mark(self):
        return ClearMark(trace=str(self.clears), clears_of_run=self.clears_of_run)

    @property
    def status(self):
        return TaskStatus(self.state, self.max_tries, self.clear_mark)

    def is_submitting(self, ref):
        record = TaskRecord.from_dict(self.record)
        return record.phase is Phase.SUBMITTING and record.ref.submission == ref.submission

    def clear(self):
        self.id, self.clears, self.clears_of_run = next(self._ids), self.clears + 1, self.clears_of_run + 1
        if self.state == "running":
            self.state = "restarting"
        else:
            self.state, self.event, self.max_tries = None, None, self.try_number + self.retries

    def complete_restart(self):
        """The event stays, and the next try resumes with it."""
        self.state, self.max_tries = None, self.try_number + self.retries

    def reset(self):
        """What a new scheduler does to the tasks of a dead one. It does not raise max_tries, even after a clear."""
        self.id, self.state, self.event = next(self._ids), None, None

    def schedule(self):
        self.state, self.try_number = "queued", self.try_number + 1

    def fail(self):
        if self.try_number > self.max_tries:
            self.end("failed")
            return
        # A try that fails before it runs passes its id on.
        self.id = next(self._ids) if self.state == "running" else self.id
        self.state, self.event = "up_for_retry", None

    def end(self, state):
        self.state, self.event = state, None


class Services:
    """What one try's worker or trigger gets. It is also that try's task state store."""

    log, in_triggerer = SilentLogger(), False

    def __init__(self, task, backend, *, refuses_old_tries=False):
        self._task, self._backend, self._try_id, self._refuses_old_tries = task, backend, task.id, refuses_old_tries

    def _call(self, action, *, needs_current_try=False):
        def checked():
            if (needs_current_try or self._refuses_old_tries) and self._task.id != self._try_id:
                raise TryEndedError
            return action()

        return effect(checked, AirflowUnavailableError)

    async def create_backend(self, conn_id):
        return self._backend.at(conn_id)

    async def resolve_secrets(self, secret_envs):
        return {}

    async def push_xcom(self, task, key, value):
        await self._call(lambda: self._task.xcoms.update({key: value}))

    async def pull_xcom(self, task, key):
        return await self._call(lambda: self._task.xcoms.get(key))

    async def task_state(self, task, if_absent=None):
        return await effect(lambda: self._task.state, AirflowUnavailableError)

    def record_ending(self, task, summary):
        pass

    record_time = record_ending

    async def load(self):
        saved = await self._call(lambda: self._task.record if self._task.id == self._try_id else None)
        return saved and TaskRecord.from_dict(saved)

    async def save(self, record):
        await self._call(lambda: setattr(self._task, "record", record.to_dict()), needs_current_try=True)

    async def load_result(self):
        return await self._call(lambda: self._task.result, needs_current_try=True)

    async def save_result(self, result):
        await self._call(lambda: setattr(self._task, "result", result), needs_current_try=True)


class ConsoleServices(Services):
    """A command reads the task's record in the database."""

    _times_told_of_a_live_job = 0

    async def whereabouts(self, ref):
        told = await effect(lambda: whereabouts_in(TaskRecord.from_dict(self._task.record), self._task.status, ref))
        if told.job and not told.is_leaving and not self._backend.status_of(told.job).state.is_finished:
            # A cancel that keeps asking, and does not stop the job that it is told of, would only time out.
            self._times_told_of_a_live_job += 1
            require(self._times_told_of_a_live_job < 10, "a cancel is not lost")
        return told


class RecordChangedError(Exception):
    pass


class Database:
    """The sweeper's way to a record, which it changes only if nobody else has."""

    def __init__(self, task):
        self._task, self._read = task, task.record

    async def save(self, record):
        def compare_and_swap():
            if self._task.record != self._read:
                raise RecordChangedError
            self._task.record = self._read = record.to_dict()

        await effect(compare_and_swap, RecordChangedError)
