"""Pins the internals of Airflow that _airflow/ relies on, so that an upgrade which changes one fails here."""

import asyncio
import json
import subprocess
import sys
from unittest import mock

import pytest

from airflow_provider_distjob._airflow import event_gate, sdk
from airflow_provider_distjob._airflow.plugin_hooks import ConnectionTestMiddleware, KeepRecordsMiddleware
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.triggers import JobTrigger
from airflow_provider_distjob.triggers import job as job_module

LOGS_TO_AN_UNREAD_SOCKET = """
import socket, structlog
from airflow.sdk.execution_time.supervisor import _configure_logs_over_json_channel
from airflow_provider_distjob._airflow.log_channel import _backlog

ours, supervisors = socket.socketpair()
_configure_logs_over_json_channel(ours.detach())
structlog.get_logger().warning("x" * 5000)
assert _backlog() >= 5000
supervisors.recv(100_000)
assert _backlog() == 0
"""


@pytest.fixture
def trigger(monkeypatch):
    """A trigger that notes where it thinks it runs, and then fails."""

    async def follow(request, services, progress_store):
        raise LookupError({"triggerer": services.in_triggerer, "test command": sdk.in_test_command()})

    monkeypatch.setattr(job_module, "follow", follow)
    monkeypatch.setattr(event_gate, "api_server", mock.Mock())
    monkeypatch.setattr(sdk, "_triggerer_id", None)
    return JobTrigger(JobRef(name="job", backend="local", nonce="00").to_dict())


def test_a_trigger_knows_when_a_triggerer_runs_it(trigger):
    from airflow.executors.workloads import RunTrigger
    from airflow.jobs.triggerer_job_runner import TriggerRunner
    from airflow.models.trigger import Trigger

    async def run_in_triggerer():
        row, runner = Trigger.from_object(trigger), TriggerRunner()
        runner.job_id = None
        runner.to_create.append(
            RunTrigger(id=1, ti=None, classpath=row.classpath, encrypted_kwargs=row.encrypted_kwargs)
        )
        await runner.create_triggers()
        await runner.triggers[1]["task"]

    with pytest.raises(LookupError) as seen:
        asyncio.run(run_in_triggerer())
    assert seen.value.args[0] == {"triggerer": True, "test command": False}


def test_a_trigger_knows_when_a_test_command_runs_it(trigger, monkeypatch):
    from airflow.sdk.execution_time.supervisor import InProcessTestSupervisor

    monkeypatch.setattr(InProcessTestSupervisor, "_api_client", mock.Mock())
    with pytest.raises(LookupError) as seen:
        InProcessTestSupervisor.run_trigger_in_process(trigger=trigger, ti=mock.Mock())
    assert seen.value.args[0] == {"triggerer": False, "test command": True}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a socket's backlog")
def test_the_backlog_of_the_triggerers_log_socket_can_be_read():
    from airflow.jobs.triggerer_job_runner import TriggerRunnerSupervisor
    from airflow.sdk.execution_time.supervisor import WatchedSubprocess

    assert issubclass(TriggerRunnerSupervisor, WatchedSubprocess), "the triggerer no longer logs as a task does"
    subprocess.run([sys.executable, "-c", LOGS_TO_AN_UNREAD_SOCKET], check=True)


def test_airflow_still_takes_port_0_for_another_endpoint_than_no_port():
    from airflow.api_fastapi.core_api.routes.public.connections import _same_endpoint

    assert _same_endpoint(None, None)
    assert not _same_endpoint(0, None), (
        "Airflow is fixed: remove ConnectionTestMiddleware once this is the oldest version"
    )


@pytest.mark.parametrize(
    ("path", "conn_type", "port", "expected"),
    [
        ("/airflow/api/v2/connections/test", "distjob_ray", 0, None),
        ("/api/v2/connections/test", "distjob_ray", 8265, 8265),
        ("/api/v2/connections/test", "postgres", 0, 0),
        ("/api/v2/connections", "distjob_ray", 0, 0),
    ],
)
def test_port_0_is_removed_only_from_tests_of_our_connections(path, conn_type, port, expected):
    async def app(scope, receive, send):
        assert json.loads((await receive())["body"]) == {"conn_type": conn_type, "port": expected}

    receive = mock.AsyncMock(return_value={"body": json.dumps({"conn_type": conn_type, "port": port}).encode()})
    asyncio.run(ConnectionTestMiddleware(app)({"path": path}, receive, None))


@pytest.mark.parametrize(("path", "left"), [("/api/v2/dags/d/clearTaskInstances", ["distjob"]), ("/api/v2/other", [])])
def test_a_clear_deletes_a_tasks_state_except_its_record(path, left):
    from airflow.models.task_state_store import TaskStateStoreModel
    from sqlalchemy import create_engine, delete, text
    from sqlalchemy.orm import Session

    table = TaskStateStoreModel.__tablename__

    async def app(scope, receive, send):
        session.execute(delete(TaskStateStoreModel))

    with Session(create_engine("sqlite://")) as session:
        session.execute(text(f"CREATE TABLE {table} AS SELECT 'distjob' AS key UNION SELECT 'other'"))
        asyncio.run(KeepRecordsMiddleware(app)({"method": "POST", "path": path}, None, None))
        assert session.scalars(text(f"SELECT key FROM {table}")).all() == left


def test_the_sweeper_knows_the_job_types_of_the_scheduler_and_the_triggerer():
    from airflow.jobs.scheduler_job_runner import SchedulerJobRunner
    from airflow.jobs.triggerer_job_runner import TriggererJobRunner

    from airflow_provider_distjob._airflow.sweeper import GRACE_SECONDS

    assert GRACE_SECONDS.keys() == {SchedulerJobRunner.job_type, TriggererJobRunner.job_type}


def test_the_commands_can_ask_for_connections_from_the_metadata_database(monkeypatch):
    from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

    from airflow_provider_distjob._airflow import orphans

    def backends():
        return [type(backend).__name__ for backend in ensure_secrets_backend_loaded()]

    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "")
    assert "MetastoreBackend" not in backends()
    orphans.use_metadata_database()
    assert "MetastoreBackend" in backends()


def test_errors_that_are_not_retried_keep_their_public_names():
    from airflow.sdk.exceptions import AirflowFailException

    from airflow_provider_distjob import exceptions
    from airflow_provider_distjob._airflow.non_retryable import NonRetryableInvalidJobError, NonRetryableScaleError

    for variant, name in [(NonRetryableInvalidJobError, "InvalidJobError"), (NonRetryableScaleError, "ScaleError")]:
        assert {getattr(exceptions, name), exceptions.InvalidJobError, AirflowFailException} < set(variant.__mro__)
        assert (variant.__module__, variant.__qualname__) == (exceptions.__name__, name)
