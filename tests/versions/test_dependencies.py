"""What differs between the versions of Airflow, its Kubernetes provider and Ray. `make test-compat` runs both ends."""

import signal

import pytest

from tests.chaos.campaign import run_all
from tests.chaos.cases import Case
from tests.chaos.checker import ORPHAN_SECONDS
from tests.chaos.faults import BY_NAME
from tests.support.resizing import Elastic
from tests.support.sites import assert_nothing_left
from tests.support.waiting import eventually

pytestmark = pytest.mark.extended

CASES = [
    # The fault, the backend, and whether the task defers.
    ("cleared", "kubernetes", True),
    ("pod evicted", "kubernetes", False),
    ("marked failed", "ray", True),
    ("worker killed after the create", "ray", False),
    ("cleared", "azure", True),
    ("cleared as it resumes", "local", True),
    ("another run's verdict", "local", True),
    ("last try killed", "local", False),
    ("cleared with reused trigger ids", "local", True),
    ("cleared as the scheduler dies", "local", False),
    ("no API server", "local", True),
]


@pytest.mark.timeout(0)  # Each wait has its own limit.
def test_no_fault_breaks_a_promise(airflow, request, tmp_path):
    cases = [
        Case(f"case{number}", BY_NAME[name], backend, deferrable, BY_NAME[name].moments[0])
        for number, (name, backend, deferrable) in enumerate(CASES)
    ]
    found = run_all(cases, airflow, request.getfixturevalue, tmp_path)
    assert not found, "\n".join(found)


def test_a_clear_of_a_mapped_task_replaces_its_jobs_and_keeps_their_checkpoints(airflow, local_site):
    """From Airflow 3.4 a clear discards the task's state, and must still do so with every key but the record."""
    board, inside = local_site.shared_folder()
    commands = [f"echo $DISTJOB_CHECKPOINT_DIR >>{inside}/{index}; sleep 600" for index in range(2)]
    task = airflow.trigger("mapped", local_site, commands=commands)

    def folders():
        assert len(local_site.live_jobs()) <= 2
        return [file.read_text().split() for file in sorted(board.iterdir())]

    eventually(lambda: len(folders()) == 2, "both jobs start", timeout=180)
    store = f"/dags/mapped/dagRuns/{task.run_id}/taskInstances/job/state-store"
    assert airflow.request("PUT", f"{store}/own?map_index=0", value=1).is_success
    task.clear()
    eventually(lambda: [len(one) for one in folders()] == [2, 2], "both are replaced", timeout=180, longest_pause=0.2)
    assert [len(set(one)) for one in folders()] == [1, 1]
    discards = "keep_task_state" in airflow.api.get("/openapi.json").text
    assert airflow.request("GET", f"{store}/own?map_index=0").status_code == (404 if discards else 200)
    task.fail_its_run()
    eventually(lambda: not local_site.live_jobs(), "no job is left", timeout=ORPHAN_SECONDS)


def test_a_job_gets_a_grace_period_of_over_a_minute_after_its_execution_timeout(airflow, local_site):
    board, inside = local_site.shared_folder()
    command = f"trap 'sleep 75; touch {inside}/saved; exit' TERM; while true; do sleep 1; done"
    task = airflow.trigger("slow_to_stop", local_site, job=local_site.described(command=command), deferrable=False)
    task.reaches("failed")
    assert ((task.xcom("job_summary") or {}).get("state"), (board / "saved").exists()) == ("timed_out", True)
    assert_nothing_left(local_site)


def test_a_retry_policy_replaces_a_failed_job_and_keeps_a_healthy_one(airflow, local_site):
    """From Airflow 3.4 the policy reschedules a task that has no retries."""
    board, inside = local_site.shared_folder()
    command = f"cd {inside}; echo $DISTJOB_JOB_ID >>jobs; mkdir first && exit 3; until [ -e finish ]; do sleep 1; done"
    task = airflow.trigger("by_policy", local_site, job=local_site.described(command=command), deferrable=False)

    def jobs():
        return (board / "jobs").read_text().split() if (board / "jobs").exists() else []

    eventually(lambda: len(jobs()) == 2, "a second job starts", timeout=180)
    task.signal_worker(signal.SIGTERM)
    eventually(lambda: any("Reattaching" in line for line in task.log(task.details()["try_number"])), "it comes back")
    (board / "finish").touch()
    eventually(lambda: task.details()["state"] == "success", "the task succeeds")
    assert jobs()[1:] == [task.xcom("job_summary")["name"]]


def test_a_scale_task_and_sensors_run_beside_the_training_task(airflow, ray_site):
    job = Elastic(ray_site)
    resized = airflow.trigger(
        "resized", ray_site, job=ray_site.described(worker_count=2, **job.options), deferrable=True
    )
    sensed = airflow.trigger("sensed", ray_site, job=ray_site.described(command="sleep 10"), deferrable=True)
    resized.beside("grow").reaches("success")
    (job.board / "finish").touch()
    for task in (resized, sensed.beside("running"), sensed.beside("succeeded")):
        task.reaches("success")
    assert resized.xcom("return_value") == 3
