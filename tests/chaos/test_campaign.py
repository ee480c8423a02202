"""One case of each kind of fault. `make chaos` runs many more."""

import os

import pytest

from tests.chaos.campaign import draw, run, run_all
from tests.chaos.cases import Case
from tests.chaos.faults import BY_NAME
from tests.support.sites import SITES, cannot_run

# A local job costs a fraction of the others, and the short campaign has no time to start a Ray.
EVERY_BACKEND = [*SITES, "local"]
MOSTLY_CHEAP = [*["local"] * 8, "kubernetes", "kubernetes", "azure"]


@pytest.mark.timeout(0)  # Each wait has its own limit.
def test_no_fault_breaks_a_promise(airflow, request, tmp_path):
    if os.geteuid():
        cannot_run("filling a small disk needs root")
    seed, count = (request.config.getoption(name) for name in ("--seed", "--faults"))
    cases = list(draw(seed, count, EVERY_BACKEND if count else MOSTLY_CHEAP))
    found = run_all(cases, airflow, lambda backend: request.getfixturevalue(f"{backend}_site"), tmp_path)
    print(f"seed {seed}: {len(cases)} faults, {len(found)} violations")
    assert not found, "\n".join(found)


def test_the_checker_notices_a_retry_that_does_not_reattach(airflow, local_site, tmp_path):
    fault = BY_NAME["worker killed after the create"]
    case = Case("forgetful", fault, "local", deferrable=False, site=local_site, airflow=airflow, conf={"forgets": True})
    assert any("two live jobs" in line for line in run(case, tmp_path))
