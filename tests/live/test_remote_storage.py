"""An Airflow that keeps its logs and its XComs in an object store, here a folder."""

import json
import re

import pytest

from tests.support.live_airflow import running_airflow
from tests.support.sites import script
from tests.support.waiting import eventually

# Like the handlers for S3, GCS and Azure, it gets a log only when its task or trigger has ended.
REMOTE_LOGGING = """
import os, pathlib, shutil

HOME = pathlib.Path(os.environ["AIRFLOW_HOME"])
HANDLER = {"class": "airflow.utils.log.file_task_handler.FileTaskHandler", "base_log_folder": str(HOME / "logs")}
CONFIG = {"version": 1, "handlers": {"task": HANDLER}, "loggers": {"airflow.task": {"handlers": ["task"]}}}

class Uploader:
    processors = ()

    def upload(self, path, ti=None):
        shutil.copy(HOME / "logs" / path, HOME / "uploaded")

    def read(self, path, ti):
        return [], None

REMOTE_TASK_LOG = Uploader()
"""
COUNTING = """
    import itertools, os, time
    from airflow_provider_distjob import runtime
    for number in itertools.count():
        print("line", number)
        time.sleep(0.2)
        if os.path.exists(os.environ["BOARD"] + "/finish"):
            break
    runtime.set_result(number)
"""


@pytest.mark.live
@pytest.mark.extended
def test_a_triggerer_restart_loses_no_line_and_progress_leaves_no_files(local_site, tmp_path):
    (tmp_path / "remote_logging.py").write_text(REMOTE_LOGGING)
    (uploaded := tmp_path / "uploaded").mkdir()
    (xcoms := tmp_path / "xcoms").mkdir()
    settings = {
        "LOGGING__REMOTE_LOGGING": True,
        "LOGGING__LOGGING_CONFIG_CLASS": "remote_logging.CONFIG",
        "CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "COMMON_IO__XCOM_OBJECTSTORAGE_PATH": f"file://{xcoms}",
        "COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": 0,
    }
    board, inside = local_site.shared_folder()
    with running_airflow(tmp_path, database="sqlite", **settings) as airflow:
        job = local_site.described(command=script(COUNTING), envs={"BOARD": inside})
        task = airflow.trigger("last_try", local_site, job=job, deferrable=True)
        eventually(lambda: "[rank 0] line 60" in task.log(), "the first triggerer shows the log and saves its place")
        airflow.stop("triggerer")
        airflow.start("triggerer")
        (board / "finish").touch()
        task.reaches("success")
        stored = [json.loads(file.read_text()) for file in xcoms.rglob("*") if file.is_file()]
        progress = task.xcom("job_progress")

    (last,) = [value for value in stored if isinstance(value, int)]
    text = "".join(file.read_text() for file in uploaded.iterdir())
    assert {int(number) for number in re.findall(r"\[rank 0\] line (\d+)", text)} == set(range(last + 1))
    assert [value for value in stored if isinstance(value, dict) and "cursors" in value] == []
    assert progress["view"]["state"] == "succeeded"
