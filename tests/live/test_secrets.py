import base64

import pytest

from tests.support.live_airflow import PLANTED
from tests.support.sites import script
from tests.support.waiting import eventually

LEAKS = """
    import os, time
    from airflow_provider_distjob import runtime
    secret, tried = os.environ["TOKEN"], runtime.checkpoint_dir() / "tried"
    print("it is", secret)
    runtime.report(step=1, token=secret)
    runtime.set_result({"token": secret})
    is_first = not tried.exists()
    tried.touch()
    while is_first and not os.path.exists(os.environ["BOARD"] + "/finish"):
        time.sleep(0.2)
    if is_first:
        raise ValueError(f"bad token {secret}")
"""


@pytest.mark.ci_sites("azure")
def test_a_planted_secret_is_in_no_log_and_not_in_the_database(airflow, site):
    board, inside = site.shared_folder()
    job = site.described(command=script(LEAKS), envs={"BOARD": inside}, secret_envs={"TOKEN": "variable:planted"})
    task = airflow.trigger("last_try", site, job=job, deferrable=True)
    # A trigger's row goes when it fires, and a try's XComs when the next one starts.
    eventually(lambda: (task.xcom("job_progress") or {}).get("metrics"), "its report is saved")
    stored = {"while deferred": airflow.dump()}
    assert b'"owns_job": true' in stored["while deferred"], "the trigger's arguments are searched, and not encrypted"
    (board / "finish").touch()
    task.reaches("failed")
    stored["after the failure"] = airflow.dump()
    assert b"bad token ***" in stored["after the failure"]
    task.clear()
    task.reaches("success", try_number=2)
    assert task.xcom("return_value") == {"token": "***"}
    assert "[rank 0] it is ***" in task.log(2)
    assert any("ValueError: bad token ***" in line for line in task.log(1))

    login = site.connection.get("password") or getattr(site, "token", PLANTED)
    sought = [PLANTED.encode(), base64.b64encode(PLANTED.encode()), login.encode()]
    files = [path for path in airflow.home.rglob("*") if path.is_file() and "database" not in path.parts]
    stored.update({"at the end": airflow.dump(), **{path: path.read_bytes() for path in files}})
    assert [name for name, content in stored.items() if any(one in content for one in sought)] == []
