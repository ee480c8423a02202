"""Decides what happens to a task's job next. It is pure, so every crash point can be tested in milliseconds."""

from airflow_provider_distjob.lifecycle.services import ENDED_TASK_STATES
from airflow_provider_distjob.lifecycle.submission import states
from airflow_provider_distjob.lifecycle.submission.failover import Departure, Failover
from airflow_provider_distjob.lifecycle.submission.record import Phase, TaskRecord
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, JobState, Stop, StopOrigin

_HEALTHY = (JobState.QUEUED, JobState.STARTING, JobState.RUNNING, JobState.SUCCEEDED)
_RETRIED = "was retried"
_WITHDRAWN = "its task withdrew it, to try another place"
_NOT_STARTED = "it did not start within failover_after"


def next_action(record: TaskRecord | None, caller: states.Caller, seen: states.Observation | None) -> states.Action:
    """Choose the next step. ``seen`` is None until the backend has been asked about the record's job."""
    if record is None:
        return states.NameJob(keeps_checkpoints=False) if isinstance(caller, states.CurrentTry) else states.Leave()
    if isinstance(caller, states.Follower):
        return _follow(record, caller, seen)
    if isinstance(caller, states.TaskStatus):
        return _clean_up(record, caller, seen)
    if was_cleared(record, caller):
        return _replace(record, "was cleared", seen)
    if caller.is_starting or caller.id != record.try_id:
        return _adopt_or_replace(record, caller, seen)
    return _run(record, caller, seen)


def was_cleared(record: TaskRecord, task: states.CurrentTry | states.TaskStatus) -> bool:
    """True if the task has been cleared since the record's job was named."""
    if task.max_tries not in (None, record.max_tries):
        return True
    if isinstance(task, states.CurrentTry) and task.is_test_command and task.is_starting and task.id == record.try_id:
        # `airflow tasks test` runs the same try again and again, and each run counts as a clear.
        return record.has_finished or record.ref.detached
    if task.clear_mark and record.clear_mark:
        return task.clear_mark.shows_a_clear_since(record.clear_mark)
    # A clear leaves max_tries unchanged if the DAG's retries were lowered too. That is only a guess, so it never stops
    # a live job.
    is_like_a_first_try = isinstance(task, states.CurrentTry) and task.has_all_retries and task.id != record.try_id
    return is_like_a_first_try and record.outcome is JobState.SUCCEEDED


def is_abandoned(record: TaskRecord, task: states.TaskStatus) -> bool:
    return not isinstance(_clean_up(record, task, None), states.Leave)


def ends_with_worker(record: TaskRecord, current: states.CurrentTry) -> bool:
    """True if the job would be killed as soon as the task left its worker."""
    return record.runs_on_worker and current.ephemeral_worker is not None


def _run(record: TaskRecord, current: states.CurrentTry, seen: states.Observation | None) -> states.Action:
    """The next step for a job that belongs to this try."""
    ref = record.ref
    if record.has_finished:
        return states.Release() if record.phase is Phase.FINISHED else states.Report()
    if seen is None:
        return states.Look()
    if record.failover and (action := _fail_over(record, record.failover, current, seen)):
        return action
    if seen.obstacle in (states.Obstacle.OUT_OF_REACH, states.Obstacle.DEADLINE_PASSED):
        return states.Leave()
    if seen.obstacle and record.phase is not Phase.SUBMITTED:
        return states.Leave()
    if record.phase is Phase.SUBMITTING:
        # The DAG may by now describe a job for another cluster, so it is not sent again over a job that has arrived.
        is_complete = seen.state not in (JobState.QUEUED, JobState.STARTING) or ref.conn_id not in current.conn_ids
        return states.Submit(has_arrived=seen.state is not JobState.MISSING and is_complete)
    if record.phase is Phase.RESUBMITTED:
        return states.StopJob(seen.veto) if seen.veto and _is_live(seen) else states.ReleasePreempted(seen.veto)
    if ref.detached:
        return states.Report()
    if seen.verdict is None:
        may_defer = current.deferrable and not ends_with_worker(record, current)
        return states.Watch(in_trigger=may_defer and _is_live(seen) and not seen.trigger_has_ended)
    if seen.state is JobState.PREEMPTED and ref.generation < ref.max_generation and not seen.veto:
        return states.NameNextGeneration()
    return states.SaveOutcome()


def _fail_over(
    record: TaskRecord, failover: Failover, current: states.CurrentTry, seen: states.Observation
) -> states.Action | None:
    """The next step for a job with several places, or None if it is the same as for any job."""
    if seen.obstacle:
        return None
    if record.phase is Phase.SEARCHING:
        if seen.verdict:
            return states.SaveOutcome()
        in_trigger = current.deferrable and not seen.trigger_has_ended
        return states.Pause(failover, in_trigger) if failover.has_tried_all else states.TryPlace(failover)
    if departure := failover.departure:
        if seen.state is JobState.MISSING or seen.is_withdrawn:
            return states.MoveOn(failover, departure)
        if seen.is_waiting or seen.state is JobState.STOPPING:
            stop = Stop(ending=JobState.TIMED_OUT, limit=FAILOVER_LIMIT, reason=_WITHDRAWN, origin=StopOrigin.TASK)
            return states.StopJob(stop)
        return states.Keep()
    if seen.refusal:
        reason = f"it refused the job. {seen.refusal}"
        departure = Departure(
            reason=reason, destination=failover.next_place, was_refused=True, is_final=seen.is_hopeless
        )
        return states.Withdraw(failover, departure)
    if seen.is_withdrawn:
        # A job was kept because it ran, but a stop from before a crash has reached it since.
        return states.Withdraw(failover, Departure(reason=_NOT_STARTED, destination=failover.next_place))
    if not (seen.is_overdue and record.phase is Phase.SUBMITTED):
        return None
    if seen.destination is None:
        return states.FindOtherPlace(failover)
    reason = ": ".join(filter(None, ["it can never start there" if seen.is_hopeless else _NOT_STARTED, seen.reason]))
    return states.Withdraw(failover, Departure(reason=reason, destination=seen.destination, is_final=seen.is_hopeless))


def _adopt_or_replace(record: TaskRecord, current: states.CurrentTry, seen: states.Observation | None) -> states.Action:
    """The next step for an earlier try's job, which is kept unless it has failed."""
    if record.has_finished:
        return states.Adopt() if record.outcome is JobState.SUCCEEDED else _replace(record, _RETRIED, seen)
    if record.phase is Phase.SEARCHING:
        return states.Adopt()
    if seen is None:
        return states.Look()
    if seen.obstacle is states.Obstacle.OUT_OF_REACH:
        return states.Leave()
    is_leaving = record.phase is Phase.WITHDRAWING and seen.state in (JobState.STOPPING, JobState.MISSING)
    if is_leaving or seen.is_withdrawn:
        return states.Adopt()
    was_never_sent = record.phase is Phase.SUBMITTING and seen.state is JobState.MISSING
    if seen.obstacle or seen.state in _HEALTHY or (was_never_sent and record.ref.conn_id in current.conn_ids):
        return states.Adopt()
    return _replace(record, _RETRIED, seen)


def _replace(record: TaskRecord, why: str, seen: states.Observation | None) -> states.Action:
    """End the old job and then name a new one. An old job that is out of reach is left behind."""
    # A clear is a person's decision, and the only way forward once the old host or connection is gone for good.
    is_given_up = seen is not None and seen.obstacle is states.Obstacle.OUT_OF_REACH
    if record.phase is not Phase.RELEASED and not is_given_up:
        return _end_job(record, why, seen)
    # Nobody recorded how a detached job ended. Reusing a finished job's checkpoints would pass its result off as new.
    may_have_succeeded = record.ref.detached and record.outcome is JobState.MISSING
    keeps_checkpoints = record.outcome is not JobState.SUCCEEDED and not may_have_succeeded
    return states.NameJob(keeps_checkpoints, is_retry=why == _RETRIED and not is_given_up)


def _clean_up(record: TaskRecord, task: states.TaskStatus, seen: states.Observation | None) -> states.Action:
    """The next step when the task is not running here. The job is ended only if no try will come back for it."""
    if not record.is_open or (seen and seen.obstacle):
        return states.Leave()
    if task.ending:
        return _end_job(record, task.ending, seen)
    if task.state == "restarting" or was_cleared(record, task):
        return _end_job(record, "was cleared", seen)
    if task.state in ENDED_TASK_STATES:
        return _end_job(record, f"is {task.state}", seen)
    if task.job_name not in (None, record.ref.name):
        return _end_job(record, "follows another job", seen)
    return states.Leave()


def _end_job(record: TaskRecord, why: str, seen: states.Observation | None) -> states.Action:
    if record.phase is Phase.FINISHED:
        return states.Release()
    if record.phase is Phase.SEARCHING or (seen and not _is_live(seen)):
        return states.SaveOutcome()
    return states.StopJob(Stop(reason=f"its task {why}", origin=StopOrigin.TASK))


def _follow(record: TaskRecord, follower: states.Follower, seen: states.Observation | None) -> states.Action:
    if seen is None:
        return states.Look()
    if _is_live(seen):
        return states.StopJob(Stop(origin=StopOrigin.OUTSIDE)) if follower.cancels else states.Watch()
    if record.ref.may_move and seen.state is not JobState.SUCCEEDED:
        # Its task knows best what the ending means. Only a plain failure is not worth the wait for that.
        is_failure = seen.state in (JobState.FAILED, JobState.TIMED_OUT) and not seen.is_withdrawn
        return states.FindNextGeneration(is_expected=follower.cancels or not is_failure)
    # Once its pods are gone, a job that was preempted can look failed, cancelled or missing.
    if seen.state is not JobState.SUCCEEDED and record.ref.generation < record.ref.max_generation:
        return states.FindNextGeneration(is_expected=seen.state is JobState.PREEMPTED and not seen.veto)
    return states.Report()


def _is_live(seen: states.Observation) -> bool:
    """A job that cannot be seen counts as live."""
    return seen.state is None or not seen.state.is_finished
