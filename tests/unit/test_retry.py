import asyncio
from unittest import mock

from airflow_provider_distjob.backends.retry import Backoff, LoadAwareBackoff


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
