"""Which rank is named, given what the ranks have sent."""

import random
import time
from types import SimpleNamespace

import pytest

from airflow_provider_distjob.lifecycle.watch import ranks as ranks_module
from airflow_provider_distjob.lifecycle.watch import stalls
from airflow_provider_distjob.lifecycle.watch.ranks import RanksSeen
from airflow_provider_distjob.lifecycle.watch.slow_ranks import slow_ranks
from airflow_provider_distjob.lifecycle.watch.stalls import RankStallCheck
from airflow_provider_distjob.spec.status import BackendStatus, ReplicaStatus

LIMIT = 100
LONG_AGO = 1000


def nodes(count, **last):
    replicas = [ReplicaStatus(name=f"worker-{n}", ranks=[n], host=f"host{n}") for n in range(count)]
    return BackendStatus(state="running", replicas=[*replicas[:-1], replicas[-1].model_copy(update=last)])


def rank(step=7, where="load()", quiet=LIMIT + 1, silent=0, started=None, moves=False, busy=False, **more):
    """``where`` can be a list with a stack for each of the rank's five messages."""
    stepping = {"step": step, "is_stepping": step is not None, "quiet_seconds": quiet}
    message = {"collectives": {} if started is None else {"0": started}, **stepping, **more}
    stacks = where if isinstance(where, list) else [f"{where} {number if moves else ''}" for number in range(5)]
    timed = zip(range(0, 2 * LIMIT, LIMIT // 4), stacks, strict=False)
    return [{**message, "detail": one, "time": at, "cpu_seconds": at * busy} for at, one in timed], silent


def waiter(**more):
    return rank(where="all_reduce()", is_in_collective=True, **more)


def finished(step, seconds_later, **more):
    """A rank that took its last step that long after a plain ``rank()`` did."""
    return rank(step=step, is_stepping=False, quiet=LIMIT + 1 - seconds_later, **more)


def stall_of(*ranks, status=None, watched=LONG_AGO):
    seen, now = RanksSeen(LIMIT), time.monotonic()
    for number, (messages, silent) in enumerate(ranks):
        for message in messages:
            seen.take(f"worker-{number}", "stack", number, message)
            seen[number].heard_at, seen[number].progress_seen_at = now - silent, now - message["quiet_seconds"] - silent
    return RankStallCheck(seen, status or nodes(len(ranks)), LIMIT, now - watched).stall()


GOING_ON = [{**one, "step": 90 + number} for number, one in enumerate(rank(quiet=1, moves=True)[0])], 0
NEVER_HEARD = [], 0
STOPPED, ABSENT = "has stopped taking steps", "did not arrive at the collective"


@pytest.mark.parametrize(
    ("ranks", "culprit", "words"),
    [
        pytest.param([GOING_ON, rank()], 1, STOPPED, id="the others go on"),
        pytest.param([finished(90, LIMIT / 2, has_exited=True), rank()], 1, STOPPED, id="the others have finished"),
        pytest.param([finished(90, LIMIT / 2), rank()], 1, STOPPED, id="the others have no more steps"),
        pytest.param([rank(moves=True, busy=True)], 0, STOPPED, id="the only rank"),
        pytest.param([rank(), rank(step=None, where="serve()")], 0, STOPPED, id="the only rank that reports"),
        pytest.param(
            [rank(has_peers=True), NEVER_HEARD], 0, "may be waiting for one", id="the only rank that is heard"
        ),
        pytest.param([rank(moves=True), rank(silent=2 * LIMIT)], 1, "it is frozen", id="frozen in an evaluation"),
        pytest.param([rank(where="poll()"), rank(where="poll()"), rank()], 2, STOPPED, id="they wait in their own way"),
        pytest.param([waiter(), rank(), waiter()], 1, f"{ABSENT} in which ranks 0, 2 wait", id="a collective"),
        pytest.param([waiter(), rank(moves=True)], 1, ABSENT, id="it spins"),
        pytest.param([waiter(), GOING_ON], 1, ABSENT, id="it has skipped the collective"),
        pytest.param([waiter(), rank(step=None)], 1, ABSENT, id="only the waiter reports"),
        pytest.param([rank(moves=True), waiter(step=None)], 0, ABSENT, id="only the absent rank reports"),
        pytest.param([waiter(), NEVER_HEARD], 1, "its stack is not known", id="it has sent nothing"),
        pytest.param([waiter(), rank(has_exited=True)], 1, "It has exited", id="it has left"),
        pytest.param([rank(where="backward()", started=9), rank(started=8)], 1, ABSENT, id="only the counts tell"),
        pytest.param([waiter(), waiter(quiet=0, silent=2 * LIMIT)], 1, "it is frozen", id="frozen in a collective"),
        pytest.param([waiter(started=9), waiter(started=9)], 0, "look at the network", id="all have arrived"),
        pytest.param(
            [waiter(collectives={"a": 5}), waiter(collectives={"a": 4, "b": 5}), rank(collectives={"b": 4})],
            2,
            "Also missing: rank 1",
            id="a chain of groups",
        ),
        pytest.param(
            [
                rank(where="forward()", collectives={"tensor 0": 5, "data 0": 4}),
                rank(step=None, collectives={"tensor 0": 4, "data 1": 4}),
                rank(step=None, where="item()", collectives={"tensor 1": 9, "data 0": 5}),
                rank(step=None, where="item()", collectives={"tensor 1": 9, "data 1": 5}),
            ],
            1,
            "Also missing: rank 0",
            id="a chain of groups, with waits that no stack shows",
        ),
        pytest.param(
            [waiter(), waiter(), rank(where="barrier()", is_in_collective=True, quiet=LIMIT - 1)],
            2,
            "Check that it is the same one",
            id="it has called another collective",
        ),
    ],
)
def test_the_rank_that_holds_the_job_up_comes_first(ranks, culprit, words):
    stall = stall_of(*ranks)
    assert stall.report.startswith(f"rank {culprit} (worker-{culprit} on host{culprit}) ")
    assert (stall.culprit.rank, words in stall.report.partition("\n")[0]) == (culprit, True), stall.report


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([GOING_ON, rank(step=None)], id="it never reports"),
        pytest.param([GOING_ON, rank(step=None, silent=LONG_AGO)], id="it never reports and is frozen"),
        pytest.param([GOING_ON, rank(quiet=LIMIT - 1)], id="within the limit"),
        pytest.param([GOING_ON, rank(quiet=0, silent=LIMIT + 1)], id="it may have taken a step before it fell silent"),
        pytest.param([GOING_ON, rank(has_exited=True, silent=LONG_AGO)], id="it has finished"),
        pytest.param([waiter(is_stepping=False), rank(is_stepping=False)], id="the trainer has finished"),
        pytest.param([rank(moves=True), rank(where="evaluate()", moves=True)], id="all evaluate"),
        pytest.param([rank(), rank()], id="all are in one long call"),
        pytest.param(
            [rank(where=[*"aaaaa"], busy=True), rank(where=[*"bbbbb"], busy=True)], id="all work at a hot line"
        ),
        pytest.param([rank(where=[*"aaaaa"]), rank(where=[*"aaaab"])], id="all mostly wait for their data"),
        pytest.param([rank(step=20, moves=True), rank(step=35, moves=True)], id="all evaluate after uneven epochs"),
        pytest.param(
            [rank(where=[*"abccc"], started=9), rank(moves=True, started=8)],
            id="one has evaluated faster, and waits briefly",
        ),
        pytest.param([rank(where="upload()"), rank(has_exited=True)], id="it saves after the last step"),
        pytest.param([rank(where="upload()"), finished(8, 1, has_exited=True)], id="it saves after a shorter shard"),
        pytest.param([rank(where="upload()"), finished(900, 0, has_exited=True)], id="its last report counted epochs"),
        pytest.param([rank(has_peers=True, moves=True), NEVER_HEARD], id="the only rank that is heard evaluates"),
        pytest.param([rank(moves=True), rank(moves=True), rank(step=None)], id="all evaluate beside an idle server"),
        pytest.param([rank(), rank(), rank(step=None, where="serve()")], id="one long call beside an idle server"),
        pytest.param([rank(moves=True), rank(moves=True), waiter(step=None)], id="all evaluate, and a server receives"),
        pytest.param([rank(), rank(step=None)], id="the only rank that reports is in the same long call as the others"),
        pytest.param([rank(), rank(step=None, has_exited=True)], id="the only rank that reports saves at the end"),
        pytest.param([rank(moves=True), rank(step=None, silent=LONG_AGO)], id="it evaluates beside a frozen helper"),
        pytest.param([rank(moves=True), rank(moves=True, silent=0.6 * LIMIT)], id="one holds Python's lock a while"),
        pytest.param([rank(moves=True), rank(where="wait()", quiet=LIMIT / 2)], id="one has slept only briefly"),
    ],
)
def test_no_rank_has_stalled(ranks):
    assert stall_of(*ranks) is None


def test_a_removed_node_is_not_suspected_and_no_time_counts_in_which_nobody_listened():
    frozen = rank(silent=LONG_AGO)
    assert stall_of(GOING_ON, frozen)
    assert stall_of(GOING_ON, frozen, status=nodes(2, stopped=True)) is None
    assert stall_of(GOING_ON, rank(), watched=LIMIT - 1) is None


def test_ranks_that_may_have_exited_before_the_watch_began_do_not_wait_for_one_that_saves():
    saving = rank(where="upload()", quiet=2 * LIMIT, has_peers=True)
    assert stall_of(saving, NEVER_HEARD, watched=3 * LIMIT)
    assert stall_of(saving, NEVER_HEARD, watched=1.5 * LIMIT) is None


def test_a_process_that_has_a_new_rank_is_forgotten_under_its_old_one():
    seen = RanksSeen(LIMIT)
    for node, number in ("worker-0", 0), ("worker-2", 2), ("worker-2", 1):
        seen.take(node, "stack", number, {"pid": 7, "time": 0})
    assert {number: one.node for number, one in seen.items()} == {0: "worker-0", 1: "worker-2"}


def test_the_process_that_trains_speaks_for_its_rank_for_as_long_as_it_is_heard():
    seen = RanksSeen(LIMIT)

    def speaker_after(at, pid, **message):
        seen.take("worker-0", "stack", 0, {"pid": pid, "time": at, **message})
        return seen[0].position.pid

    parent, child = 1, 2
    assert [speaker_after(0, parent), speaker_after(1, child, step=5), speaker_after(25, parent)] == [1, 2, 2]
    assert speaker_after(75, parent) == parent
    assert [speaker_after(76, child, step=9, has_exited=True), speaker_after(77, parent)] == [2, 1]


def time_of_stall(monkeypatch, ranks, interval=LIMIT / 4, seed=0):
    """Each rank is a function from a time to its message, which it sends on a timer of its own."""
    clock, timers = SimpleNamespace(monotonic=lambda: now, time=lambda: now), random.Random(seed)
    monkeypatch.setattr(ranks_module, "time", clock)
    monkeypatch.setattr(stalls, "time", clock)
    seen, status, due = RanksSeen(LIMIT), nodes(len(ranks)), [timers.uniform(0, interval) for _ in ranks]
    for now in range(1, 8 * LIMIT):
        for number, message_at in enumerate(ranks):
            if now >= due[number] and not (number in seen and seen[number].position.has_exited):
                due[number] = now + interval
                seen.take(f"worker-{number}", "stack", number, {**message_at(now), "time": now})
        if RankStallCheck(seen, status, LIMIT, 0).stall():
            return now
    return None


def evaluating(until, exits_at=LONG_AGO, more=lambda now: {}):
    """A busy rank that takes a step each second, except between ``LIMIT`` and ``until``."""

    def message_at(now):
        step = LIMIT if LIMIT < now < until else now
        progress = {"step": step, "signs_of_progress": step, "quiet_seconds": now - step, "has_peers": True}
        state = {"is_stepping": now < exits_at, "has_exited": now >= exits_at}
        return {**progress, **state, "cpu_seconds": now, "detail": str(now), **more(now)}

    return message_at


@pytest.mark.parametrize("seed", range(10))
def test_ranks_have_the_limit_to_follow_the_first_out_of_a_long_evaluation(monkeypatch, seed):
    for first in (evaluating(until=400), evaluating(until=400, exits_at=410)):
        for second_follows_at in (400, 470):
            assert time_of_stall(monkeypatch, [first, evaluating(until=second_follows_at)], seed=seed) is None
        assert 500 <= time_of_stall(monkeypatch, [first, evaluating(until=LONG_AGO)], seed=seed) <= 551
    assert 200 <= time_of_stall(monkeypatch, [evaluating(until=0), evaluating(until=LONG_AGO)], seed=seed) <= 226


def downloading(until):
    """Like ``evaluating``, but it sleeps at one line."""

    def asleep(now):
        return {"detail": "download()", "cpu_seconds": LIMIT} if LIMIT < now < until else {}

    return evaluating(until, more=asleep)


def reporting_every(seconds, stops_at=LONG_AGO):
    def message_at(now):
        step = min(now, stops_at) // seconds
        progress = {"step": step, "signs_of_progress": step, "quiet_seconds": now - step * seconds}
        return {**progress, "is_stepping": True, "has_peers": True, "cpu_seconds": now, "detail": str(now)}

    return message_at


def reports_without_a_step(now):
    return {"signs_of_progress": now, "quiet_seconds": 0}


def stepping_once(at, until):
    """Like ``evaluating``, with one step in between."""

    def after_that_step(now):
        progress = {"step": LIMIT + 1, "signs_of_progress": LIMIT + 1, "quiet_seconds": now - at}
        return progress if at <= now < until else {}

    return evaluating(until, more=after_that_step)


@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param([stepping_once(145, until=235), evaluating(235)], id="one steps on, then waits briefly"),
        pytest.param([downloading(until=400)] * 4, id="all wake from one long call"),
        pytest.param([downloading(until=400), downloading(until=490)], id="one wakes later"),
        pytest.param([evaluating(until=152), evaluating(until=248)], id="a pause of just over half the limit"),
        pytest.param([evaluating(400, more=reports_without_a_step), evaluating(400)], id="one reports as all evaluate"),
        pytest.param([stepping_once(250, until=400), evaluating(400)], id="one reports between two pauses"),
        *(pytest.param([reporting_every(seconds)] * 2, id=f"a step takes {seconds} s") for seconds in (40, 90, 150)),
    ],
)
def test_a_healthy_job_is_left_alone_whenever_its_ranks_send_their_stacks(monkeypatch, ranks):
    assert {time_of_stall(monkeypatch, ranks, seed=seed) for seed in range(10)} == {None}


@pytest.mark.parametrize("seconds", [10, 40, 60, 80, 120])
def test_slow_steps_do_not_hide_a_rank_that_has_stopped(monkeypatch, seconds):
    ranks = [reporting_every(seconds), reporting_every(seconds, stops_at=240)]
    for seed in range(5):
        assert 340 <= time_of_stall(monkeypatch, ranks, seed=seed) <= 240 + max(LIMIT, 3 * seconds) + LIMIT / 2


@pytest.mark.parametrize("interval", [2, LIMIT / 4])
def test_a_wait_must_last_for_the_limit_however_often_ranks_send_their_stacks(monkeypatch, interval):
    waits = evaluating(until=LONG_AGO, more=lambda now: {"is_in_collective": now >= 400})
    assert 499 <= time_of_stall(monkeypatch, [waits, evaluating(until=LONG_AGO)], interval) <= 500 + interval


def slow_of(*working_seconds, step_seconds=None, known=()):
    seen = RanksSeen()
    for number, paces in enumerate(working_seconds):
        for seconds in paces:
            pace = {"seconds": step_seconds[number] if step_seconds else 1, "working_seconds": seconds}
            seen.take(f"worker-{number}", "pace", number, pace)
    return slow_ranks(seen, nodes(len(working_seconds)), known)


def test_a_rank_is_slow_only_if_it_is_so_steadily_and_by_enough_to_matter():
    usual = [0.4] * 3
    (slow,) = slow_of(usual, [0.9] * 3, usual)
    assert slow.message == (
        "Rank 1 (worker-1 on host1) is slower than its peers: it spends 900 ms on a step, and they 400 ms."
    )
    assert [one.rank for one in slow_of([0.9] * 3, usual)] == [0]
    assert [one.rank for one in slow_of(usual, usual, step_seconds=[1, 2])] == [1]
    assert slow_of(usual, [0.9, 0.4, 0.9]) == slow_of(usual, [0.9] * 2) == slow_of(usual, [0.51] * 3) == []
    assert slow_of([0.01] * 3, [0.05] * 3) == slow_of([0.9] * 3) == []
    assert (len(slow_of(usual, [0.9, 0.4, 0.4], known=[1])), slow_of(usual, usual, known=[1])) == (1, [])
