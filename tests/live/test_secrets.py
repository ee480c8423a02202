import base64

from tests.support.live_airflow import PLANTED
from tests.support.sites import script

LEAKS = """
    import os
    from airflow_provider_distjob import runtime
    secret, tried = os.environ["TOKEN"], runtime.checkpoint_dir() / "tried"
    print("it is", secret)
    runtime.report(step=1, token=secret)
    runtime.set_result({"token": secret})
    if not tried.exists():
        tried.touch()
        raise ValueError(f"bad token {secret}")
"""


def test_a_planted_secret_is_in_no_log_and_not_in_the_database(airflow, site):
    job = site.described(command=script(LEAKS), secret_envs={"TOKEN": "variable:planted"})
    task = airflow.trigger("retried", site, job=job, deferrable=True)
    task.reaches("success", try_number=2)
    assert task.xcom("return_value") == {"token": "***"}
    assert "[rank 0] it is ***" in task.log(2)
    assert any("ValueError: bad token ***" in line for line in task.log(1))

    login = site.connection.get("password") or getattr(site, "token", PLANTED)
    sought = [PLANTED.encode(), base64.b64encode(PLANTED.encode()), login.encode()]
    files = [path for path in airflow.home.rglob("*") if path.is_file() and "database" not in path.parts]
    stored = {"the database": airflow.dump(), **{path: path.read_bytes() for path in files}}
    assert b"variable:planted" in stored["the database"]
    assert [name for name, content in stored.items() if any(one in content for one in sought)] == []
