"""A task's tries against a backend in memory, with a crash possible around every write."""

import asyncio
import logging

import pendulum
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle import actions, airflow_side, connections
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.follow import follow
from airflow_provider_distjob.lifecycle.task_job import Done, Request, TaskJob
from airflow_provider_distjob.lifecycle.verdict import Assignment
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.spec.status import BackendStatus, JobState

LOG = logging.getLogger("distjob")
TASK = TaskKey(dag_id="d", task_id="t", run_id="r")
SPEC = resolve({"command": "true"})
ENDINGS = [JobState.SUCCEEDED, JobState.FAILED, JobState.PREEMPTED, JobState.MISSING]
HOME = "https://first"
CRASHES = st.none() | st.integers(0, 9)


class CrashError(Exception):
    pass


class World:
    """The backend and the task state store."""

    name, enforces, reports_exits = "memory", frozenset(), True

    place = HOME

    def __init__(self):
        self.jobs, self.cancelled, self.stored, self.steps_left = {}, [], None, None

    @property
    def live(self):
        return [name for name, state in self.jobs.items() if not state.is_finished]

    def step(self):
        if self.steps_left is not None:
            self.steps_left -= 1
            if self.steps_left < 0:
                self.steps_left = None
                raise CrashError

    def get(self, key):
        return self.stored

    def set(self, key, value, retention):
        self.step()
        self.stored = value
        self.step()

    async def submit(self, submission):
        self.step()
        if self.jobs.get(name := submission.ref.submission, JobState.MISSING) is JobState.MISSING:
            assert not self.live, "two live jobs"
            self.jobs[name] = JobState.QUEUED
        self.step()
        return "checkpoints"

    async def cancel(self, ref, stop):
        self.step()
        if ref.submission in self.live:
            self.jobs[ref.submission] = JobState.STOPPING
            self.cancelled.append(ref.submission)
        self.step()

    async def status(self, ref):
        state = self.jobs.get(ref.submission, JobState.MISSING) if self.place == HOME else JobState.MISSING
        if state is JobState.STOPPING:
            # So only whoever waits for it sees it end.
            self.jobs[ref.submission] = JobState.CANCELLED
        return BackendStatus(state=state)

    async def watch(self, ref):
        yield await self.status(ref)

    async def check(self, spec):
        return []

    async def locate(self, spec):
        return {}

    async def address(self):
        return self.place

    async def release(self, ref):
        self.step()

    async def aclose(self):
        pass


class Task(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.tries, self.clears = World(), 0, 0
        self.waits_for, self.has_succeeded, self.before_the_clear = None, False, set()

        async def backend(conn_id):
            return self.world

        async def nothing(*_):
            pass

        self.patches = pytest.MonkeyPatch()
        self.patches.setattr(connections, "_create", backend)
        self.patches.setattr(actions, "_STOP_POLL_SECONDS", 0)
        self.patches.setattr(airflow_side, "push", nothing)
        self.patches.setattr(airflow_side, "pull", nothing)

    def teardown(self):
        self.patches.undo()

    def stretch(self, verdict, crash, **more):
        request = Request(
            TASK, str(self.tries), self.clears, pendulum.now(), self.world, lambda: SPEC, defer=True, **more
        )
        self.world.steps_left, self.waits_for = crash, None
        try:
            outcome = asyncio.run(TaskJob(request, LOG).advance(verdict))
        except CrashError:
            return
        except DistJobError:
            if self.world.place != HOME:
                return
            assert not self.world.live, "the task failed while its job runs"
            assert JobState.SUCCEEDED not in self.own_jobs(), "the task failed although its job succeeded"
            return
        self.has_succeeded = isinstance(outcome, Done)
        self.waits_for = None if self.has_succeeded else outcome

    def own_jobs(self):
        return [state for name, state in self.world.jobs.items() if name not in self.before_the_clear]

    @precondition(lambda self: not self.has_succeeded)
    @rule(crash=CRASHES)
    def retry(self, crash):
        self.tries += 1
        self.stretch(None, crash)

    @precondition(lambda self: self.tries)
    @rule()
    def clear(self):
        self.clears += 1
        self.waits_for, self.has_succeeded, self.before_the_clear = None, False, set(self.world.jobs)

    @precondition(lambda self: self.has_succeeded)
    @rule()
    def clear_with_fewer_retries(self):
        """Which leaves max_tries as it was."""
        self.tries, self.has_succeeded, self.before_the_clear = self.tries + 1, False, set(self.world.jobs)
        self.stretch(None, None, has_all_retries=True)

    @precondition(lambda self: self.waits_for)
    @rule()
    def try_with_the_connection_pointed_elsewhere(self):
        self.world.place, self.world.steps_left, before = "https://second", None, dict(self.world.jobs)
        self.stretch(asyncio.run(follow(self.waits_for, LOG)), None)
        self.tries += 1
        self.stretch(None, None)
        self.world.place = HOME
        assert self.world.jobs == before

    @precondition(lambda self: self.waits_for)
    @rule(state=st.sampled_from(["deferred", "running", None, "failed", "success", "restarting", "removed"]))
    def its_worker_is_told_to_end(self, state):
        async def state_of(task, if_absent):
            return state

        self.patches.setattr(airflow_side, "state_of", state_of)
        self.world.steps_left, is_a_persons = None, state not in ("deferred", "running", None)
        asyncio.run(actions.stop_if_task_was_stopped(self.waits_for.job, TASK, LOG))
        if is_a_persons:
            assert all(self.world.jobs[name] is JobState.STOPPING for name in self.world.live)
            self.clear()

    @precondition(lambda self: JobState.QUEUED in self.world.jobs.values())
    @rule()
    def job_starts(self):
        self.world.jobs[self.world.live[0]] = JobState.RUNNING

    @precondition(lambda self: self.world.live)
    @rule(ending=st.sampled_from(ENDINGS))
    def job_ends(self, ending):
        self.world.jobs[self.world.live[0]] = ending

    @precondition(lambda self: self.waits_for and not self.world.live)
    @rule(crash=CRASHES)
    def trigger_fires(self, crash):
        self.world.steps_left = None
        self.stretch(asyncio.run(follow(self.waits_for, LOG)), crash)

    @invariant()
    def a_waiting_task_follows_the_live_job(self):
        assert not self.waits_for or self.world.live in ([], [self.waits_for.job.submission])
        assert not self.waits_for or self.waits_for.job.submission not in self.before_the_clear

    @invariant()
    def only_a_person_stops_a_job(self):
        assert set(self.world.cancelled) <= self.before_the_clear

    @invariant()
    def success_is_that_of_a_job_since_the_last_clear_and_is_never_repeated(self):
        own = self.own_jobs()
        assert JobState.SUCCEEDED not in own[:-1]
        assert not self.has_succeeded or own[-1:] == [JobState.SUCCEEDED]


TestTask = Task.TestCase
TestTask.settings = settings(max_examples=60, stateful_step_count=25)


def test_whoever_has_an_old_reference_finds_the_job_that_was_submitted_again(monkeypatch):
    world = World()
    world.jobs["job-r2"] = JobState.SUCCEEDED

    async def backend(conn_id):
        return world

    monkeypatch.setattr(connections, "_create", backend)
    ref = JobRef(name="job", backend="memory", nonce="00", max_generation=3)
    verdict = asyncio.run(follow(Assignment(job=ref), LOG))
    assert (verdict.job.submission, verdict.state) == ("job-r2", JobState.SUCCEEDED)
