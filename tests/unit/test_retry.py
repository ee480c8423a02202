import asyncio
import random
import types
from unittest import mock

import pytest

from airflow_provider_distjob.backends import retry as retry_module
from airflow_provider_distjob.backends.retry import Backoff, LoadAwareBackoff, retry


def test_a_crowd_spreads_its_tries_and_holds_up_nobody_else(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))

    async def fail_together(*kinds):
        log = mock.Mock()
        await asyncio.gather(*(kind(log, "look").wait(OSError()) for kind in kinds))

    asyncio.run(fail_together(*[LoadAwareBackoff] * 4000, Backoff))
    assert sum(pause < 1 for pause in pauses) <= 800
    assert pauses[-1] <= 0.5
    asyncio.run(fail_together(LoadAwareBackoff))
    assert pauses[-1] <= 0.5


@pytest.mark.parametrize(("error", "expected"), [(OSError, [0.25, 0.5, 1, 2, 4, 8, 15, 15]), (ValueError, [])])
def test_waits_double_up_to_a_limit_until_the_time_is_up(monkeypatch, error, expected):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    monkeypatch.setattr(random, "uniform", max)
    monkeypatch.setattr(retry_module, "time", types.SimpleNamespace(monotonic=lambda: sum(pauses)))
    with pytest.raises(error):
        asyncio.run(retry(mock.AsyncMock(side_effect=error), OSError, 40, Backoff()))
    assert pauses == expected
