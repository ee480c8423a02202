"""Backends in memory. They know what is true of each job, and check every submit and cancel against that."""

from dataclasses import dataclass

from airflow_provider_distjob.backends.api import Capability, Placement, Request, TransientBackendError
from airflow_provider_distjob.exceptions import BackendError, JobFailedError
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState, Stop
from tests.model.processes import CALLER, effect, pause, require

HOME = "https://first"
BY_HAND = "by hand"
_STATUSES = {state: BackendStatus(state=state) for state in JobState}
_OVERDUE = BackendStatus(state=JobState.QUEUED, submitted_at=1)
_WITHDRAWN = BackendStatus(state=JobState.TIMED_OUT, limit=FAILOVER_LIMIT)


@dataclass
class Job:
    ref: object
    task: object
    clears: int
    """How often its task had been cleared when it was submitted."""
    state: JobState = JobState.QUEUED
    is_deleted: bool = False
    veto: object = None
    came_after_a_cancel: bool = False
    stop: Stop | None = None
    is_overdue: bool = False
    has_run: bool = False
    has_saved: bool = False
    """It had run for long when it lost its machines or failed. One that starts as it is withdrawn saves nothing."""
    state_last_told: JobState | None = None
    """To its task's worker."""

    @property
    def is_live(self):
        return not self.state.is_finished

    @property
    def is_wanted(self):
        return self.clears == self.task.clears and not self.task.has_ended

    @property
    def is_withdrawn(self):
        return bool(self.stop and self.stop.limit == FAILOVER_LIMIT)


class Places:
    """The jobs of all backends together."""

    def __init__(self, tasks, *, deletes_on_release, deletes_on_stop):
        self.jobs, self.tasks = {}, tasks
        self.deletes_on_release, self.deletes_on_stop = deletes_on_release, deletes_on_stop
        self.points_to = HOME
        self.down, self.full, self.refusing = set(), set(), set()
        self.may_be_stopped = set()
        """The names of the jobs that a person or their task's end has made unwanted."""
        self.cancelled = set()
        """The names for which a person's cancel has returned."""

    def at(self, conn_id):
        return Backend(self, conn_id)

    def of_task(self, task):
        return [job for job in self.jobs.values() if job.task is task]

    def visible(self, ref):
        job = self.jobs.get(ref.submission)
        is_there = job and job.ref.conn_id == ref.conn_id and not job.is_deleted
        return job if is_there and self.points_to == HOME else None

    def status_of(self, ref):
        if not (job := self.visible(ref)):
            return _STATUSES[JobState.MISSING]
        if job.state is JobState.QUEUED and job.is_overdue:
            return _OVERDUE
        return _WITHDRAWN if job.state is JobState.TIMED_OUT else _STATUSES[job.state]

    def create(self, ref):
        task, earlier = self.tasks[ref.owner.run_id], self.jobs.get(ref.submission)
        if ref.may_move and ref.conn_id in self.refusing:
            # As Kubernetes does at a quota, even for an object that it has already.
            raise BackendError("no quota")
        if earlier and not earlier.is_deleted and earlier.ref.conn_id == ref.conn_id:
            return
        own, clears = self.of_task(task), task.clears_of_try[task.last_started]
        require(not any(job.is_live for job in own), "at most one live job")
        require(not earlier or earlier.state is JobState.MISSING, "no finished job runs again")
        has_succeeded = any(job.state is JobState.SUCCEEDED and job.clears == clears for job in own)
        require(not has_succeeded, "no finished job runs again")
        namesakes = [job for job in own if job.ref.name == ref.name]
        require(not any(job.state is JobState.FAILED for job in namesakes), "a failure moves no job")
        # One generation may be on its way as the cancel returns. Its task then stops it, and submits no other.
        require(not any(job.came_after_a_cancel for job in namesakes), "a cancel is not lost")
        worked = [job for job in own if job.has_saved and job.clears == clears]
        is_at_checkpoint = all(job.ref.conn_id == ref.conn_id for job in worked)
        require(task.has_store or is_at_checkpoint, "no checkpoint is left behind")
        self.jobs[ref.submission] = Job(ref, task, clears, came_after_a_cancel=ref.name in self.cancelled)

    def stop(self, ref, stop):
        if not ((job := self.visible(ref)) and job.is_live):
            return
        is_unwanted = not job.is_wanted or ref.name in self.may_be_stopped
        # It may start between the look and the stop.
        was_waiting = job.state_last_told in (JobState.QUEUED, JobState.STOPPING)
        require(is_unwanted or (stop.limit == FAILOVER_LIMIT and was_waiting), "no healthy job is killed")
        job.stop = job.stop or stop
        job.state = JobState.STOPPING

    def end(self, job):
        job.state = job.stop.ending
        job.is_deleted = self.deletes_on_stop
        if job.is_deleted and job.stop.reason == BY_HAND and job.task.is_submitting(job.ref):
            # No try can tell this from a submit that never arrived, so the job may be sent again.
            job.state = JobState.MISSING

    def require_no_lost_cancel(self, ref):
        """For the moment at which a task settles down to wait for the job. A task's end or clear stops it anyway."""
        is_going = self.status_of(ref).state in (JobState.QUEUED, JobState.RUNNING)
        is_wanted = is_going and self.jobs[ref.submission].is_wanted
        require(not (is_wanted and ref.name in self.cancelled), "a cancel is not lost")

    async def follow(self, request, services=None):
        """Stands in for the watch, whose own tests are elsewhere."""
        ref, timer = request.job, request.failover
        self.require_no_lost_cancel(ref)
        while not request.pause_until and not (status := self.status_of(ref)).state.is_finished:
            await pause()
            if timer and timer.seconds and status is _OVERDUE:
                break
        has_run = bool((job := self.jobs.get(ref.submission)) and job.has_run)
        await pause()
        if request.pause_until or not status.state.is_finished:
            return Verdict(job=ref, problem=WatchProblem.NO_ROOM, has_run=has_run)
        summary, message = {"name": ref.name, "limit": status.limit}, f"{ref.submission} {status.state}"
        return Verdict(job=ref, state=status.state, message=message, summary=summary, has_run=has_run)

    async def fetch_result(self, verdict, *_):
        await pause()
        job = self.jobs.get(verdict.job.submission)
        if not job or job.is_deleted:
            raise JobFailedError(f"{verdict.job.submission} has lost its result")
        return verdict.job.submission


class Backend:
    name, enforces, capabilities = "memory", frozenset(), frozenset(Capability)
    sets_up_nodes = runs_on_worker = False

    def __init__(self, places, conn_id):
        self._places, self._conn_id = places, conn_id

    def _request(self, action):
        def if_up():
            if self._conn_id in self._places.down:
                raise TransientBackendError("down")
            return action()

        return effect(if_up)

    def _job(self, ref):
        require(ref.conn_id == self._conn_id, "a job is looked for where it is")
        return self._places.visible(ref)

    async def check(self, spec, offline):
        if self._conn_id and not offline:
            await self._request(lambda: None)
        return Placement({})

    async def render(self, submission):
        return Request(submission, [], "checkpoints")

    async def submit(self, request):
        await self._request(lambda: self._places.create(request.submission.ref))

    async def cancel(self, ref, stop):
        await self._request(lambda: self._job(ref) and self._places.stop(ref, stop))

    async def veto_resubmit(self, ref, stop):
        await self._request(lambda: (job := self._job(ref)) and setattr(job, "veto", stop))

    async def resubmit_veto(self, ref):
        return await self._request(lambda: (job := self._job(ref)) and job.veto)

    async def list_jobs(self, name, location):
        def listed():
            return [
                job.ref for job in self._places.jobs.values() if job.ref.conn_id == self._conn_id and not job.is_deleted
            ]

        return await self._request(listed)

    async def status(self, ref):
        def look():
            if (job := self._job(ref)) and CALLER.get() == "worker":
                job.state_last_told = job.state
            return self._places.status_of(ref)

        return await self._request(look)

    async def release(self, ref):
        def clean_up():
            if job := self._job(ref):
                require(not job.is_live, "no live job is released")
                job.is_deleted = self._places.deletes_on_release

        await self._request(clean_up)

    async def address(self):
        return self._places.points_to

    async def aclose(self):
        pass
