"""Two tasks, their workers and triggers, a scheduler, a sweeper and people, in an order that a seed picks.

The lifecycle's own code runs in each process. The model assumes two things of time. A worker whose try has been
replaced is told to end before the next try starts, and the sweeper's grace outlasts such a worker.
"""

import contextlib
import functools
import random
from dataclasses import dataclass

import pendulum

from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import BackendError, DistJobError
from airflow_provider_distjob.lifecycle import generations
from airflow_provider_distjob.lifecycle.services import TryEndedError
from airflow_provider_distjob.lifecycle.submission import events, interruption
from airflow_provider_distjob.lifecycle.submission.controller import JobController
from airflow_provider_distjob.lifecycle.submission.places import Place
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.submission.runner import Done, TaskRunner
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry
from airflow_provider_distjob.lifecycle.submission.submitter import JobRequest
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_TRY
from airflow_provider_distjob.spec.job import Limits
from airflow_provider_distjob.spec.status import JobState
from tests.model.airflow import ConsoleServices, Database, RecordChangedError, Services, Task
from tests.model.backend import BY_HAND, HOME, Places
from tests.model.processes import Process, SigtermError, ViolationError, pause, require

NOW = pendulum.now()
SPECS = {False: resolve({"command": "true"}), True: resolve({"command": "true"}, checkpoint_root="s3://bucket/runs")}
"""By whether the checkpoints are in an object store."""
LIMITS = Limits(queue_timeout=3600)
FAULTS = (
    *("clear", "clear_with_fewer_retries", "clear_another_task", "mark", "cancel_by_hand"),
    *("kill_worker", "terminate_worker", "raise_in_worker", "fail_a_call", "restart_scheduler"),
    *("restart_triggerer", "stall_triggerer", "crash_trigger", "blind_trigger", "double_event", "misdeliver_event"),
    *("preempt_job", "fail_job", "delete_job", "repoint_connection", "kill_sweeper"),
)
FAULTS_OF_PLACES = (
    "fill_place",
    "take_place_down",
    "refuse_jobs",
    "free_place",
    "reach_queue_timeout",
    "crash_in_a_move",
    "start_in_a_move",
    "cancel_after_a_crash_in_a_submit",
    "requeue_job",
)
_MAX_STEPS_TO_SETTLE = 5000


@dataclass
class Event:
    trigger_id: int
    verdict: Verdict
    was_stale_when_sent: bool = False


class World:
    def __init__(self, seed, faults=FAULTS, tasks=None, *, has_places=False):
        self._chance = chance = random.Random(seed)
        run_ids = "ab"[: tasks or chance.randint(1, 2)]
        self._tasks = {one: Task(one, chance.choice([0, 1, 3]), chance.random() < 0.75) for one in run_ids}
        deletes_on_stop = has_places and chance.random() < 0.5
        self.backend = Places(self._tasks, deletes_on_release=chance.random() < 0.5, deletes_on_stop=deletes_on_stop)
        self.has_large_results = chance.random() < 0.3
        self._refuses_old_tries = chance.random() < 0.3
        # A few kinds in each sequence, so that the same ones meet often.
        self._faults = chance.sample(faults, min(len(faults), chance.randint(2, 7)))
        if has_places:
            if faults is FAULTS:
                self._faults += chance.choices(FAULTS_OF_PLACES, [4, 2, 2, 4, 1, 3, 3, 1, 3], k=len(self._faults))
            self.backend.full = {"first"} if chance.random() < 0.8 else set()
            for task in self._tasks.values():
                task.places, task.has_store = (
                    ("first", "second", "third")[: chance.randint(2, 3)],
                    chance.random() < 0.5,
                )
        self._steps = chance.randint(15, 70) * (3 if has_places else 1)
        self._processes, self._events, self._triggers = [], [], {}
        """``_triggers`` is Airflow's table: the task, try and request of each id."""
        self.story = []

    def run(self):
        try:
            for _ in range(self._steps):
                if self._chance.random() < 0.25:
                    fault, task = self._chance.choice(self._faults), self._chance.choice([*self._tasks.values()])
                    self.story.append(f"{fault} {task.key.run_id} ({task.state})")
                    getattr(self, fault)(task)
                else:
                    self._advance()
            self._settle()
        except ViolationError as violation:
            return str(violation)
        finally:
            for process in self._processes:
                process.kill()
        return None

    def _settle(self):
        """With no more faults, every task ends. A job ends by itself only while its task still wants it."""
        self.backend.points_to = HOME
        self.backend.down, self.backend.full, self.backend.refusing = set(), set(), set()
        for _ in range(_MAX_STEPS_TO_SETTLE):
            if not self._advance(is_settling=True):
                break
        require(all(task.has_ended for task in self._tasks.values()), "every task ends")
        require(not any(job.is_live for job in self.backend.jobs.values()), "no job is left after the end")

    def _advance(self, *, is_settling=False):
        """Take one of the steps that can come next. False if nothing is left to do."""
        self._processes = [process for process in self._processes if process.is_alive]
        steps = [(self._step, process) for process in self._processes] + [(self._deliver, one) for one in self._events]
        for task in self._tasks.values():
            steps += [(step, task) for step in self._next_steps_of(task)]
        for job in self.backend.jobs.values():
            if job.is_live and (job.is_wanted or job.state is JobState.STOPPING or not is_settling):
                steps.append((self._advance_job, job))
        steps += [(self._tend_trigger, one) for one in self._triggers if self._needs_tending(one)]
        if steps:
            step, subject = self._chance.choice(steps)
            step(subject)
        return bool(steps)

    def _step(self, process):
        for _ in range(self._chance.choice([1, 2, 5, 30])):
            if process.is_alive:
                process.step()

    def _advance_job(self, job):
        # A job that has started late runs on for longer, so that the next try after a crash still finds it running.
        if job.state is JobState.RUNNING and self._chance.random() < (0.9 if job.is_overdue else 0.6):
            return
        if job.state is JobState.STOPPING:
            self.backend.end(job)
        elif job.state is JobState.RUNNING:
            job.state = JobState.SUCCEEDED
        elif job.ref.conn_id in self.backend.full and (not job.is_overdue or self._chance.random() < 0.8):
            # Even a full place may start the job, at the worst moment.
            job.is_overdue = True
            return
        else:
            job.state, job.has_run = JobState.RUNNING, True
        self.story.append(f"{job.ref.submission} is {job.state} at {job.ref.conn_id}")

    def _start(self, kind, task, coroutine):
        self._processes.append(process := Process(kind, task, coroutine))
        return process

    def _alive(self, kind, task):
        return [one for one in self._processes if one.is_alive and (one.kind, one.task) == (kind, task)]

    def _services(self, task):
        return Services(task, self.backend, refuses_old_tries=self._refuses_old_tries)

    # The scheduler and the workers.

    def _next_steps_of(self, task):
        workers, has_worker = self._alive("worker", task), task.worker and task.worker.is_alive
        if task.state in (None, "up_for_retry"):
            yield Task.schedule
        elif task.state == "queued":
            yield self._start_worker
        elif task.state == "running" and not has_worker:
            yield Task.fail
        elif task.state == "restarting" and not has_worker:
            yield Task.complete_restart
        if task.state != "running" and any(not worker.was_interrupted for worker in workers):
            yield self.terminate_worker
        if task.has_just_deferred:
            yield self._hear_of_workers_exit
        if not workers and not self._alive("sweeper", task) and self.looks_orphaned(task):
            yield self._start_sweeper

    def _hear_of_workers_exit(self, task):
        task.has_just_deferred = False

    def _start_worker(self, task):
        self.terminate_worker(task)
        if task.event is None:
            task.xcoms.clear()
        task.state, task.last_started, task.has_just_deferred = "running", task.id, False
        task.clears_of_try[task.id] = task.clears
        self.story.append(f"try {task.id} runs with {task.event and task.event.message!r}")
        task.worker = self._start("worker", task, self._work(task))
        task.worker.step()

    async def _work(self, task):
        """As ``JobOperator`` does it."""
        services, runs_again, event = self._services(task), task.try_number <= task.max_tries, task.event
        current = CurrentTry(
            task.id,
            task.max_tries,
            task.clear_mark,
            conn_ids=task.places,
            deferrable=task.deferrable,
            is_starting=event is None,
            has_all_retries=task.max_tries - (task.try_number - 1) == task.retries,
        )
        # The model has no clock. Its backends say which jobs are overdue, and any other wait is over at once.
        failover_after = 1e-9 if len(task.places) > 1 else None
        places = [Place(one, functools.partial(_spec, task), LIMITS, failover_after) for one in task.places]
        runner = TaskRunner(JobRequest(task.key, NOW, places, max_preemptions=2), current, services, services)

        await pause()
        worker = task.worker

        def is_current():
            return task.state == "running" and task.worker is worker

        try:
            outcome = await runner.run(event)
            if not isinstance(outcome, Done):
                marker = {"try_id": current.id}
                await retry_transient(lambda: services.push_xcom(task.key, JOB_TRY, marker), services.log, "defer")
            await pause()
        except (Exception, SigtermError) as error:
            # From here on, a signal changes nothing.
            worker.was_interrupted = True
            if is_current():
                self._check_failure(task, error, runner.record, runs_again)
            if (record := runner.record) and record.may_be_live:
                with contextlib.suppress(BackendError, RuntimeError):
                    status = await interruption.status_after_error(
                        record.ref, task.key, services, services, runs_again=runs_again
                    )
                    await interruption.stop_if_abandoned(record, status, services)
            return
        if is_current() and isinstance(outcome, Done):
            self._check_verdict(task, outcome.value, JobState.SUCCEEDED)
            task.end("success")
        elif is_current():
            self._defer(task, outcome)

    def _check_failure(self, task, error, record, runs_again):
        self.story.append(f"try {task.id} raises {error!r}")
        if "before any place took it" in str(error) or str(error).endswith("(timed_out)."):
            require(record.failover.waiting_since < NOW, "the verdict is this try's")
            require(not any(one.is_live for one in self.backend.of_task(task)), "the verdict is this try's")
        elif isinstance(error, DistJobError) and not isinstance(error, BackendError):
            require(not str(error).endswith("has lost its result"), "the verdict is this try's")
            self._check_verdict(task, str(error).split()[0], None)
        elif not isinstance(error, (BackendError, RuntimeError, SigtermError, TryEndedError)):
            raise error
        if record and not runs_again:
            self.backend.may_be_stopped.add(record.ref.name)

    def _check_verdict(self, task, submission, state):
        """With no state, the verdict is a failure."""
        job = self.backend.jobs.get(submission)
        require(job and job.task is task and not job.is_live, "the verdict is this try's")
        require(job.clears == task.clears, "a clear starts anew")
        is_ours = job.is_withdrawn and job.state is JobState.TIMED_OUT and job.state_last_told is not JobState.RUNNING
        require(not is_ours, "a withdrawal is no verdict")
        require((job.state is JobState.SUCCEEDED) == (state is JobState.SUCCEEDED), "the verdict is this try's")
        require(not any(one.is_live for one in self.backend.of_task(task)), "the verdict is this try's")

    def _defer(self, task, request):
        if not request.pause_until:
            job = self.backend.jobs[request.job.submission]
            require(job.clears == task.clears, "a clear starts anew")
            require(task.xcoms["job_ref"] == job.ref.to_dict(), "job_ref follows the job")
            self.backend.require_no_lost_cancel(job.ref)
        # As SQLite does, which gives a deleted row's id to the next.
        task.trigger_id = max(self._triggers, default=0) + 1
        self._triggers[task.trigger_id] = (task, self._services(task), request)
        task.state, task.event, task.has_just_deferred = "deferred", None, True

    # The triggerer.

    def _waiter(self, trigger_id):
        waiting = (one for one in self._tasks.values() if (one.state, one.trigger_id) == ("deferred", trigger_id))
        return next(waiting, None)

    def _needs_tending(self, trigger_id):
        """Airflow starts no trigger while another with the same id runs, or has an event on its way."""
        is_known = self._alive("trigger", trigger_id) or any(one.trigger_id == trigger_id for one in self._events)
        return not self._waiter(trigger_id) or not is_known

    def _tend_trigger(self, trigger_id):
        if self._waiter(trigger_id):
            self._start("trigger", trigger_id, self._trigger(trigger_id, *self._triggers[trigger_id]))
            return
        del self._triggers[trigger_id]
        # The triggerer may not notice before the id is in use again.
        if self._chance.random() < 0.7:
            self._cancel_triggers(trigger_id)

    def _cancel_triggers(self, trigger_id):
        for process in self._alive("trigger", trigger_id):
            if not process.was_interrupted:
                process.interrupt(SigtermError())

    async def _trigger(self, trigger_id, task, services, request):
        """As ``JobTrigger`` does it."""
        try:
            await pause()
            verdict = await self.backend.follow(request)
            while (task.state, task.id) == ("deferred", request.try_id) and task.has_just_deferred:
                await pause()
            was_stale = task.id != request.try_id
            if await events.has_moved_on(task.key, request.try_id, services):
                while not (waiter := self._waiter(trigger_id)) or waiter.has_just_deferred:
                    if trigger_id not in self._triggers:
                        return
                    await pause()
                was_stale = False
            self._events.append(Event(trigger_id, verdict.model_copy(update={"try_id": request.try_id}), was_stale))
        except SigtermError:
            if request.owns_job:
                await interruption.stop_for_killed_trigger(request.job, task.key, services)

    def _deliver(self, event):
        """By the trigger's id alone."""
        self._events.remove(event)
        if not (task := self._waiter(event.trigger_id)):
            return
        task.state, task.event = "queued", event.verdict
        if task.has_just_deferred:
            # The scheduler takes the exit of the worker that deferred for that of the one it has just queued.
            require(not event.was_stale_when_sent, "no stale event fails a try")
            task.has_just_deferred = False
            task.fail()

    # The sweeper.

    def looks_orphaned(self, task):
        """The model's own opinion, so that the sweeper gets to look at healthy jobs too."""
        record = task.record
        if not record or record["phase"] == "released":
            return False
        return task.has_ended or self._chance.random() < 0.05

    def _start_sweeper(self, task):
        async def sweep(controller, status):
            with contextlib.suppress(RecordChangedError, BackendError):
                await controller.clean_up(status)

        controller = JobController(TaskRecord.from_dict(task.record), Database(task), self._services(task))
        self._start("sweeper", task, sweep(controller, task.status))

    # The faults.

    def clear(self, task):
        if task.try_number:
            task.clear()

    def clear_with_fewer_retries(self, task):
        """Which can leave max_tries as it was."""
        if task.try_number:
            task.retries = max(0, task.max_tries - task.try_number)
            task.clear()

    def clear_another_task(self, task):
        task.clears_of_run += 1

    def mark(self, task):
        task.end(self._chance.choice(["failed", "success", "skipped"]))

    def cancel_by_hand(self, task):
        async def cancel(ref):
            with contextlib.suppress(BackendError):
                status = await generations.cancel(ref, BY_HAND, ConsoleServices(task, self.backend))
                is_deleted = self.backend.deletes_on_stop and status.state is JobState.MISSING
                if status.state is JobState.CANCELLED or is_deleted:
                    self.backend.cancelled.add(ref.name)

        if jobs := self.backend.of_task(task):
            ref = self._chance.choice(jobs[-2:]).ref
            self.backend.may_be_stopped.add(ref.name)
            self._start("command", task, cancel(ref))

    def kill_worker(self, task):
        for worker in self._alive("worker", task):
            worker.kill()

    def terminate_worker(self, task, error=SigtermError):
        for worker in self._alive("worker", task):
            if not worker.was_interrupted:
                worker.interrupt(error())

    def raise_in_worker(self, task):
        self.terminate_worker(task, RuntimeError)

    def fail_a_call(self, task):
        if alive := [process for process in self._processes if process.is_alive]:
            self._chance.choice(alive).step(fails=True)

    def restart_scheduler(self, _):
        for task in self._tasks.values():
            if self._chance.random() < 0.5:
                self.kill_worker(task)
            if task.state in ("queued", "running", "restarting"):
                task.reset()

    def restart_triggerer(self, _):
        self._events.clear()
        for process in self._processes:
            if process.kind == "trigger":
                process.kill()

    def stall_triggerer(self, task):
        """It wakes up, finds that another has taken the trigger, and takes that for a person's action."""
        self._cancel_triggers(task.trigger_id)

    def crash_trigger(self, task):
        self._end_trigger_with(task, lambda request: Verdict(problem=WatchProblem.CRASHED, message="crash"))

    def blind_trigger(self, task):
        """It runs on a host that has the worker's name and not its disk."""

        def missing(request):
            return Verdict(job=request.job, try_id=request.try_id, state="missing", message=request.job.submission)

        self._end_trigger_with(task, missing)

    def _end_trigger_with(self, task, verdict_for):
        if task.state == "deferred":
            for process in self._alive("trigger", task.trigger_id):
                process.kill()
            self._events.append(Event(task.trigger_id, verdict_for(self._triggers[task.trigger_id][2])))

    def double_event(self, _):
        self._events += self._events[:1]

    def misdeliver_event(self, task):
        """The verdict of any job that has ended, of either task."""
        ended = [job for job in self.backend.jobs.values() if not job.is_live]
        if task.state == "deferred" and ended:
            job = self._chance.choice(ended)
            message = f"{job.ref.submission} {job.state}"
            verdict = Verdict(job=job.ref, try_id=job.ref.owner.try_id, state=job.state, message=message)
            self._events.append(Event(task.trigger_id, verdict))

    def preempt_job(self, task, ending=JobState.PREEMPTED):
        for job in self.backend.of_task(task):
            if job.is_live:
                job.has_saved = job.has_saved or (job.state is JobState.RUNNING and not job.is_overdue)
                job.state, job.is_deleted = ending, ending is JobState.MISSING

    def requeue_job(self, task):
        """As Kueue and Azure do. Nothing in the job's status then says that it has run."""
        for job in self.backend.of_task(task):
            if job.state is JobState.RUNNING and not job.is_overdue:
                job.state, job.has_saved = JobState.QUEUED, True
                self.backend.full.add(job.ref.conn_id)

    def fail_job(self, task):
        self.preempt_job(task, JobState.FAILED)

    def delete_job(self, task):
        self.preempt_job(task, JobState.MISSING)

    def repoint_connection(self, task):
        """For the whole of one execution of a try that no person has cleared."""
        is_quiet = not any(process.is_alive for process in self._processes if process.kind != "trigger")
        is_followed = task.record and task.record["phase"] == "submitted" and not task.clears
        if task.state == "queued" and is_followed and is_quiet and not self.backend.down:
            self.backend.points_to, before = "https://second", len(self.backend.jobs)
            self._start_worker(task)
            for _ in range(_MAX_STEPS_TO_SETTLE):
                if not task.worker.is_alive:
                    break
                task.worker.step()
            self.backend.points_to = HOME
            require(len(self.backend.jobs) == before, "at most one live job")

    def kill_sweeper(self, task):
        for process in self._alive("sweeper", task):
            process.kill()

    def fill_place(self, task):
        self.backend.full.add(self._chance.choice(task.places))

    def take_place_down(self, task):
        self.backend.down.add(self._chance.choice(task.places))

    def refuse_jobs(self, task):
        self.backend.refusing.add(self._chance.choice(task.places))

    def free_place(self, task):
        place = self._chance.choice(task.places)
        for places in (self.backend.full, self.backend.down, self.backend.refusing):
            places.discard(place)

    def crash_in_a_move(self, task):
        self._run_into_a_move(task)
        self.kill_worker(task)
        if self._chance.random() < 0.5:
            self._start_waiting_job(task)

    def cancel_after_a_crash_in_a_submit(self, task):
        for _ in range(100):
            if any(job.is_live and task.is_submitting(job.ref) for job in self.backend.of_task(task)):
                self.kill_worker(task)
                self.cancel_by_hand(task)
                return
            self._advance_finely(task)

    def start_in_a_move(self, task):
        self._run_into_a_move(task)
        self._start_waiting_job(task)

    def _run_into_a_move(self, task):
        """Left to chance, too few faults fall between the effects of a move."""
        for _ in range(500):
            if task.has_ended or (task.record and task.record["phase"] == "withdrawing"):
                break
            self._advance_finely(task)
        for _ in range(self._chance.choice([0, 1, self._chance.randrange(30)])):
            self._step_workers(task)

    def _advance_finely(self, task):
        """Mostly by a single effect of the task's worker."""
        if self._alive("worker", task) and self._chance.random() < 0.9:
            self._step_workers(task)
        else:
            self._advance()

    def _step_workers(self, task):
        for worker in self._alive("worker", task):
            worker.step()

    def _start_waiting_job(self, task):
        for job in self.backend.of_task(task):
            if job.state is JobState.QUEUED:
                job.state, job.has_run = JobState.RUNNING, True

    def reach_queue_timeout(self, task):
        if task.record and task.record["phase"] == "searching":
            task.record = {**task.record, "failover": {**task.record["failover"], "waiting_since": 1}}


async def _spec(task):
    return SPECS[task.has_store]
