"""The lifecycle against a model of Airflow, through seeded sequences of faults. `make chaos` runs 100,000."""

import asyncio
import contextlib
import dataclasses
import types

import pytest

from airflow_provider_distjob.lifecycle import follow, generations
from airflow_provider_distjob.lifecycle.submission import events, failover, machine, outcome, runner, states
from airflow_provider_distjob.lifecycle.submission.record import ClearMark
from airflow_provider_distjob.spec.status import JobState, Stop
from tests.model.backend import Backend, Places
from tests.model.processes import pause
from tests.model.world import FAULTS, World

SEARCH_LIMIT = 20_000


@pytest.fixture
def first_violation(monkeypatch):
    current = None
    monkeypatch.setattr(asyncio, "sleep", pause)
    monkeypatch.setattr(asyncio, "timeout", lambda _: contextlib.nullcontext())
    for module in (follow, runner, outcome):
        monkeypatch.setattr(module, "follow", lambda *arguments: current.backend.follow(*arguments))
    monkeypatch.setattr(outcome, "fetch_result", lambda *arguments: current.backend.fetch_result(*arguments))
    monkeypatch.setattr(outcome, "_MAX_BYTES_IN_RECORD", usual := outcome._MAX_BYTES_IN_RECORD)

    def search(seed, numbers, **options):
        nonlocal current
        for number in numbers:
            current = World(f"{seed} {number}", **options)
            outcome._MAX_BYTES_IN_RECORD = 0 if current.has_large_results else usual
            if broken := current.run():
                return broken, "\n".join([f"Sequence {number} of seed {seed} breaks: {broken}", *current.story])
        return None, ""

    return search


@pytest.mark.timeout(0)
@pytest.mark.parametrize("half", [0, 1])  # So that two cores can share the work.
@pytest.mark.parametrize("has_places", [False, True], ids=["one place", "several places"])
def test_no_sequence_of_faults_breaks_a_promise(first_violation, request, half, has_places):
    seed, count = (request.config.getoption(name) for name in ("--seed", "--sequences"))
    broken, story = first_violation(seed, numbers := range(half, count, 2), has_places=has_places)
    assert broken is None, story
    print(f"seed {seed}: {len(numbers)} of {count} sequences, 0 violations")


def test_no_cancel_is_lost_among_preemptions(first_violation, request):
    """Among all kinds of fault, too few sequences have a cancel between two preemptions."""
    seed = request.config.getoption("--seed")
    broken, story = first_violation(seed, range(1000), faults=["preempt_job", "cancel_by_hand"], tasks=1)
    assert broken is None, story


@pytest.mark.parametrize(
    "faults",
    [
        ["crash_in_a_move", "start_in_a_move", "fail_a_call", "refuse_jobs", "free_place"],
        ["preempt_job", "cancel_by_hand", "crash_in_a_move"],
        ["cancel_after_a_crash_in_a_submit"],
    ],
    ids=" ".join,
)
def test_no_crash_or_cancel_during_a_move_breaks_a_promise(first_violation, request, faults):
    seed = request.config.getoption("--seed")
    broken, story = first_violation(seed, range(300), faults=faults, tasks=1, has_places=True)
    assert broken is None, story


def believe_any_event(patch):
    patch.setattr(events, "is_about", lambda *_: True)
    patch.setattr(events, "is_confirmed", lambda *_: True)


def believe_an_event_about_any_job(patch):
    patch.setattr(events, "is_about", lambda *_: True)


def believe_an_event_without_looking(patch):
    patch.setattr(events, "is_confirmed", lambda *_: True)


def fire_although_the_task_has_moved_on(patch):
    async def never(*_):
        return False

    patch.setattr(events, "has_moved_on", never)


def have_no_sweeper(patch):
    patch.setattr(World, "looks_orphaned", lambda *_: False)


def take_a_resumed_try_for_the_one_that_deferred(patch):
    def next_action(record, caller, seen):
        if record and not caller.is_starting:
            caller = dataclasses.replace(caller, id=record.try_id, max_tries=record.max_tries, clear_mark=None)
        return machine.next_action(record, caller, seen)

    patch.setattr(runner, "next_action", next_action)


def see_a_clear_only_in_max_tries(patch):
    patch.setattr(ClearMark, "shows_a_clear_since", lambda *_: False)


def see_a_clear_in_any_clear_of_the_run(patch):
    patch.setattr(ClearMark, "shows_a_clear_since", lambda now, then: now.clears_of_run != then.clears_of_run)


def keep_no_veto(patch):
    async def nothing(*_):
        return None

    patch.setattr(Backend, "veto_resubmit", nothing)


def look_for_no_later_generation_after_a_veto(patch):
    async def nothing(*_, **__):
        return None

    patch.setattr(generations, "_later_generation", nothing)


def hand_no_veto_on(patch):
    without_veto = {**vars(states), "ReleasePreempted": lambda _: states.ReleasePreempted()}
    patch.setattr(machine, "states", types.SimpleNamespace(**without_veto))


WRONG_VERDICT = {"the verdict is this try's", "a clear starts anew"}
SAFEGUARDS = [
    # What is taken out, the faults that may strike, the number of tasks, and the promises of which one must break.
    (believe_any_event, ["clear"], 1, WRONG_VERDICT),
    (believe_any_event, ["mark"], 2, WRONG_VERDICT),
    (believe_an_event_about_any_job, ["misdeliver_event", "fail_job"], 2, WRONG_VERDICT),
    (believe_an_event_without_looking, ["blind_trigger"], 1, WRONG_VERDICT),
    (fire_although_the_task_has_moved_on, ["clear"], 1, {"no stale event fails a try"}),
    (have_no_sweeper, ["misdeliver_event"], 2, {"no job is left after the end"}),
    (take_a_resumed_try_for_the_one_that_deferred, ["clear"], 1, {"a clear starts anew"}),
    (see_a_clear_only_in_max_tries, ["clear", "restart_scheduler"], 1, {"a clear starts anew"}),
    (see_a_clear_in_any_clear_of_the_run, FAULTS, 1, {"no healthy job is killed", "no finished job runs again"}),
    (keep_no_veto, ["preempt_job", "cancel_by_hand"], 1, {"a cancel is not lost"}),
    (look_for_no_later_generation_after_a_veto, ["preempt_job", "cancel_by_hand"], 1, {"a cancel is not lost"}),
    (hand_no_veto_on, ["preempt_job", "cancel_by_hand"], 1, {"a cancel is not lost"}),
]


def deciding(change):
    """A safeguard is taken out by changing what the state machine decides."""

    def take_out(patch):
        def next_action(record, caller, seen):
            return change(record, seen, machine.next_action(record, caller, seen))

        patch.setattr(runner, "next_action", next_action)

    take_out.__name__ = change.__name__
    return take_out


@deciding
def move_on_without_stopping_the_job(record, seen, action):
    is_withdrawing = isinstance(action, states.StopJob) and action.stop.limit
    return states.MoveOn(record.failover, record.failover.departure) if is_withdrawing else action


@deciding
def trust_that_a_refusal_left_no_job(record, seen, action):
    is_refusal = isinstance(action, states.Withdraw) and action.departure.was_refused
    return states.MoveOn(action.failover, action.departure) if is_refusal else action


@deciding
def stop_without_saving_why(record, seen, action):
    is_overdue = isinstance(action, states.Withdraw) and seen.is_overdue
    return states.StopJob(Stop(ending="timed_out", limit="failover_after")) if is_overdue else action


@deciding
def withdraw_a_job_that_has_started(record, seen, action):
    is_kept = isinstance(action, states.Keep) and seen.state is JobState.RUNNING
    return states.StopJob(Stop(ending="timed_out", limit="failover_after")) if is_kept else action


@deciding
def move_on_however_the_job_has_ended(record, seen, action):
    has_ended = isinstance(action, states.Keep) and seen.state.is_finished
    return states.MoveOn(record.failover, record.failover.departure) if has_ended else action


def move_without_the_checkpoint(patch):
    patch.setattr(failover.Failover, "can_resume_at", lambda *_: True)


def ask_only_the_backend_whether_the_job_has_run(patch):
    follow_it = Places.follow

    async def forgetful(*arguments):
        return (await follow_it(*arguments)).model_copy(update={"has_run": False})

    patch.setattr(Places, "follow", forgetful)


SAFEGUARDS_OF_A_MOVE = [
    (ask_only_the_backend_whether_the_job_has_run, ["requeue_job"], {"no checkpoint is left behind"}),
    (move_on_without_stopping_the_job, ["fail_a_call"], {"no live job is released"}),
    (
        trust_that_a_refusal_left_no_job,
        ["fail_a_call", "refuse_jobs", "free_place"],
        {"no live job is released", "no finished job runs again"},
    ),
    (stop_without_saving_why, ["kill_worker"], {"a withdrawal is no verdict"}),
    (withdraw_a_job_that_has_started, ["crash_in_a_move"], {"no healthy job is killed"}),
    (
        move_on_however_the_job_has_ended,
        ["fail_job", "crash_in_a_move"],
        {"a failure moves no job", "no finished job runs again"},
    ),
    (move_without_the_checkpoint, ["preempt_job", "fill_place"], {"no checkpoint is left behind"}),
]


@pytest.mark.parametrize(
    ("take_out", "faults", "promises"), SAFEGUARDS_OF_A_MOVE, ids=[one[0].__name__ for one in SAFEGUARDS_OF_A_MOVE]
)
def test_the_model_notices_when_a_safeguard_of_a_move_is_taken_out(
    first_violation, monkeypatch, take_out, faults, promises
):
    take_out(monkeypatch)
    broken, story = first_violation(1, range(SEARCH_LIMIT), faults=faults, tasks=1, has_places=True)
    assert broken in promises, story


@pytest.mark.parametrize(
    ("take_out", "faults", "tasks", "promises"), SAFEGUARDS, ids=[f"{one[0].__name__}-{one[2]}" for one in SAFEGUARDS]
)
def test_the_model_notices_when_a_safeguard_is_taken_out(
    first_violation, monkeypatch, take_out, faults, tasks, promises
):
    take_out(monkeypatch)
    broken, story = first_violation(1, range(SEARCH_LIMIT), faults=faults, tasks=tasks)
    assert broken in promises, story
    print(story)
