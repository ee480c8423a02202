"""Each load at ten times its usual size, beside itself at that size: `ours` is the large one and `peer` the small."""

import asyncio
import contextlib
import fcntl
import socket
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.api_server import api_server, ref_of
from benchmarks.triggerer import triggerer

_STALLS = ("stall", "own_stall")


def rows(name, small, large, **units):
    return {f"{name}_{key}": {"ours": large[key], "peer": small[key], "unit": unit} for key, unit in units.items()}


async def waiting():
    """10,000 queued jobs on a real API server: as their triggers start, as they wait, and as that server restarts."""
    found = []
    async with api_server() as server:
        for made, count in ((0, 1000), (1000, 10_000)):
            await server.add(range(made, count), running=False)
            async with triggerer(server.env) as process:
                await process.ask("note_stalls")
                await process.ask("start", "ours", [ref_of(number).to_dict() for number in range(count)], [])
                start = await process.ask("measure", 0)
                steady = await process.ask("measure", 30)
                await server.restart()
                outage = await process.ask("measure", 30)
                # A trigger that has outlived the restart must still see its job end.
                await server.start(count - 1)
                await server.finish(count - 1)
                await asyncio.wait_for(process.ask("fired", len(found) + 1), 120)
                others = {"start": start, "outage": outage}.items()
                found.append({**steady, **{f"{when}_{key}": one[key] for when, one in others for key in _STALLS}})
    stalls = {f"{when}{key}": "s" for when in ("", "start_", "outage_") for key in _STALLS}
    return rows("waiting", *found, **stalls, cpu="s", megabytes="MB")


async def turnover():
    """10,000 queued jobs whose triggers are all replaced six times, while other code makes cyclic garbage."""
    found = []
    async with api_server() as server:
        for made, count in ((0, 1000), (1000, 10_000)):
            await server.add(range(made, count), running=False)
            refs = [ref_of(number).to_dict() for number in range(count)]
            async with triggerer(server.env) as process:
                await process.ask("make_garbage")
                await process.ask("start", "ours", refs, [])
                await process.ask("note_stalls")
                peaks = []
                for _ in range(6):
                    await process.ask("replace", refs)
                    figures = await process.ask("measure", 1, True)
                    peaks.append(figures["megabytes"])
                found.append({**figures, "halfway_megabytes": peaks[2]})
    return rows("turnover", *found, stall="s", long_stalls="stalls", halfway_megabytes="MB", megabytes="MB")


async def live_logs():
    """200 local jobs whose two ranks each print 5 lines a second. This process writes their folders."""
    from airflow_provider_distjob.backends.local.root_folder import RootFolder
    from airflow_provider_distjob.runtime.protocol.job_folder import write_json
    from airflow_provider_distjob.spec import JobRef

    async def at(count, home, files):
        refs, logs = [], []
        for number in range(count):
            folder = home.job(f"job-{number}")
            folder.path.mkdir(parents=True)
            fcntl.flock(files.enter_context(folder.lock.open("w")), fcntl.LOCK_EX)
            replicas = [{"name": f"worker-{rank}", "ranks": [rank], "has_output": True} for rank in (0, 1)]
            write_json(folder.status, {"state": "running", "replicas": replicas})
            logs += [files.enter_context(folder.log(one["name"]).open("wb", 0)) for one in replicas]
            place = {"host": socket.gethostname(), "root": str(home.root)}
            refs.append(JobRef(name=folder.path.name, backend="local", nonce="00", location=place).to_dict())
        async with triggerer() as process:
            await process.ask("note_stalls")
            await process.ask("start", "ours", refs, None)
            start = await process.ask("measure", 0)
            measuring = asyncio.ensure_future(process.ask("measure", 30))
            written = 0
            while not measuring.done():
                written += len(logs)
                for log in logs:
                    log.write(b"step 1234: loss 0.1234, learning rate 0.001\n")
                await asyncio.sleep(0.2)
            assert (await process.ask("measure", 8))["lines"] == written
            return {**measuring.result(), **{f"start_{key}": start[key] for key in _STALLS}}

    found = []
    for count in (20, 200):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as files:
            found.append(await at(count, RootFolder(Path(folder)), files))
    stalls = {f"{when}{key}": "s" for when in ("", "start_") for key in _STALLS}
    return rows("live_logs", *found, **stalls, cpu="s", megabytes="MB")


def _peak_of_a_jobs_own_processes(ref):
    """Its supervisor and its node, through which its output passes."""
    from tests.support.sites import LocalSite

    site, peak = LocalSite(Path(ref.location["root"])), 0
    while processes := [one for one, name in site.processes().items() if name == ref.name]:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in processes if "python" in one.name()))
        time.sleep(0.2)
    return peak / 2**20


async def printing():
    """A real local job that prints 1 GB in lines of 1 KB; and one that prints one line of 100 MB."""
    from airflow_provider_distjob.hooks import DistJobHook

    async def followed(command, fewest_lines):
        ref = await asyncio.to_thread(DistJobHook().submit, {"kind": "pytorch", "command": command})
        job_memory = asyncio.create_task(asyncio.to_thread(_peak_of_a_jobs_own_processes, ref))
        async with triggerer() as process:
            await process.ask("note_stalls")
            began = time.time()
            await process.ask("start", "ours", [ref.to_dict()], None)
            (ended,) = (await process.ask("fired", 1)).values()
            figures = await process.ask("measure", 0)
            assert figures["lines"] >= fewest_lines
            return {**figures, "time": ended - began, "job_megabytes": await job_memory}

    lines = [await followed(f"yes {'x' * 999} | head -c {size}; sleep 1", size // 1000) for size in (10**8, 10**9)]
    line = [await followed(f"head -c {size} /dev/zero | tr '\\0' x; sleep 1", size // 2**15) for size in (10**7, 10**8)]
    units = {"time": "s", "stall": "s", "megabytes": "MB", "job_megabytes": "MB"}
    return {**rows("gigabyte", *lines, **units), **rows("long_line", *line, **units)}


def computing():
    """Rendering 1,000 nodes for Kubernetes, and counting what fits on 5,000."""
    from airflow_provider_distjob.backends.kubernetes.capacity import read
    from airflow_provider_distjob.spec.size import WorkerResources
    from tests.support.rendering import render_job

    def render(nodes):
        render_job({"kind": "tensorflow", "image": "a", "command": "true", "worker_count": nodes})

    def size(nodes):
        """With 30 pods on each, listed from memory."""
        status = {"allocatable": {"cpu": "64", "memory": "512Gi", "pods": "110"}}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        containers = [{"resources": {"requests": {"cpu": "500m", "memory": "1Gi"}}}]
        items = {
            "nodes": ({"metadata": {"name": str(n)}, "status": status} for n in range(nodes)),
            "pods": ({"spec": {"nodeName": str(n // 30), "containers": containers}} for n in range(30 * nodes)),
        }

        async def listed(resource, namespace, **query):
            for item in items.get(resource.name, ()):
                yield item

        found = asyncio.run(read(SimpleNamespace(items=listed), "default", WorkerResources(cpus=1, memory=2**30)))
        assert found.workers == 49 * nodes

    def timed(action, *arguments):
        action(*arguments)
        began = time.perf_counter()
        action(*arguments)
        return {"time": time.perf_counter() - began}

    return {
        **rows("render", timed(render, 100), timed(render, 1000), time="s"),
        **rows("sizing", timed(size, 500), timed(size, 5000), time="s"),
    }
