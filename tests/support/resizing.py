"""A small elastic job, and requests to resize it that need no DAG."""

import asyncio
import contextlib

from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.resize.jobs import JobResizeRequest, scale
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.spec import JobState
from tests.support.services import SERVICES
from tests.support.sites import script
from tests.support.waiting import eventually

_RUNS_UNTIL_TOLD = """
    import os, pathlib, time
    from airflow_provider_distjob import runtime
    board = pathlib.Path(os.environ["BOARD"])
    if runtime.is_master():
        with open(board / "starts", "a") as starts:
            print(runtime.world_size(), file=starts)
    while not (board / "finish").exists():
        time.sleep(0.1)
    runtime.set_result(runtime.world_size())
"""


class Elastic:
    def __init__(self, site, workers=2, **options):
        self.site = site
        self.board, inside = site.shared_folder()
        self.options = {"command": script(_RUNS_UNTIL_TOLD), "max_workers": 4, "envs": {"BOARD": inside}, **options}
        self.workers = workers

    def submit(self):
        self.ref = self.site.hook.submit(self.site.described(worker_count=self.workers, **self.options))
        eventually(lambda: self.site.hook.status(self.ref).state is JobState.RUNNING, "the job runs")
        return self

    def starts(self):
        """The world's size each time that rank 0 started."""
        path = self.board / "starts"
        return [int(word) for word in path.read_text().split()] if path.exists() else []

    def tell_to_finish(self):
        (self.board / "finish").touch()

    def finish(self):
        self.tell_to_finish()
        return self.site.hook.wait(self.ref)


def order(ref, asker="a task", seconds=90, **change):
    return JobResizeRequest(target=WatchRequest(job=ref), asker=asker, attempt="1", seconds=seconds, **change)


def together(*orders):
    async def race():
        return await asyncio.gather(*(scale(one, SERVICES) for one in orders))

    return asyncio.run(asyncio.wait_for(race(), 200))


def resize(ref, *asker, **change):
    return together(order(ref, *asker, **change))[0]


def workers_that_fit(site, worker):
    async def ask():
        async with open_backend(site.conn_id, SERVICES) as backend:
            spec = resolve(site.described(command="true", **worker))
            return (await backend.capacity(backend.worker_resources(spec))).workers

    return asyncio.run(ask())


def the_only_job(site):
    def look():
        with contextlib.suppress(InvalidJobError):
            return next((site.hook.find(name) for name in site.live_jobs()), None)

    return eventually(look, "a job starts")
