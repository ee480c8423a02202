"""The tabs of tasks that only submit, resize or wait, of a pool, and of an Airflow with XComs in an object store."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.live_airflow import running_airflow
from tests.support.resizing import Elastic
from tests.support.sites import script
from tests.support.waiting import eventually
from tests.ui.conftest import log_in, shoot


def tab_of(page, dag_id, task, task_id="job"):
    page.goto(f"/dags/{dag_id}/runs/{task.run_id}/tasks/{task_id}/plugin/distjob")
    return page.frame_locator("iframe")


@pytest.mark.extended
def test_every_task_of_the_resize_example_shows_the_job_with_its_events_in_order(page, airflow, local_site):
    finish = airflow.trigger("resize_training", local_site).beside("finish")
    finish.beside("grow").reaches("success")
    tab = tab_of(page, "resize_training", finish, "train")
    expect(tab.locator("#timeline")).to_contain_text("from 2 to 4 workers")
    finish.reaches("success")
    for task_id in ("train", "grow", "shrink", "finish"):
        tab = tab_of(page, "resize_training", finish, task_id)
        expect(tab.locator("#state")).to_have_text("succeeded")
        expect(tab.locator("#notice")).to_have_text("" if task_id == "finish" else "As the task finish has seen it.")
        events = ["submitted", "starting", "running", *2 * ["regrouped", "resized"], "succeeded"]
        expect(tab.locator("#timeline td:nth-child(2)")).to_have_text(events)
    sizes = [size for _, size in finish.xcom("job_progress")["metrics"]["workers"]["points"]]
    assert (sizes[0], max(sizes), sizes[-1]) == (2, 4, 2)
    shoot(page, "job-resized")


def test_a_scale_task_shows_the_job_of_the_task_that_waits_for_it(page, airflow, local_site):
    job = Elastic(local_site, workers=1)
    task = airflow.trigger("resized", local_site, job=local_site.described(**job.options), deferrable=True)
    task.beside("grow").reaches("success")
    tab = tab_of(page, "resized", task, "grow")
    expect(tab.locator("#notice")).to_have_text("As the task job has seen it.")
    expect(tab.locator("#ranks td:last-child")).to_have_text(["running", "running"])
    job.tell_to_finish()
    expect(tab.locator("#state")).to_have_text("succeeded")
    used = eventually(lambda: task.xcom("job_summary"), "the summary")["time"]
    seconds = {phase: used[phase] for phase in ("queued", "starting", "running", "paused", "stopping")}
    expect(tab.locator("#time li")).to_have_text([re.compile(f"^{phase} [\\d.]+ s$") for phase in seconds])
    widths = [one.bounding_box()["width"] for one in tab.locator("#time .bar span").all()]
    shares = [value / sum(seconds.values()) for value in seconds.values()]
    assert [width / sum(widths) for width in widths] == pytest.approx(shares, abs=0.01)


@pytest.mark.extended
def test_a_sensor_shows_the_job_while_it_waits_for_its_task_and_names_a_slow_rank(page, airflow, local_site):
    source = """
        import itertools, time
        from airflow_provider_distjob import runtime
        for step in itertools.count():
            time.sleep(0.3 if runtime.rank() else 0.1)
            runtime.report(step=step)
    """
    job = local_site.described(command=script(source), worker_count=2)
    task = airflow.trigger("sensed", local_site, job=job, deferrable=True)
    tab = tab_of(page, "sensed", task, "succeeded")
    expect(tab.locator("#warnings p")).to_contain_text(["Rank 1 (worker-1) is slower than its peers"])
    expect(tab.locator("#ranks td:last-child")).to_have_text(["running", "running, slow"])
    shoot(page, "job-slow-rank")
    task.fail_its_run()


@pytest.mark.extended
def test_a_pools_tab_has_its_figures_while_it_runs(page, airflow, local_site):
    board, inside = local_site.shared_folder()
    task = airflow.trigger("pool", local_site, board=inside)
    tab = tab_of(page, "pool", task)
    expect(tab.locator("#pool dt")).to_have_text(["Items done", "Rate", "Failures", "Actors", "Time left"])
    live = ["40 of 41", re.compile(r"^[\d.]+ per second$"), "1", "1", re.compile(r"^\d+ s$")]
    expect(tab.locator("#pool dd")).to_have_text(live)
    shoot(page, "job-pool")
    (board / "finish").touch()
    expect(tab.locator("#state")).to_have_text("succeeded")
    expect(tab.locator("#pool dd").first).to_have_text("41 of 41")


@pytest.mark.extended
@pytest.mark.live
def test_the_tab_needs_nothing_from_an_object_store_that_holds_the_xcoms(browser, local_site, tmp_path):
    (xcoms := tmp_path / "xcoms").mkdir()
    settings = {
        "CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{xcoms}",
        "COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": 0,
    }
    with running_airflow(tmp_path, **settings) as airflow:
        job = local_site.described(command=script("raise ValueError('loss is NaN')"))
        task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
        task.reaches("failed")
        assert task.xcom("job_summary").startswith("file://")
        tab = tab_of(log_in(browser, airflow.url, airflow.password), "last_try", task)
        expect(tab.locator("#failure pre")).to_contain_text(
            re.compile(r"rank 0 \(worker-0\) failed first.*loss is NaN", re.S)
        )
        expect(tab.locator("#notice")).to_be_hidden()
        expect(tab.locator("#time li")).to_have_count(5)
