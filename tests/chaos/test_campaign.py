"""A short campaign, with one case each of the main faults. `make chaos` runs every kind, and pairs of them."""

import os
import re

import pytest

from tests.chaos.campaign import draw, run, run_all
from tests.chaos.cases import Case
from tests.chaos.faults import BY_NAME
from tests.support.live_airflow import running_airflow
from tests.support.sites import SITES, cannot_run

pytestmark = pytest.mark.live

# A local job costs a fraction of the others, and the short campaign has no time to start a Ray.
EVERY_BACKEND = [*SITES, "local"]
MOSTLY_CHEAP = [*["local"] * 8, "kubernetes", "kubernetes", "azure"]
# The faults whose course depends on the database: clears, events, and what the orphan sweeper ends.
ON_SQLITE = "clear|event|verdict|defers|last try|between tries|run deleted|, then"
# The short campaign's faults. None needs Airflow to itself, which takes a minute or more.
SHORT_CAMPAIGN = {
    "worker killed before the name is saved",
    "worker killed after the create",
    "worker killed before deferring",
    "worker killed before the withdrawal",
    "worker killed after the withdrawal",
    "triggerer killed",
    "two triggerers",
    "scheduler killed",
    "API cut",
    "API 500",
    "full disk",
    "job deleted",
    "pod evicted",
    "evicted with no room again",
    "rank killed",
    "timeout",
    "cleared",
    "marked failed",
    "marked success",
    "run marked failed",
    "last try killed",
    "another run's verdict",
    "an event as it defers",
    "failed as it defers",
}


@pytest.mark.timeout(0)  # Each wait has its own limit.
def test_no_fault_breaks_a_promise_on_sqlite(request, tmp_path_factory):
    """It comes first, so that only one Airflow runs at a time. The short campaign has only two clears."""
    seed, count = (request.config.getoption(name) for name in ("--seed", "--faults"))
    cases = [
        case
        for case in draw(seed, 0, ["local"], "sqlite")
        if re.search(ON_SQLITE if count else "^cleared( as it resumes)?$", case.fault.name)
    ]
    # A scheduler that stalls for longer than this takes itself for dead and starts its tasks' next tries, which
    # the cases would miscount. SQLite's locks stall it, and no case here needs a dead scheduler to be noticed.
    patient = {"SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": 300}
    with running_airflow(tmp_path_factory.mktemp("sqlite"), database="sqlite", **patient) as airflow:
        found = run_all(cases, airflow, request.getfixturevalue, tmp_path_factory.mktemp("cases"))
    print(f"seed {seed}, SQLite: {len(cases)} faults, {len(found)} violations")
    assert not found, "\n".join(found)


@pytest.mark.timeout(0)
def test_no_fault_breaks_a_promise(airflow, request, tmp_path):
    if os.geteuid():
        cannot_run("filling a small disk needs root")
    seed, count = (request.config.getoption(name) for name in ("--seed", "--faults"))
    drawn = draw(seed, count, EVERY_BACKEND if count else MOSTLY_CHEAP, "postgresql")
    cases = [case for case in drawn if count or case.fault.name in SHORT_CAMPAIGN]
    assert count or {case.fault.name for case in cases} == SHORT_CAMPAIGN
    found = run_all(cases, airflow, request.getfixturevalue, tmp_path)
    print(f"seed {seed}, PostgreSQL: {len(cases)} faults, {len(found)} violations")
    assert not found, "\n".join(found)


def test_the_checker_notices_a_retry_that_does_not_reattach(airflow, local_site, tmp_path):
    fault = BY_NAME["worker killed after the create"]
    case = Case("forgetful", fault, "local", deferrable=False, site=local_site, airflow=airflow, conf={"forgets": True})
    assert any("two live jobs" in line for line in run(case, tmp_path))
