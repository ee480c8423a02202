"""The membership protocol of elastic jobs, through seeded sequences of faults. `make chaos` runs 2,000."""

import math

import pytest

from airflow_provider_distjob.runtime.elastic import election
from airflow_provider_distjob.runtime.elastic.election import Peer
from airflow_provider_distjob.runtime.elastic.rounds import RoundCoordinator
from tests.model.elastic_job import TICK, TIMEOUT, ElasticJob


def first_violation(seed, count, kind="", **options):
    for number in range(count):
        job = ElasticJob(f"{seed} {number}", **options)
        if (broken := job.run()) and kind in broken:
            return "\n".join([f"Sequence {number} of seed {seed} breaks: {broken}", *job.story])
    return ""


@pytest.mark.timeout(0)
def test_no_sequence_of_faults_splits_an_elastic_job_or_keeps_it_from_healing(request):
    count = max(100, request.config.getoption("--sequences") // 50)
    assert first_violation(request.config.getoption("--seed"), count) == ""


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "faults", "broken"),
    [
        (Peer, "_majority_at", lambda self, voters, confirmed: max(confirmed.values()), ["partition"], "commits after"),
        (election, "_LEASE_SHARE", math.inf, ["partition"], "commits after"),
        (RoundCoordinator, "_can_finish_step", lambda *_: True, ["kill"], "does not come back"),
        (
            Peer,
            "names_to_dial",
            lambda self: [] if self.record.voters else ["worker-0"],
            ["kill"],
            "does not come back",
        ),
    ],
    ids=["no quorum", "leases never end", "no step is given up", "only the first node is looked for"],
)
def test_the_model_notices_a_missing_safeguard(monkeypatch, owner, name, replacement, faults, broken):
    monkeypatch.setattr(owner, name, replacement)
    assert first_violation(1, 300, broken, faults=faults)


def test_a_replacement_that_coordinates_does_not_wait_for_the_node_that_it_replaces():
    job = ElasticJob(next(seed for seed in range(100) if is_a_supervised_pair(ElasticJob(seed))))
    job.wait_until_whole()
    first, survivor = job.live()
    # One node of two is no quorum, so the survivor has no lease when the supervisor replaces the frozen node.
    first.frozen_until = math.inf
    job.pass_time(TIMEOUT + 1)
    job.kill(first)
    job.due[first.name], steps = job.now, len(survivor.model)
    survivor.frozen_until = job.now + 2 * TICK  # The replacement is the quicker of the two.
    job.pass_time(TIMEOUT - 1)
    assert len(survivor.model) > steps


@pytest.mark.parametrize("survivors_delay", [0, TICK, 2 * TICK])
def test_the_wait_for_a_frozen_coordinator_is_a_pause_whichever_node_takes_over(survivors_delay):
    for job in filter(is_a_supervised_pair, map(ElasticJob, range(300))):
        job.wait_until_whole()
        first, survivor = job.live()
        first.frozen_until, frozen_at = math.inf, job.now
        job.pass_time(TIMEOUT + 1)
        job.kill(first)
        job.due[first.name], survivor.frozen_until = job.now, job.now + survivors_delay
        job.wait_until_whole()
        longest = job.now - frozen_at + 1
        job.pass_time(2)  # The ranks train again before every node has heard that the pause is over.
        assert TIMEOUT <= survivor.peer.record.membership.paused_seconds <= longest


def is_a_supervised_pair(job):
    return job.supervised and job.plan.workers == 2
