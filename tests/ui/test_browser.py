"""Real Chromium, against a whole Airflow. Screenshots go to build/screenshots."""

import contextlib
import os
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.sites import FRAMEWORKS, cannot_run, script
from tests.support.waiting import eventually
from tests.ui.conftest import shoot

MARKUP = "<img src=x onerror=alert(1)>"
REPORTS_THEN_FAILS = f"""
    import os, pathlib, time
    from airflow_provider_distjob import runtime
    for step in range(5000 * runtime.is_master()):
        runtime.report(step=step, loss=1 / (1 + step), **{{{MARKUP!r}: step}})
    while runtime.rank() != 3 or not pathlib.Path(os.environ["BOARD"], "finish").exists():
        time.sleep(0.2)
    raise ValueError({MARKUP!r})
"""


def choose_type(page, name):
    page.get_by_role("dialog").get_by_role("combobox").first.fill(name)
    page.get_by_role("option", name=name).click()


def test_a_user_adds_a_connection_and_trains_on_three_nodes(page, airflow, tmp_path):
    page.goto("/connections")
    page.get_by_role("button", name="Add Connection").click()
    form = page.get_by_role("dialog")
    for name, secret, extra in [("Ray", "Token", "Verify TLS"), ("Azure ML", "Client secret", "Workspace")]:
        choose_type(page, f"Distributed jobs: {name}")
        expect(form.get_by_label(secret, exact=True)).to_have_attribute("type", "password")
        form.get_by_role("button", name="Extra Fields", exact=True).click()
        expect(form.get_by_text(extra, exact=False).first).to_be_visible()
        shoot(page, f"connection-{name}")
        form.get_by_role("button", name="Standard Fields").click()
    choose_type(page, "Distributed jobs: this machine")
    form.locator("input[name=connection_id]").fill("my_machine")
    form.get_by_role("button", name="Extra Fields", exact=True).click()
    form.locator("[name=element_root]").fill(str(tmp_path))
    form.get_by_role("button", name="Save").click()
    page.get_by_role("row", name="my_machine").get_by_role("button", name=re.compile("Test", re.IGNORECASE)).click()
    expect(page.get_by_text(f"jobs are kept in {tmp_path}")).to_be_visible()

    page.goto("/dags/train_digits")
    page.get_by_role("button", name="Trigger").first.click()
    for name, value in {"nodes": "3", "epochs": "6", "conn_id": "my_machine"}.items():
        form.locator(f"[name=element_{name}]").fill(value)
    shoot(page, "trigger")
    form.get_by_role("button", name="Trigger").click()
    (run,) = eventually(lambda: airflow.call("GET", "/dags/train_digits/dagRuns")["dag_runs"], "a run starts")
    page.goto(f"/dags/train_digits/runs/{run['dag_run_id']}/tasks/train")
    page.get_by_role("link", name="Job", exact=True).click()
    tab = page.frame_locator("iframe")
    expect(tab.locator("#state")).to_have_text("succeeded")
    expect(tab.locator("#ranks tbody tr")).to_have_count(3)
    expect(tab.get_by_role("img", name="Chart of 6 points").locator("canvas")).to_be_visible()
    expect(page.get_by_test_id("header-card").get_by_text("Success").first).to_be_visible()
    assert list(tmp_path.glob("jobs/train-*"))
    shoot(page, "job-light")


def test_the_tab_is_live_shows_text_as_text_and_needs_the_right_to_read_the_dag(page, airflow, browser, local_site):
    board, inside = local_site.shared_folder()
    shape = {"worker_count": 2, "processes_per_node": 2}
    job = local_site.described(command=script(REPORTS_THEN_FAILS), envs={"BOARD": inside}, **shape)
    task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
    page.emulate_media(color_scheme="dark")
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/plugin/distjob")
    tab = page.frame_locator("iframe")
    expect(tab.locator("#state")).to_have_text("running")
    expect(tab.locator("figcaption")).to_have_text(["loss: 0.0002000", f"{MARKUP}: 4999"])
    expect(tab.locator("html")).to_have_class("dark")
    (board / "finish").touch()
    expect(tab.locator("#failure pre")).to_contain_text(re.compile(r"rank 3 \(worker-1\) failed first"))
    expect(tab.locator("#failure pre")).to_contain_text(f"ValueError: {MARKUP}")
    expect(tab.locator("#ranks td:first-child")).to_have_text(["2", "3", "0", "1"])
    states = ["ended with its node", "failed with exit code 1", "stopped", "stopped"]
    expect(tab.locator("#ranks td:last-child")).to_have_text(states)
    expect(tab.locator("#timeline")).to_contain_text("running")
    assert (tab.locator("img").count(), len(str(task.xcom("job_progress"))) < 20_000) == (0, True)
    assert [url for url in page.requested if not url.startswith((airflow.url, "data:", "blob:"))] == []
    shoot(page, "job-dark")

    stranger = browser.new_page()
    stranger.goto(page.frames[1].url)
    expect(stranger.locator("#notice")).to_contain_text("You need to be logged in")
    expect(stranger.locator("main")).to_be_hidden()
    stranger.context.add_cookies([{"name": "_token", "value": airflow.token_of("nobody"), "url": airflow.url}])
    with stranger.expect_response("**/api/v2/**") as answer:
        stranger.reload()
    assert answer.value.status == 403
    expect(stranger.locator("#notice")).to_contain_text("allowed to read this DAG's XComs")
    expect(stranger.locator("main")).to_be_hidden()
    assert httpx.get(f"{airflow.url}/distjob/..%2Fplugin.py", trust_env=False).status_code == 404


def test_the_tab_shows_the_warnings_of_a_job_that_succeeded(page, airflow, local_site):
    job = local_site.described(command=f"python -c \"raise ValueError('{MARKUP}')\" | cat")
    task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
    task.reaches("success")
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/plugin/distjob")
    tab = page.frame_locator("iframe")
    expect(tab.locator("#warnings")).to_be_visible()
    expect(tab.locator("#warnings p")).to_contain_text([f"Rank 0 failed with ValueError: {MARKUP}"])
    expect(tab.locator("#ranks").get_by_role("columnheader")).to_have_text(["Rank", "Node", "State"])
    expect(tab.locator("#ranks td:last-child")).to_have_text(["failed, but its command succeeded"])
    shoot(page, "job-warning")


@pytest.mark.extended
def test_the_node_that_failed_an_elastic_job_is_not_shown_as_stopped(page, airflow, local_site, tmp_path):
    (tmp_path / "horovodrun").write_text("#!/bin/sh\nexit 3\n")
    (tmp_path / "horovodrun").chmod(0o755)
    sizes, envs = {"worker_count": 2, "min_workers": 2, "max_workers": 3}, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = {"kind": "et", "command": "python fit.py", "envs": envs, **sizes}
    task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
    task.reaches("failed")
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/plugin/distjob")
    states = page.frame_locator("iframe").locator("#ranks td:last-child")
    expect(states).to_have_text(["failed with exit code 3", "released", "released"], timeout=30_000)


@pytest.mark.extended
def test_the_tab_shows_that_the_job_of_a_marked_task_has_ended(page, airflow, local_site):
    task = airflow.trigger("last_try", local_site, job=local_site.described(command="sleep 600"), deferrable=True)
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/plugin/distjob")
    tab = page.frame_locator("iframe")
    expect(tab.locator("#state")).to_have_text("running")
    task.mark("failed")
    expect(tab.locator("#state")).to_have_text("cancelled")
    name = task.xcom("job_ref")["name"]
    expect(tab.locator("#notice")).to_contain_text(f"{name} has ended (cancelled).")
    expect(tab.locator("#ranks td:last-child")).to_have_text(["stopped"])
    expect(tab.locator("#timeline td:nth-child(2)").last).to_have_text("cancelled")
    shoot(page, "job-marked")
    eventually(lambda: f"{name} needed only to be cleaned up" in airflow.said("scheduler"), "the sweeper says so")
    assert f"{name}, which its task left behind" not in airflow.said("scheduler")

    # As if it had been marked before a trigger saw the job.
    airflow.sql("UPDATE xcom SET value='{}' WHERE run_id=:run AND key='job_progress'", run=task.run_id)
    page.reload()
    expect(tab.locator("#notice")).to_have_text(f"The task has ended, and {name} has ended (cancelled).")


@pytest.mark.extended
def test_a_running_task_links_to_its_backend_and_to_nothing_else(azure_site, page, airflow):
    azure_site.service.hold = "Queued"
    task = airflow.trigger("last_try", azure_site, job=azure_site.described(command="true"), deferrable=True)
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/details")
    expect(page.get_by_role("link", name="Azure ML Studio")).to_have_attribute("href", re.compile("//studio.invalid/"))
    expect(page.get_by_role("link", name=re.compile("Ray dashboard|TensorBoard"))).to_have_count(0)
    page.get_by_role("link", name="Job", exact=True).click()
    expect(page.frame_locator("iframe").locator("#reason")).to_contain_text("it waits for its nodes")
    azure_site.service.hold = None
    task.reaches("success")
    assert task.xcom("_link_azureml").startswith("https://studio.invalid/")


@pytest.mark.extended
def test_a_task_on_ray_links_to_its_job_in_the_dashboard(ray_site, page, airflow):
    task = airflow.trigger("last_try", ray_site, job=ray_site.described(command="true"), deferrable=True)
    task.reaches("success")
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/details")
    address = f"{ray_site.cluster.address}/#/jobs/{task.xcom('job_ref')['name']}"
    expect(page.get_by_role("link", name="Ray dashboard")).to_have_attribute("href", address)


@pytest.mark.frameworks
@pytest.mark.extended
def test_a_task_links_to_its_tensorboard_while_it_runs(local_site, page, airflow, tmp_path):
    options = {"enable_tensorboard": True, "log_dir": str(tmp_path), "command": "sleep 600"}
    python = FRAMEWORKS / "tensorflow/bin/python"
    if not python.exists():
        cannot_run("TensorBoard is installed by make test-frameworks")
    connection = {"conn_type": "distjob_local", "extra": {"root": str(local_site.root), "python": str(python)}}
    task = airflow.trigger("last_try", local_site, connection, job=local_site.described(**options), deferrable=True)
    page.goto(f"/dags/last_try/runs/{task.run_id}/tasks/job/details")
    address = page.get_by_role("link", name="TensorBoard").get_attribute("href")

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return "<title>TensorBoard" in httpx.get(address, trust_env=False).text

    eventually(answers, "TensorBoard is behind the link")
    task.mark("failed")
