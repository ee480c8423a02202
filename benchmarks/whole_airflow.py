"""Loads under a whole Airflow."""

import contextlib
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.growth import rows
from tests.support.live_airflow import LiveAirflow
from tests.support.sites import LocalSite
from tests.support.waiting import eventually


@contextlib.contextmanager
def _airflow():
    with tempfile.TemporaryDirectory() as folder:
        airflow, site = LiveAirflow(Path(folder)), LocalSite(Path(folder, "jobs"))
        try:
            airflow.up()
            yield airflow, site
        finally:
            airflow.down()
            site.clear_away()


def mapping():
    """100 mapped, deferred tasks."""

    def run(count):
        # Each job ends only once all have started, so they do run at once.
        board = site.shared_folder()[1]
        commands = [f"cd {board}; touch {n}; until [ $(ls | wc -l) = {count} ]; do sleep 3; done" for n in range(count)]
        began, task = time.monotonic(), airflow.trigger("mapped", site, commands=commands)
        path = f"/dags/mapped/dagRuns/{task.run_id}"
        eventually(lambda: airflow.call("GET", path)["end_date"], "the run ends", timeout=3600, longest_pause=2)
        assert airflow.call("GET", path)["state"] == "success"
        return {"time": time.monotonic() - began}

    with _airflow() as (airflow, site):
        return rows("mapped", run(10), run(100), time="s")


def beside_a_loud_job():
    """While a deferred task logs 1 GB: the triggerer's memory, and how soon it hands back a quiet task."""

    def run(size):
        board, inside = site.shared_folder()
        quiet = defer(f"until [ -e {inside}/finish ]; do sleep 0.1; done; date +%s.%N > {inside}/ended")
        time.sleep(10)
        began, loud, peak = time.time(), defer(f"yes {'x' * 999} | head -c {size}"), 0
        eventually(lambda: _logged(airflow, loud) > 10**6, "the loud job's lines arrive")
        (board / "finish").touch()
        eventually(lambda: quiet.details()["state"] != "deferred", "the quiet task wakes", longest_pause=0.1)
        delay = time.time() - float((board / "ended").read_text())
        while (state := loud.details()["state"]) not in ("success", "failed"):
            triggerer = psutil.Process(airflow.services["triggerer"].pid)
            peak = max(peak, sum(one.memory_info().rss for one in [triggerer, *triggerer.children()]) / 2**20)
            time.sleep(1)
        assert (state, _logged(airflow, loud) > size) == ("success", True)
        return {"time": time.time() - began, "delay": delay, "megabytes": peak}

    def defer(command):
        task = airflow.trigger("last_try", site, job=site.described(command=command), deferrable=True)
        task.reaches("deferred")
        return task

    with _airflow() as (airflow, site):
        return rows("loud", run(10**8), run(10**9), time="s", delay="s", megabytes="MB")


def _logged(airflow, task):
    return sum(path.stat().st_size for path in airflow.home.glob(f"logs/*/run_id={task.run_id}/*/*"))
