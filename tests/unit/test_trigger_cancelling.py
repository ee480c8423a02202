"""A trigger under a triggerer's way of cancelling: again and again, until it has ended."""

import asyncio
import contextlib
import time
from unittest import mock

import pytest

from airflow_provider_distjob._airflow import start_pacing
from airflow_provider_distjob.lifecycle.submission import interruption
from airflow_provider_distjob.spec import JobRef
from airflow_provider_distjob.triggers import JobTrigger
from airflow_provider_distjob.triggers import job as job_module

BY_A_PERSON = "a person's action"


def stop_from_the_ui(logging_seconds=0):
    job, task = JobRef(name="job", backend="local", nonce="00"), {"dag_id": "a", "task_id": "b", "run_id": "c"}
    trigger = JobTrigger(job.to_dict(), owns_job=True, task=task)

    async def as_in_a_triggerer():
        try:
            await anext(trigger.run())
        except asyncio.CancelledError as error:
            if error.args == (BY_A_PERSON,):
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.sleep(logging_seconds)
                    await asyncio.wait_for(trigger.on_kill(), 30)
        finally:
            await trigger.cleanup()

    async def main():
        running = asyncio.create_task(as_in_a_triggerer())
        while not (await asyncio.wait([running], timeout=0.02))[0]:
            running.cancel(BY_A_PERSON)

    asyncio.run(main())


@pytest.fixture(autouse=True)
def slow_to_unwind(monkeypatch):
    async def follow(*arguments):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            raise asyncio.CancelledError

    monkeypatch.setattr(job_module, "follow", follow)


@pytest.mark.parametrize("logging_seconds", [0, 1])
def test_a_stop_that_takes_a_while_is_carried_out_even_if_on_kill_is_not_reached(monkeypatch, logging_seconds):
    stopped = []

    async def stop(ref, task, services):
        await asyncio.sleep(0.2)
        stopped.append(ref.name)

    monkeypatch.setattr(interruption, "stop_for_killed_trigger", stop)
    stop_from_the_ui(logging_seconds)
    assert stopped == ["job"]


def test_a_trigger_that_still_waits_for_its_turn_to_start_stops_its_job(monkeypatch):
    monkeypatch.setattr(start_pacing, "_next_start", time.monotonic() + 60)
    monkeypatch.setattr(job_module, "follow", follow := mock.AsyncMock())
    monkeypatch.setattr(interruption, "stop_for_killed_trigger", stop := mock.AsyncMock())
    stop_from_the_ui()
    follow.assert_not_called()
    stop.assert_awaited_once()


def test_a_stop_that_never_gets_through_is_given_up_with_a_warning(monkeypatch):
    monkeypatch.setattr(job_module, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(interruption, "stop_for_killed_trigger", lambda *arguments: asyncio.Event().wait())
    monkeypatch.setattr(JobTrigger, "log", log := mock.Mock())
    stop_from_the_ui()
    assert "could not be stopped and may still run" in log.warning.call_args.args[0]
