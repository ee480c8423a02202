"""The orphan sweeper's decisions, on a real database and real jobs. `tests/chaos` has it inside a scheduler."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
import uuid
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
from sqlalchemy import event, text

from airflow_provider_distjob.lifecycle.submission.record import ClearMark
from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner
from airflow_provider_distjob.operators.base import JobOperator
from tests.support.services import SERVICES
from tests.support.waiting import eventually

GRACE = 15
STOP_MODULE = "airflow_provider_distjob._airflow.stop_process"


@pytest.fixture
def sql(dag):
    from airflow.utils.session import create_session

    def execute(statement, **values):
        with create_session() as session:
            result = session.execute(text(statement), {"dag": dag.dag_id, **values})
            return result.all() if result.returns_rows else None

    execute("DELETE FROM task_state_store")
    return execute


@pytest.fixture
def leave_behind(local_site, run, sql, monkeypatch):
    """Starts a job for each task, whose worker then dies. The tasks are left waiting for a retry."""

    def start(*task_ids):
        with monkeypatch.context() as patch:
            patch.setattr(JobOperator, "_stop_if_abandoned", mock.AsyncMock())
            patch.setattr(TaskRunner, "_watch_request", mock.Mock(side_effect=RuntimeError("as if killed")))
            for task_id in task_ids:
                local_site.task(task_id, command="sleep 600")
            run()
        sql("UPDATE task_instance SET state='up_for_retry' WHERE dag_id=:dag AND state='failed'")

    return start


@pytest.fixture
def sweeper(database):
    """Stops jobs in this process, and keeps a list of its attempts."""
    from airflow_provider_distjob._airflow import orphans
    from airflow_provider_distjob._airflow.sweeper import Sweeper

    def stop(refs):
        own.attempts += refs
        ended = [ref.name for ref in refs if asyncio.run(orphans.stop_if_still_orphan(ref, SERVICES))]
        return mock.Mock(poll=lambda: None if own.hangs else ended)

    own = Sweeper(GRACE, mock.Mock(request=stop))
    own.attempts, own.hangs = [], False
    return own


@pytest.fixture
def stop_process(database):
    from airflow_provider_distjob._airflow.stop_process import StopProcess

    with contextlib.closing(StopProcess()) as process:
        yield process


def stop_processes():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if STOP_MODULE in child.cmdline():
                found.append(child)
    return found


def answer_of(attempt):
    (ended,) = eventually(lambda: (names := attempt.poll()) is not None and [names], "the process answers", 90)
    return set(ended)


def traced(trace):
    return f"context_carrier='{json.dumps({'__var': {'traceparent': trace}, '__type': 'dict'})}'"


def live(site):
    return {name.partition("-")[0] for name in site.live_jobs()}


def assert_live(site, task_ids):
    """A job's supervisor exits a moment after it has said that the job has ended."""
    eventually(lambda: live(site) == task_ids, f"only the jobs of {task_ids} are live", timeout=10)


def test_it_stops_only_the_jobs_that_no_try_will_come_back_for(local_site, leave_behind, sweeper, sql, monkeypatch):
    # Unlike a scheduler, `DAG.test` gives a task no trace context.
    mark = ClearMark(trace="old", clears_of_run=0)
    monkeypatch.setattr("airflow_provider_distjob.operators.base.clear_mark_of", lambda _: mark)
    changes = {
        "failed": "state='failed'",
        "skipped": "state='skipped'",
        "cleared": "state=NULL, max_tries=1",
        "unheard": f"state=NULL, {traced('new')}",
        "retried": "state='up_for_retry'",
        "reset": "state=NULL",
        "unknown": "state='of a later Airflow'",
    }
    local_site.hook.submit(local_site.described(name="hook", command="sleep 600"))
    local_site.task("detached", command="sleep 600", wait_for_completion=False)
    leave_behind(*changes, "vanished")
    sql(f"UPDATE task_instance SET {traced('old')} WHERE dag_id=:dag")
    for task_id, change in changes.items():
        sql(f"UPDATE task_instance SET {change} WHERE dag_id=:dag AND task_id=:task", task=task_id)
    sql("UPDATE dag_run SET clear_number=1 WHERE dag_id=:dag")
    sql("DELETE FROM task_instance WHERE dag_id=:dag AND task_id='vanished'")

    sweeper.sweep(0)
    assert (len(live(local_site)), sweeper.attempts) == (10, [])
    sweeper.sweep(GRACE)
    assert_live(local_site, {"hook", "detached", "retried", "reset", "unknown", "vanished"})
    assert local_site.hook.status("failed").reason == "its task is failed"
    for now in (100, 1000):
        sweeper.sweep(now)
    assert len(sweeper.attempts) == 4


def test_it_stops_the_job_of_a_run_that_it_has_seen_before_it_was_deleted(local_site, leave_behind, sweeper, sql):
    leave_behind("job")
    sweeper.sweep(0)
    for table in ("task_state_store", "task_instance", "dag_run"):
        sql(f"DELETE FROM {table} WHERE dag_id=:dag")
    for now in (10, 10 + GRACE, 100, 1000):
        sweeper.sweep(now)
    assert_live(local_site, set())
    assert len(sweeper.attempts) == 1


def test_its_own_process_stops_a_batch_of_jobs_through_a_connection_in_the_database(
    local_site, leave_behind, sql, stop_process, monkeypatch
):
    leave_behind("one", "two", "deleted")
    refs = [local_site.hook.find(name) for name in ("deleted", "one", "two")]
    for table in ("task_state_store", "task_instance"):
        sql(f"DELETE FROM {table} WHERE dag_id=:dag AND task_id='deleted'")
    sql("UPDATE task_instance SET state='failed' WHERE dag_id=:dag")
    sql(
        """INSERT INTO connection (conn_id, conn_type, extra, is_encrypted, is_extra_encrypted)
        VALUES (:id, 'distjob_local', :extra, 0, 0)""",
        id=local_site.conn_id,
        extra=json.dumps(local_site.connection["extra"]),
    )
    monkeypatch.delenv(f"AIRFLOW_CONN_{local_site.conn_id.upper()}")
    assert answer_of(stop_process.request(refs[:2])) == {ref.name for ref in refs[:2]}
    assert_live(local_site, {"two"})
    (first,) = stop_processes()
    stop_process.close_if_old()
    assert answer_of(stop_process.request(refs[2:])) == {refs[2].name}
    assert_live(local_site, set())
    assert stop_processes() == [first]


def test_its_process_is_replaced_if_it_dies_or_is_stuck_and_ended_when_old(stop_process, monkeypatch):
    attempt = stop_process.request([])
    stop_processes()[0].kill()
    assert answer_of(attempt) == set()
    with monkeypatch.context() as patch:
        patch.setattr(f"{STOP_MODULE}._STUCK_SECONDS", 0)
        assert (stop_process.request([]).poll(), stop_processes()) == ((), [])
    stop_process.request([])
    assert len(stop_processes()) == 1
    monkeypatch.setattr(f"{STOP_MODULE}._MAX_AGE_SECONDS", 0)
    stop_process.close_if_old()
    assert stop_processes() == []


def test_its_process_ends_when_its_service_has_gone(database, tmp_path):
    (folder := tmp_path / "requests").mkdir()
    subprocess.run([sys.executable, "-m", STOP_MODULE, folder, "0"], timeout=120, check=True)
    assert not folder.exists()


def test_a_stop_that_hangs_is_not_repeated_and_holds_up_no_other(local_site, leave_behind, sweeper, sql, monkeypatch):
    leave_behind("first", "second")
    monkeypatch.setattr("airflow_provider_distjob._airflow.orphans.stop_orphan", mock.AsyncMock())
    sweeper.hangs = True
    for now, task_id in ((0, "first"), (100, "second")):
        sql("UPDATE task_instance SET state='failed' WHERE dag_id=:dag AND task_id=:task", task=task_id)
        for later in (0, GRACE, 50):
            sweeper.sweep(now + later)
    assert [ref.owner.task_id for ref in sweeper.attempts] == ["first", "second"]


def test_it_stops_a_job_whose_record_was_deleted_and_then_replaced(local_site, leave_behind, sweeper, sql):
    leave_behind("old", "new")
    sweeper.sweep(0)
    newer = "(SELECT value FROM task_state_store WHERE task_id='new')"
    sql(f"UPDATE task_state_store SET value={newer}, updated_at='2030-01-01 00:00:00' WHERE task_id='old'")
    for now in (10, 10 + GRACE):
        sweeper.sweep(now)
    assert_live(local_site, {"new"})


def test_a_failed_query_does_not_make_it_forget_a_deleted_run(local_site, leave_behind, sweeper, sql):
    from airflow_provider_distjob._airflow import database

    leave_behind("job")
    sweeper.sweep(0)
    sql("DELETE FROM dag_run WHERE dag_id=:dag")
    with mock.patch.object(database, "find_owning_task", side_effect=ConnectionError), pytest.raises(ConnectionError):
        sweeper.sweep(10)
    for now in (20, 20 + GRACE):
        sweeper.sweep(now)
    assert_live(local_site, set())


def test_it_stops_a_job_whose_first_try_is_no_longer_in_the_database(local_site, leave_behind, sweeper, sql):
    leave_behind("job")
    first_try = local_site.hook.find("job").owner.try_id
    sql("UPDATE task_state_store SET value=replace(value, :old, :new)", old=first_try, new=str(uuid.uuid4()))
    sql("UPDATE task_instance SET state='failed' WHERE dag_id=:dag")
    for now in (0, GRACE):
        sweeper.sweep(now)
    assert_live(local_site, set())


@pytest.mark.parametrize("new_connection", [False, True], ids=["the same connection", "another connection"])
def test_a_job_that_was_out_of_reach_at_a_clear_is_stopped_later(
    local_site, run, sweeper, sql, monkeypatch, new_connection
):
    variable, watch_request = f"AIRFLOW_CONN_{local_site.conn_id.upper()}", TaskRunner._watch_request

    def lose_the_worker_and_the_connection(runner, record):
        watch_request(runner, record)
        patch.delenv(variable, raising=False)
        raise RuntimeError("as if killed")

    def cleared_before_each_try(context):
        return ClearMark(trace=str(context["ti"].id), clears_of_run=context["ti"].try_number)

    monkeypatch.setenv("AIRFLOW_CONN_SECOND", json.dumps(local_site.connection))
    monkeypatch.setattr("airflow_provider_distjob.lifecycle.connections.LOOKUP_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr("airflow_provider_distjob.operators.base.clear_mark_of", cleared_before_each_try)
        patch.setattr(JobOperator, "_stop_if_abandoned", mock.AsyncMock())
        patch.setattr(TaskRunner, "_watch_request", lose_the_worker_and_the_connection)
        conn_id = f"{{{{ 'second' if ti.try_number > 1 and {new_connection} else '{local_site.conn_id}' }}}}"
        local_site.task(command="sleep 600", conn_id=conn_id, retries=1)
        outcome = run()
    sql("UPDATE task_instance SET state='up_for_retry' WHERE dag_id=:dag AND :waits", waits=new_connection)
    sql("UPDATE task_instance SET context_carrier=NULL WHERE dag_id=:dag")
    eventually(lambda: len(local_site.live_jobs()) == 1 + new_connection, "the jobs run")
    for now in (0, GRACE, 100):
        sweeper.sweep(now)
    left = {outcome.xcom("job_ref")["name"]} if new_connection else set()
    eventually(lambda: local_site.live_jobs() == left, "the first job ends", timeout=10)
    assert (len(outcome.logged("cannot be stopped from here")), len(sweeper.attempts)) == (new_connection, 1)


def test_it_takes_up_the_records_of_the_first_release(local_site, leave_behind, sweeper, sql):
    from airflow_provider_distjob._airflow import database

    leave_behind("job")
    record = json.loads(sql("SELECT value FROM task_state_store")[0].value)
    del record["phase"], record["clear_mark"]
    sql("UPDATE task_state_store SET value=:value, expires_at=NULL", value=json.dumps(record))
    sql("UPDATE task_instance SET state='failed' WHERE dag_id=:dag")
    database.open_first_release_records()
    sweeper.sweep(0)
    sweeper.sweep(GRACE)
    database.open_first_release_records()
    assert_live(local_site, set())
    assert database.open_rows() == []


def test_a_job_out_of_reach_is_named_tried_less_and_less_and_given_up(
    local_site, leave_behind, sweeper, sql, monkeypatch, caplog
):
    leave_behind("job")
    sql("UPDATE task_instance SET state='failed' WHERE dag_id=:dag")
    monkeypatch.delenv(f"AIRFLOW_CONN_{local_site.conn_id.upper()}")
    monkeypatch.setattr("airflow_provider_distjob.lifecycle.connections.LOOKUP_SECONDS", 0)
    for now in [*range(0, 600, 10), 100_000, 200_000, 300_000]:
        sweeper.sweep(now)
    assert (live(local_site), 5 < len(sweeper.attempts) < 15) == ({"job"}, True)
    assert "is left as it is for now" in caplog.text
    assert caplog.text.count("could not be stopped for a day") == 1


def test_a_sweep_does_no_more_work_after_many_tasks_have_ended(leave_behind, sweeper, sql):
    from airflow import settings

    def steps_of_a_sweep():
        """SQLite counts the instructions that it runs."""
        steps = []

        def count(connection, *_):
            connection.connection.set_progress_handler(lambda: steps.append(None), 1)

        event.listen(settings.engine, "before_cursor_execute", count)
        sweeper.sweep(0)
        event.remove(settings.engine, "before_cursor_execute", count)
        settings.engine.dispose()
        return len(steps)

    leave_behind("job")
    sweeper.sweep(0)
    before = steps_of_a_sweep()
    sql(
        """WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 5000)
        INSERT INTO task_state_store (dag_run_id, dag_id, run_id, task_id, key, value, updated_at)
        SELECT dag_run_id, dag_id, run_id, 'ended' || n, key, value, updated_at FROM task_state_store, numbers"""
    )
    assert 0 < steps_of_a_sweep() < 2 * before


@pytest.mark.parametrize(("setting", "said"), [("True", ""), ("False", "is off"), ("Flase", "'Flase', which counts")])
def test_one_setting_turns_it_off_and_the_log_says_so(database, monkeypatch, setting, said):
    from airflow_provider_distjob.ui.plugin import DistJobPlugin

    monkeypatch.setenv("AIRFLOW__DISTJOB__STOP_ORPHANS", setting)
    monkeypatch.setattr(threading.Thread, "start", start := mock.Mock())
    monkeypatch.setattr("airflow_provider_distjob._airflow.sweeper.log", log := mock.Mock())
    DistJobPlugin.listeners[0].on_starting(SimpleNamespace(job_type="SchedulerJob"))
    DistJobPlugin.listeners[0].on_starting(object())
    assert (start.call_count, log.warning.call_count) == ((0, 1) if said else (1, 0))
    assert said in str(log.warning.call_args)
