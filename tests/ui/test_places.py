"""The Job tab of a task with several places."""

import pytest
from playwright.sync_api import expect

from tests.support.places import with_no_room
from tests.support.ports import free_port
from tests.ui.conftest import shoot


@pytest.fixture
def full(local_site, monkeypatch):
    """It comes before the browser, whose event loop would be in the hook's way."""
    with with_no_room(local_site, monkeypatch) as entry:
        yield entry


def test_the_tab_says_where_the_job_has_waited(full, page, airflow, local_site, other_local_site):
    airflow.add_connection("nowhere", {"conn_type": "distjob_ray", "host": f"http://127.0.0.1:{free_port()}"})
    airflow.add_connection(local_site.conn_id, local_site.connection)
    places = [
        "nowhere",
        {**full, "envs": {"CUDA_VISIBLE_DEVICES": "0"}},
        {"conn_id": other_local_site.conn_id, "failover_after": 600},
    ]
    conf = {"job": local_site.described(command="true"), "conn_id": places, "failover_after": 2}
    task = airflow.trigger("sensed", other_local_site, deferrable=True, **conf)
    page.goto(f"/dags/sensed/runs/{task.run_id}/tasks/job/plugin/distjob")
    tab = page.frame_locator("iframe")
    expect(tab.locator("#state")).to_have_text("succeeded")
    rows = tab.locator("#places tbody tr")
    expect(rows.locator("td:nth-child(2)")).to_have_text(["nowhere", local_site.conn_id, other_local_site.conn_id])
    expect(rows.nth(0)).to_contain_text("it cannot be reached")
    expect(rows.nth(1)).to_contain_text("it needs 1 of this machine's GPUs")
    expect(tab.locator("#place")).to_have_text(f"at {other_local_site.conn_id}")
    shoot(page, "places")
    task.beside("succeeded").reaches("success")
