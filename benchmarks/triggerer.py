"""Runs triggers in one event loop, as a triggerer does. A benchmark starts it, and asks it for figures."""

import asyncio
import collections
import contextlib
import gc
import json
import os
import resource
import sys
import time

import structlog

from airflow_provider_distjob._airflow import sdk

MEMORY_CAP = 2 * 2**30
STALL_TARGET_SECONDS = 0.25


class Triggerer:
    def __init__(self, process):
        self._process = process

    async def ask(self, verb, *arguments):
        self._process.stdin.write(json.dumps([verb, *arguments]).encode() + b"\n")
        return json.loads(await self._process.stdout.readline())


@contextlib.asynccontextmanager
async def triggerer(env=None):
    pipes = dict.fromkeys(["stdin", "stdout"], asyncio.subprocess.PIPE)
    # At this level, a job's lines are formatted and written, if only to /dev/null.
    env = {**os.environ, "AIRFLOW__LOGGING__LOGGING_LEVEL": "INFO", **(env or {})}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "benchmarks.triggerer", env=env, limit=2**24, **pipes
    )
    try:
        yield Triggerer(process)
    finally:
        process.kill()
        await process.wait()


class _Loop:
    def __init__(self):
        self._tasks, self._triggers, self._fired = [], {}, {}
        self._stall = self._own_stall = self._collecting = self._collection_began = self._lines = 0
        self._long_stalls = 0

    async def note_stalls(self):
        """Which itself takes about 1.5 s of CPU a minute."""
        self._tasks.append(asyncio.create_task(self._tick()))
        gc.callbacks.append(self._note_collection)
        structlog.get_config()["processors"].insert(0, self._count)

    async def start(self, side, refs, log_ranks):
        """Returns once the process has been calm for a moment, or is as calm as it gets."""
        for ref in refs:
            self._start(side, ref, log_ranks)
            # Airflow lets the event loop run twice for each trigger that it creates.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        for _ in range(30):
            if (await self.measure(1, keep=True))["cpu"] < 0.1:
                break

    async def replace(self, refs):
        """Cancels each trigger in turn, and starts a new one for its job."""
        for ref in refs:
            self._triggers[ref["name"]].cancel()
            self._start("ours", ref, [])
            await asyncio.sleep(0.001)

    async def make_garbage(self):
        """As another provider's triggers might: 5 MB are alive in reference cycles, and 1 MB is dropped each second."""

        async def make():
            alive = collections.deque(maxlen=50)
            while True:
                alive.append([b"x" * 100_000])
                alive[-1].append(alive[-1])
                await asyncio.sleep(0.1)

        self._tasks.append(asyncio.create_task(make()))

    async def measure(self, seconds, keep=False):
        """The stalls are the longest since they were last asked for. `own_stall` leaves out Python's collector."""
        before = time.process_time()
        await asyncio.sleep(seconds)
        stalls = {"stall": self._stall, "own_stall": self._own_stall, "long_stalls": self._long_stalls}
        if not keep:
            self._stall = self._own_stall = self._long_stalls = 0
        self._raise_errors()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return {"cpu": time.process_time() - before, **stalls, "megabytes": peak, "lines": self._lines}

    async def fired(self, count):
        while len(self._fired) < count:
            await asyncio.sleep(0.2)
            self._raise_errors()
        return self._fired

    def _start(self, side, ref, log_ranks):
        self._triggers[ref["name"]] = asyncio.create_task(self._run(ref["name"], _trigger(side, ref, log_ranks)))

    def _raise_errors(self):
        for task in filter(asyncio.Task.done, [*self._tasks, *self._triggers.values()]):
            task.result()

    def _count(self, logger, level, entry):
        self._lines += entry["event"].startswith("[rank ")
        return entry

    async def _run(self, name, trigger):
        async for event in trigger.run():
            assert event.payload.get("state", event.payload.get("status")) in ("succeeded", "success"), event.payload
            self._fired[name] = time.time()

    async def _tick(self):
        while True:
            before, collecting = time.monotonic(), self._time_in_collector()
            await asyncio.sleep(0.01)
            stall = time.monotonic() - before - 0.01
            self._stall = max(self._stall, stall)
            self._long_stalls += stall > STALL_TARGET_SECONDS
            self._own_stall = max(self._own_stall, stall - (self._time_in_collector() - collecting))

    def _time_in_collector(self):
        """The loop may get its turn before another thread has noted the end of its collection."""
        return self._collecting + (time.monotonic() - self._collection_began if self._collection_began else 0)

    def _note_collection(self, phase, details):
        if phase == "start":
            self._collection_began = time.monotonic()
        else:
            self._collecting, self._collection_began = self._time_in_collector(), 0


def _trigger(side, ref, log_ranks):
    from airflow.providers.cncf.kubernetes.triggers.job import KubernetesJobTrigger

    from airflow_provider_distjob.triggers import JobTrigger

    if side == "ours":
        return JobTrigger(ref, owns_job=True, log_ranks=log_ranks)
    name, places = f"{ref['name']}-worker", {"job_namespace": "default", "pod_namespace": "default"}
    pods = {"pod_names": [f"{name}-0", f"{name}-1"], "base_container_name": "main"}
    return KubernetesJobTrigger(job_name=name, kubernetes_conn_id=ref["conn_id"], get_logs=False, **places, **pods)


async def _serve(answers):
    loop = _Loop()
    while line := await asyncio.to_thread(sys.stdin.readline):
        verb, *arguments = json.loads(line)
        print(json.dumps(await getattr(loop, verb)(*arguments)), file=answers, flush=True)


def main():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # A triggerer has imported a trigger's class before it runs it.
    _trigger("peer", {"name": "", "conn_id": None}, None)
    # A trigger would learn this from its id, but would then also probe an API server that does not exist here.
    sdk.mark_as_triggerer()
    asyncio.run(_serve(answers))


if __name__ == "__main__":
    main()
