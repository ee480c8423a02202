import asyncio
import types
from unittest import mock

import pytest

from airflow_provider_distjob._airflow import start_pacing


def test_triggers_that_arrive_together_start_in_turn_and_a_later_one_at_once(monkeypatch):
    monkeypatch.setattr(start_pacing, "_next_start", 0.0)
    monkeypatch.setattr(start_pacing, "time", types.SimpleNamespace(monotonic=iter([5, 5, 5, 6]).__next__))
    monkeypatch.setattr(asyncio, "sleep", sleep := mock.AsyncMock())
    for _ in range(4):
        asyncio.run(start_pacing.until_turn_to_start())
    assert [call.args[0] for call in sleep.await_args_list] == pytest.approx([0.001, 0.002])
