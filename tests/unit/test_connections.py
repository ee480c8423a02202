import asyncio
import types
from unittest import mock

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.connections import OPENED_AT_ONCE, OpenBackends


async def open_and_close(conn_id, create_backend):
    async with OpenBackends(types.SimpleNamespace(in_triggerer=True, create_backend=create_backend)) as backends:
        backend = await backends.open(conn_id, existed=True)
        assert await backends.open(conn_id) is backend
    backend.aclose.assert_awaited_once()


def test_a_triggerer_creates_only_a_few_backends_at_once():
    async def main():
        begun, may_finish = [], asyncio.Event()

        async def create_backend(conn_id):
            begun.append(conn_id)
            await may_finish.wait()
            return mock.Mock(aclose=mock.AsyncMock())

        opening = asyncio.gather(*(open_and_close("a", create_backend) for _ in range(2 * OPENED_AT_ONCE)))
        await asyncio.sleep(0)
        assert len(begun) == OPENED_AT_ONCE
        may_finish.set()
        await opening

    asyncio.run(main())
    asyncio.run(main())  # A semaphore works in only one event loop.


def test_triggers_that_wait_for_a_missing_connection_hold_up_no_other():
    asked = []

    async def create_backend(conn_id):
        asked.append(conn_id)
        if conn_id == "missing":
            raise InvalidJobError("No such connection.")
        return mock.Mock(aclose=mock.AsyncMock())

    async def main():
        conn_ids = ["missing"] * OPENED_AT_ONCE + ["there"]
        tasks = [asyncio.create_task(open_and_close(conn_id, create_backend)) for conn_id in conn_ids]
        await asyncio.sleep(0)
        assert asked == conn_ids
        await tasks[-1]

    asyncio.run(main())
