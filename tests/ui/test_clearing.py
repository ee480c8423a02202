"""Clears in the browser under `make ui`, whose SQLite gives a new trigger the id of the one just deleted."""

import contextlib
import json
import os
import re
import signal
import sqlite3
import subprocess
import threading

import psutil
import pytest

from tests.support.live_airflow import ROOT
from tests.support.ports import free_port
from tests.support.sites import LocalSite, assert_nothing_left, in_background
from tests.support.waiting import eventually
from tests.ui.conftest import log_in, shoot

CLEARS = 20


@pytest.fixture
def demo(tmp_path):
    """Gives the address and the password. Ctrl-C must end every service."""
    # Any command writes Airflow's default settings, with its keys.
    subprocess.run(
        ["airflow", "config", "list"], env={**os.environ, "AIRFLOW_HOME": str(tmp_path)}, capture_output=True
    )
    settings = tmp_path / "airflow.cfg"
    settings.write_text(settings.read_text().replace("default_deferrable = false", "default_deferrable = true"))
    make = psutil.Popen(
        ["make", "--silent", "ui"],
        cwd=ROOT,
        env={**os.environ, "DEMO_HOME": str(tmp_path), "PORT": str(free_port())},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        url, passwords = next(
            filter(None, map(re.compile(r"Open (\S+) and log in with (.*)").match, make.stdout))
        ).groups()
        yield url, json.loads(passwords)["admin"]
    finally:
        LocalSite(tmp_path / "distjob").clear_away()
        family = make.children(recursive=True)
        os.killpg(make.pid, signal.SIGINT)
        make.wait(60)
        _, left = psutil.wait_procs(family, timeout=20)
        for process in left:
            process.kill()
    assert left == []


@pytest.mark.live
@pytest.mark.extended
@pytest.mark.timeout(1500)
def test_each_clear_of_a_deferred_task_gives_one_new_job(browser, demo, tmp_path):
    site, page, is_over = LocalSite(tmp_path / "distjob"), log_in(browser, *demo), threading.Event()

    def count_live_jobs():
        seen = set()
        while not is_over.wait(0.1):
            seen.add(frozenset(site.live_jobs()))
        return seen

    def task():
        with contextlib.closing(sqlite3.connect(tmp_path / "airflow.db", timeout=60)) as database:
            return database.execute("SELECT state, try_number, trigger_id, run_id FROM task_instance").fetchone() or ()

    def followed_job(try_number):
        logs = tmp_path.glob(f"logs/dag_id=train_digits/*/*/attempt={try_number}.log.trigger*")
        may_be_resubmitted = task()[:2] == ("deferred", try_number) and any("epoch" in log.read_text() for log in logs)
        return may_be_resubmitted and site.live_jobs()

    counting, dialog = in_background(count_live_jobs), page.get_by_role("dialog")
    try:
        page.goto("/dags/train_digits")
        page.get_by_role("button", name="Trigger").first.click()
        for name, value in {"nodes": "1", "epochs": "1000000"}.items():
            dialog.locator(f"[name=element_{name}]").fill(value)
        dialog.get_by_role("button", name="Trigger").click()
        jobs, trigger_ids = [*eventually(lambda: followed_job(1), "the first job runs")], [task()[2]]
        page.goto(f"/dags/train_digits/runs/{task()[3]}/tasks/train/details")
        for try_number in range(2, CLEARS + 2):
            page.get_by_role("button", name=re.compile(r"Clear Task Instance|shift\+c")).click()
            dialog.get_by_role("button", name="Confirm").click()
            jobs += eventually(lambda: followed_job(try_number), f"try {try_number} follows a job")  # noqa: B023
            trigger_ids.append(task()[2])
        page.keyboard.press("Shift+F")
        dialog.get_by_role("button", name="Confirm").click()
        assert_nothing_left(site)
    finally:
        is_over.set()
        shoot(page, "cleared")
    assert counting.result() - {frozenset()} == {frozenset([job]) for job in jobs}
    assert len(set(jobs)) == len(jobs) == CLEARS + 1
    assert len(set(trigger_ids)) < len(trigger_ids), "no trigger id was reused, so this has shown little"
    print(f"{CLEARS} clears, {len(jobs)} jobs, trigger ids {trigger_ids}")
