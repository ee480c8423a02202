"""A whole Airflow is upgraded from each earlier release of this package while its jobs run."""

import os
import re
import subprocess
from dataclasses import replace

import pytest

from tests.chaos.cases import Case
from tests.chaos.checker import violations
from tests.chaos.faults import Fault
from tests.support.live_airflow import ROOT, SERVICES, LiveAirflow
from tests.support.sites import cannot_run
from tests.support.waiting import eventually

pytestmark = [pytest.mark.live, pytest.mark.extended]

RELEASES = {"0.1.0": "755ff0c"}
UNTOUCHED = Fault("upgraded", None)
CLEARED = Fault("upgraded, then cleared", None, jobs=2, tries=2)
ORPHANED = Fault("marked failed, then upgraded", None, state="failed", finishes=False)


@pytest.fixture(params=RELEASES)
def released(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASES[request.param], "airflow_provider_distjob"], capture_output=True
    )
    if archive.returncode:
        cannot_run(f"this clone does not have release {request.param}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def old_airflow(released, tmp_path_factory):
    airflow = LiveAirflow(tmp_path_factory.mktemp("airflow"))
    airflow.env["PYTHONPATH"] += f"{os.pathsep}{released}"
    # The first release refuses this argument, which none of these cases uses.
    dags = airflow.home / "dags" / "jobs.py"
    dags.write_text(re.sub(r".*failover_after=.*\n", "", dags.read_text()))
    try:
        airflow.up()
        yield airflow
    finally:
        airflow.down()


@pytest.mark.timeout(900)
def test_every_job_is_followed_to_its_end(old_airflow, local_site, kubernetes_site, ray_site, azure_site):
    airflow = old_airflow

    def start(name, fault, site=local_site, dag_id="retried", deferrable=True):
        case = Case(name, replace(fault, dag_id=dag_id), "", deferrable, site=site, airflow=airflow)
        case.start()
        return case

    sensed, waiting = start("sensed", UNTOUCHED, dag_id="sensed"), start("waiting", UNTOUCHED, deferrable=False)
    remote = [start(f"remote{n}", UNTOUCHED, site) for n, site in enumerate((kubernetes_site, ray_site, azure_site))]
    fired, cleared, orphaned = start("fired", UNTOUCHED), start("cleared", CLEARED), start("orphaned", ORPHANED)
    cases = [sensed, waiting, *remote, fired, cleared, orphaned]
    for case in cases:
        case.until_followed()
    records = airflow.sql("SELECT value FROM task_state_store WHERE key='distjob'")
    assert (len(records), [row for row in records if "phase" in row["value"]]) == (len(cases), [])

    airflow.stop("scheduler")
    fired.finish()
    fired.task.reaches("scheduled")
    airflow.stop("triggerer")
    orphaned.task.mark("failed")
    for name in list(airflow.services):
        airflow.stop(name)
    airflow.env["PYTHONPATH"] = str(airflow.home)
    for name in SERVICES:
        airflow.start(name)
        # The API server is the first. A try that started without it would fail, and use up a retry.
        airflow.until_api_answers()

    eventually(lambda: any("Reattaching" in line for line in waiting.task.log(2)), "a worker is back", timeout=180)
    cleared.task.clear()
    cleared.until_followed(2)
    for case in (sensed, waiting, *remote, cleared):
        case.finish()
    assert [f"{case.name}: {line}" for case in cases for line in violations(case)] == []
    sensed.task.beside("succeeded").reaches("success")
