"""What it costs to wait for 1,000 running jobs on Kubernetes, and how soon their ends are seen."""

import asyncio
import statistics
import time

from benchmarks.api_server import api_server, ref_of
from benchmarks.triggerer import triggerer

JOBS, ENDING, SECONDS = 1000, 200, 60


async def watching():
    async with api_server() as server:
        await server.add(range(JOBS + ENDING))
        ours = await _one_side(server, "ours", range(JOBS))
        peer = await _one_side(server, "peer", range(ENDING, JOBS + ENDING))
    units = {"watch_requests": "requests/min", "watch_cpu": "s/min", "watch_delay": "s"}
    return {name: {"ours": ours[at], "peer": peer[at], "unit": unit} for at, (name, unit) in enumerate(units.items())}


async def _one_side(server, side, numbers):
    async with triggerer(server.env) as process:
        await process.ask("start", side, [ref_of(number).to_dict() for number in numbers], [])
        before = await server.reads()
        cpu = (await process.ask("measure", SECONDS))["cpu"]
        requests, ended = await server.reads() - before, {}
        for number in numbers[:ENDING]:
            ended[ref_of(number).name] = time.time()
            await server.finish(number)
            await asyncio.sleep(0.08)
        fired = await process.ask("fired", ENDING)
    return requests, cpu, statistics.quantiles([fired[name] - at for name, at in ended.items()], n=100)[98]
