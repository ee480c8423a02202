"""Runs each benchmark beside its peer, prints a table and writes build/bench.json."""

import asyncio
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""

TIME_IMPORT = """
import time
from airflow.sdk import DAG, BaseOperator
start = time.perf_counter()
import {module}
print(time.perf_counter() - start)
"""


def medians(ours, peer, rounds=ROUNDS):
    """Taken in turns, after one round that warms the caches."""
    pairs = [(ours(), peer()) for _ in range(rounds + 1)][1:]
    return {side: statistics.median(pair[index] for pair in pairs) for index, side in enumerate(["ours", "peer"])}


def importing(folder):
    def cost(module):
        command = [sys.executable, "-c", TIME_IMPORT.format(module=module)]
        return lambda: float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])

    peer = "airflow.providers.cncf.kubernetes.operators.job"
    return medians(cost("airflow_provider_distjob.operators"), cost(peer))


def launching(folder):
    from airflow_provider_distjob.hooks import DistJobHook

    script = folder / "all_reduce.py"
    script.write_text(ALL_REDUCE)
    hook = DistJobHook()

    def ours():
        start = time.perf_counter()
        hook.wait(hook.submit({"kind": "pytorch", "command": ["python", str(script)], "worker_count": 2}))
        return time.perf_counter() - start

    def peer():
        # One torchrun for both ranks, which is faster than one for each node.
        flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=19517"]
        command = [sys.executable, "-m", "torch.distributed.run", *flags, str(script)]
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK})
        return time.perf_counter() - start

    return medians(ours, peer)


def resizing(folder):
    """The longest gap between two steps, against the time from a submit on 3 nodes to the first step."""
    from airflow_provider_distjob.hooks import DistJobHook

    steps, hook = folder / "steps", DistJobHook()
    job = {"kind": "pytorch", "command": ["python", Path(__file__).with_name("steps.py"), steps], "max_workers": 3}

    def times_at(size):
        while not (times := [float(at) for n, at in map(str.split, steps.read_text().splitlines()) if n == str(size)]):
            time.sleep(0.2)
        return times

    def pause(workers):
        steps.write_text("")
        began, ref = time.time(), hook.submit({**job, "worker_count": workers})
        try:
            if workers == 3:
                return times_at(3)[0] - began
            times_at(2)
            hook.scale(ref, by=1)
            return times_at(3)[0] - times_at(2)[-1]
        finally:
            hook.cancel(ref)

    return medians(lambda: pause(2), lambda: pause(3))


def pooling(*arguments, script="pools.py"):
    """On a private Ray, as a job."""
    from airflow_provider_distjob.hooks import DistJobHook

    here, hook = Path(__file__).parent, DistJobHook()
    job = {"kind": "ray", "cpu": 2, "command": ["python", here / script, *arguments], "envs": {"PYTHONPATH": here}}
    return hook.wait(hook.submit(job))


def setting_up(name, unit, *arguments):
    def measure(folder):
        figures = getattr(importlib.import_module("benchmarks.node_setup"), name)(folder, *arguments)
        return {name: {**figures, "unit": unit}}

    return measure


LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
BENCHMARKS = {
    "import": lambda folder: {"import": {**importing(folder), "unit": "s"}},
    "launch": lambda folder: {"launch": {**launching(folder), "unit": "s"}},
    "resize_pause": lambda folder: {"resize_pause": {**resizing(folder), "unit": "s"}},
    **{
        name: lambda folder, name=name: getattr(importlib.import_module("benchmarks.elastic"), name)(folder)
        for name in ("live_pauses", "elastic_step", "goodput")
    },
    "warm_requirements": setting_up("warm_requirements", "s", medians),
    "checkpoint_upload": setting_up("checkpoint_upload", "s", medians),
    "pools": lambda _: {name: pooling(name) for name in ("pool_noop", "pool_small", "pool_skewed")},
    "pool_parquet": lambda _: {"pool_parquet": pooling(script="pool_parquet.py")},
    "watch": lambda _: asyncio.run(importlib.import_module("benchmarks.watching").watching()),
}
GROWTH = {
    "pool_parquet_memory": lambda _: {
        "pool_parquet_memory": {
            "ours": pooling("memory", 10_000_000, script="pool_parquet.py"),
            "peer": pooling("memory", 1_000_000, script="pool_parquet.py"),
            "unit": "MB",
        }
    },
    "pool_memory": lambda _: {"pool_memory": {"ours": pooling(1_000_000), "peer": pooling(100_000), "unit": "MB"}},
    **{
        name: lambda _, name=name: asyncio.run(getattr(importlib.import_module("benchmarks.growth"), name)())
        for name in ("waiting", "turnover", "live_logs", "printing")
    },
    "checkpoint_memory": setting_up("checkpoint_memory", "MB"),
    "computing": lambda _: importlib.import_module("benchmarks.growth").computing(),
    "limits": lambda _: importlib.import_module("benchmarks.limits").refusing(),
    "mapping": lambda _: importlib.import_module("benchmarks.whole_airflow").mapping(),
    "loud": lambda _: importlib.import_module("benchmarks.whole_airflow").beside_a_loud_job(),
}


def main(names):
    """With no name, those that have a peer; with `growth`, the loads."""
    if not {*names} <= {"growth", *BENCHMARKS, *GROWTH} or ("growth" in names and len(names) > 1):
        sys.exit(f"Name any of {', '.join(BENCHMARKS)}; or growth; or any of its parts: {', '.join(GROWTH)}.")
    results, is_growth = {}, bool(names) and set(names) <= {"growth", *GROWTH}
    Path("build").mkdir(exist_ok=True)
    saved = Path("build/growth.json" if is_growth else "build/bench.json")
    earlier = json.loads(saved.read_text()) if saved.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update(AIRFLOW_HOME=folder, AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING")
        for name in GROWTH if names == ["growth"] else names or BENCHMARKS:
            results.update({**BENCHMARKS, **GROWTH}[name](Path(folder)))
            saved.write_text(json.dumps({**earlier, **results}, indent=2) + "\n")
    heads = ("tenfold", "usual", "times as much") if is_growth else ("ours", "peer", "times better")
    print(f"{'':28}{heads[0]:>12}{heads[1]:>12}{'':14}{heads[2]:>13}")
    for name, row in results.items():
        above, below = (row["ours"], row["peer"])[:: 1 if is_growth or row["unit"] in ("items/s", "share") else -1]
        ratio = above / below if below else math.inf
        print(f"{name:28}{row['ours']:12.3f}{row['peer']:12.3f} {row['unit']:13}{ratio:13.2f}")
    for name in (name for name, row in results.items() if "tuned" in row):
        print(f"{name}: Ray Data tuned by hand does {results[name]['tuned']:.0f} items/s")


if __name__ == "__main__":
    main(sys.argv[1:])
