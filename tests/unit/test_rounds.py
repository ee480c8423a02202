import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.frameworks.layout import RolePlan
from airflow_provider_distjob.runtime.elastic.membership import (
    DONE,
    FAILED,
    IDLE,
    PAUSED,
    READY,
    TOLD_TO_STOP,
    Membership,
    NodeReport,
    NodesSeen,
    WantedSize,
    name_of,
)
from airflow_provider_distjob.runtime.elastic.rounds import RoundCoordinator
from airflow_provider_distjob.runtime.elastic.start_barrier import StageCoordinator
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan


class Job:
    def __init__(self, workers=2, **options):
        elastic = ElasticPlan("worker", 0, "worker-0", True, False)._replace(**{"max_losses": 3, **options})
        plan = Plan([RolePlan("worker", workers, 1, ["true"])], "python", "", {}, "pytorch", "n", 1, None, elastic)
        self.coordinator = RoundCoordinator(plan, elastic, supervised=False)
        self.membership, self.size, self.reports, self.gone, self.now = Membership(), WantedSize(), {}, {}, 1

    def say(self, state, *numbers, **more):
        for node in (f"worker-{number}/1" for number in numbers):
            self.reports[node] = NodeReport(node, ["host", 1], round=self.membership.round, state=state, **more)
        return self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        reports = {node: report._replace(size=self.size) for node, report in self.reports.items()}
        seen = NodesSeen(reports, self.gone, self.now, self.now, self.now)
        self.membership = self.coordinator.decide(self.membership, seen)
        self.size_report = self.coordinator.size_report(self.membership, seen)
        return self.membership.phase, len(self.membership.members)

    def lose(self, *numbers):
        self.gone.update({f"worker-{number}/1": 0 for number in numbers})
        return self.wait(0)

    def aim_at(self, workers):
        before = len(self.membership.members) or 2
        self.size = WantedSize(self.size.revision + 2, workers, max(before, workers), min(before, workers))


def running(workers=2, *, is_loop=False, **options):
    job = Job(workers, **options)
    job.say(IDLE, *range(workers))
    job.say(READY, *range(workers), holds_state=is_loop)
    return job


def test_training_goes_on_until_every_new_node_is_there():
    job = running()
    job.aim_at(4)
    assert job.say(IDLE, 2) == ("run", 2)
    assert job.say(IDLE, 3) == ("halt", 2)
    assert job.say(FAILED, 1) == job.wait(5) == ("halt", 2)
    assert job.say(IDLE, 0, 1) == ("run", 4)
    assert job.size_report["workers"] is None
    job.say(READY, 0, 1, 2, 3)
    assert job.size_report["workers"] == 4


def test_a_loop_goes_on_until_the_new_ranks_wait_in_it():
    job = running(is_loop=True)
    job.aim_at(3)
    assert job.say(IDLE, 2) == ("run", 2)
    assert job.say(PAUSED, 2) == ("halt", 2)
    assert job.say(PAUSED, 0, holds_state=True, finished_round=1) == ("halt", 2)
    assert not job.membership.is_broken
    assert job.say(PAUSED, 1, holds_state=True, finished_round=1) == ("run", 3)
    assert job.membership.keeps_ranks


def test_a_change_before_the_first_round_does_not_hold_it_up():
    job = Job()
    job.aim_at(4)
    assert job.say(IDLE, 0, 1) == ("run", 2)


def test_replacements_alone_do_not_start_a_job():
    """They may be cut off from its other nodes."""
    assert Job().say(IDLE, 0, 1, predecessors=1) == ("halt", 0)


def test_nodes_that_were_idle_before_a_round_do_not_count_as_stopped_after_it():
    """They may be starting the round's ranks at this moment, and would get the next round while those run."""
    job = Job()
    job.aim_at(3)
    assert job.say(IDLE, 0, 1) == ("run", 2)
    assert job.say(IDLE, 2) == job.say(IDLE, 2) == job.say(IDLE, 1) == ("halt", 2)
    assert job.say(IDLE, 0) == ("run", 3)


def test_a_job_that_is_finishing_is_not_started_anew():
    job = running()
    job.say(DONE, 1)
    job.aim_at(1)
    assert job.say(READY, 0) == job.lose(1) == ("run", 2)
    assert job.say(DONE, 0) == ("succeeded", 2)


@pytest.mark.parametrize("is_told_first", [True, False])
def test_a_newcomer_that_is_taken_back_does_not_end_a_job_that_cannot_heal(is_told_first):
    job = running(max_losses=None)
    job.aim_at(3)
    job.say(IDLE, 2)
    assert job.say(IDLE, 0, 1) == ("run", 3)
    if is_told_first:
        job.aim_at(2)
    assert job.say(IDLE, 2, departure=TOLD_TO_STOP) == ("halt", 3)
    assert job.say(IDLE, 0, 1) == ("run", 2)
    assert job.lose(1)[0] == "failed"


def test_ranks_that_end_well_when_they_are_stopped_have_not_finished():
    job = running()
    job.aim_at(3)
    job.say(IDLE, 2)
    assert job.say(DONE, 0, 1) == ("halt", 2)


def test_a_failure_that_a_loss_explains_does_not_fail_the_job():
    job = running(3)
    assert job.say(FAILED, 0, 1) == ("run", 3)
    assert job.lose(2) == job.wait(5) == ("halt", 3)
    assert job.say(IDLE, 0, 1) == ("run", 2)


def test_nodes_that_are_lost_together_count_once_and_a_notice_not_at_all():
    job = running(6, max_losses=1)
    job.say(IDLE, 5, departure=TOLD_TO_STOP)
    assert job.say(IDLE, *range(5)) == ("run", 5)
    job.lose(4)
    job.lose(3)
    assert job.say(IDLE, 0, 1, 2) == ("run", 3)
    assert job.lose(2)[0] == "out of losses"


def test_a_job_waits_below_min_workers_for_a_limited_time():
    job = running(min_workers=2, wait_seconds=60)
    job.lose(0)
    assert job.say(IDLE, 1) == job.wait(59) == ("wait", 0)
    assert job.wait(2)[0] == "out of time"


def test_ranks_that_leave_a_loop_before_the_others_fail_the_job():
    job = running(is_loop=True)
    job.say(DONE, 0)
    job.say(PAUSED, 1, holds_state=True, collective_error="Connection closed by peer")
    assert job.wait(0)[0] == "failed"
    assert "call stop() on the loop" in job.membership.events[-1][2]


@given(st.lists(st.integers(1, 6), max_size=12))
def test_no_number_of_resizes_fails_a_job_and_an_error_does(sizes):
    job = running()
    for size in sizes:
        before = len(job.membership.members)
        job.aim_at(size)
        job.say(IDLE, *range(before, size))
        if size != before:
            job.say(IDLE, *range(before))
        assert job.say(READY, *range(size)) == ("run", size)
        assert name_of(next(iter(job.membership.members))) == "worker-0"
    job.say(FAILED, 0)
    assert job.wait(1.1)[0] == "failed"


class FixedJob:
    def __init__(self):
        roles = [RolePlan("ps", 1, 1, ["true"], stage=0), RolePlan("worker", 2, 1, ["true"], stage=2)]
        self.coordinator = StageCoordinator(Plan(roles, "python", "", {}, "tensorflow", "n", 1))
        self.membership, self.waiting = Membership(), {"worker-0", "ps-0"}
        assert self.at(10_000) == ("halt", 0)
        self.waiting.add("worker-1")
        self.at(0)

    def at(self, now):
        seen = NodesSeen({name: NodeReport(name) for name in self.waiting}, {}, now, now, now)
        self.membership = self.coordinator.decide(self.membership, seen)
        return self.membership.phase, self.membership.stage


def test_a_fixed_job_starts_stage_by_stage_once_every_node_is_there():
    job = FixedJob()
    assert job.at(30) == ("run", 0)
    job.waiting.remove("ps-0")
    assert [job.at(now) for now in (31, 32)] == [("run", 0), ("run", 2)]
    job.waiting.remove("worker-0")
    assert job.at(33) == ("run", 2)
    job.waiting.remove("worker-1")
    assert job.at(33) == ("succeeded", 2)


def test_a_frozen_node_holds_up_the_next_stage_for_a_minute_only():
    job = FixedJob()
    assert [job.at(now) for now in (59, 60, 65)] == [("run", 0), ("run", 2), ("succeeded", 2)]
