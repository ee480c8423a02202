"""What a change of nodes costs a job in an ElasticLoop, and the same job under torchrun and under torchft."""

import contextlib
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("elastic_training.py")
TORCHFT = "torchft==0.2.0"
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SECONDS_BETWEEN_KILLS = 30
KILLS = 4


class Training(contextlib.AbstractContextManager):
    def __init__(self, parent):
        self.folder = Path(tempfile.mkdtemp(dir=parent))

    def steps(self):
        """The time, number, ranks and samples of each step, when it was first taken."""
        lines = [line.split() for path in self.folder.glob("steps-*") for line in path.read_text().splitlines()]
        first = {}
        for step in sorted(tuple(map(float, words)) for words in lines if len(words) == 4):
            first.setdefault(step[1], step)
        return list(first.values())

    def step_times(self):
        """When rank after rank finished a step, be it one that was done before."""
        return sorted(float(line.split()[0]) for path in self.folder.glob("steps-*") for line in path.open())

    def wait_for_steps(self, ranks, count=25):
        since = time.time()
        while len([one for one in self.steps() if one[0] > since and one[2] == ranks]) < count:
            if time.time() - since > 120:
                raise TimeoutError(f"{type(self).__name__} does not train on {ranks} ranks: see {self.folder}")
            time.sleep(0.5)

    def longest_gap(self, since):
        return max(later - earlier for earlier, later in itertools.pairwise(self.step_times()) if later > since)

    def samples_a_second(self, since):
        return sum(one[3] for one in self.steps() if one[0] > since) / (time.time() - since)


class InTheLoop(Training):
    def __init__(self, parent, nodes):
        from airflow_provider_distjob.hooks import DistJobHook

        super().__init__(parent)
        self._hook = DistJobHook()
        job = {"command": ["python", SCRIPT, "loop", self.folder], "worker_count": nodes, "max_workers": 3, "envs": ENV}
        self._ref = self._hook.submit({"kind": "pytorch", **job}, max_preemptions=KILLS)

    def grow(self):
        self._hook.scale(self._ref, by=1)

    def kill_and_replace(self, number):
        status = Path(self._ref.location["root"], "jobs", self._ref.submission, "status.json")
        kill_family(json.loads(status.read_text())["replicas"][number]["pid"])

    def __exit__(self, *_):
        self._hook.cancel(self._ref)


class Processes(Training):
    """A peer's nodes, each of which is one command."""

    def __init__(self, parent, nodes):
        super().__init__(parent)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.servers = self.start_servers()
        self.nodes = [self.start_node(number) for number in range(nodes)]

    def start_servers(self):
        return []

    def start(self, *arguments, **env):
        with (self.folder / "log").open("a") as log:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.Popen(command, env={**os.environ, **ENV, **env}, stdout=log, stderr=log)

    def grow(self):
        self.nodes.append(self.start_node(len(self.nodes)))

    def kill_and_replace(self, number):
        kill_family(self.nodes[number].pid)
        self.nodes[number].wait()
        self.nodes[number] = self.start_node(number)

    def __exit__(self, *_):
        for process in self.nodes + self.servers:
            kill_family(process.pid)
            process.wait()


class UnderTorchrun(Processes):
    def start_node(self, number):
        # By default, torchrun waits 30 s for more nodes before each start, and takes 15 s to miss one.
        settings = f"last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=5,is_host={number == 0:d}"
        flags = [f"--rdzv-conf={settings}", "--monitor-interval=0.1"]
        flags += ["--nnodes=2:3", "--max-restarts=100", "--local-addr=127.0.0.1"]
        flags += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
        # With the agent's own store, ranks that are restarted may read the addresses of the ones before them.
        return self.start(
            "-m",
            "torch.distributed.run",
            *flags,
            SCRIPT,
            "torchrun",
            self.folder,
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )


class UnderTorchft(Processes):
    def start_servers(self):
        self.library = Path("build", TORCHFT).absolute()
        if not self.library.exists():
            uv = Path(sys.executable).with_name("uv")
            # Its other requirements, torch and OpenTelemetry, are in this environment.
            subprocess.run(
                [
                    uv,
                    "pip",
                    "install",
                    "-q",
                    "--no-deps",
                    "--python",
                    sys.executable,
                    "--target",
                    self.library,
                    TORCHFT,
                ],
                check=True,
            )
        flags = ["--bind", f"127.0.0.1:{self.port}", "--min_replicas", "1", "--join_timeout_ms", "1000"]
        flags += ["--heartbeat_timeout_ms", "1000", "--quorum_tick_ms", "10"]
        return [self.start(self.library / "bin/torchft_lighthouse", *flags, PYTHONPATH=str(self.library))]

    def start_node(self, number):
        lighthouse = f"http://127.0.0.1:{self.port}"
        return self.start(
            SCRIPT, "torchft", self.folder, PYTHONPATH=str(self.library), TORCHFT_LIGHTHOUSE=lighthouse, no_proxy="*"
        )


def kill_family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def pauses(way, folder):
    """The longest gaps while a job grows from 2 nodes to 3, and from the kill of one until it is back on 3."""
    with way(folder, 2) as training:
        training.wait_for_steps(2)
        began = time.time()
        training.grow()
        training.wait_for_steps(3)
        growing, began = training.longest_gap(began), time.time()
        training.kill_and_replace(1)
        time.sleep(1)
        training.wait_for_steps(3, count=5)
        return growing, training.longest_gap(began)


def live_pauses(folder, rounds=3):
    figures = [(pauses(InTheLoop, folder), pauses(UnderTorchrun, folder)) for _ in range(rounds)]
    return {
        name: {side: statistics.median(pair[at][index] for pair in figures) for at, side in enumerate(["ours", "peer"])}
        | {"unit": "s"}
        for index, name in enumerate(["live_resize_pause", "live_loss_pause"])
    }


def elastic_step(folder):
    from airflow_provider_distjob.hooks import DistJobHook

    job = {"kind": "pytorch", "command": ["python", SCRIPT, "both_undisturbed", folder], "envs": ENV}
    DistJobHook().wait(DistJobHook().submit({**job, "worker_count": 2, "max_workers": 3}))
    return {"elastic_step": {**json.loads((folder / "seconds").read_text()), "unit": "s"}}


def kept_share(way, folder):
    with way(folder, 3) as training:
        training.wait_for_steps(3)
        began = time.time()
        time.sleep(SECONDS_BETWEEN_KILLS)
        undisturbed, began = training.samples_a_second(began), time.time()
        for kill in range(KILLS):
            # Never the first node: torchrun would not outlive it.
            training.kill_and_replace(1 + kill % 2)
            time.sleep(began + (kill + 1) * SECONDS_BETWEEN_KILLS - time.time())
        disturbed, gap = training.samples_a_second(began), training.longest_gap(began)
        # A job that has broken down for good would flatter the others.
        training.wait_for_steps(3, count=1)
    figures = f"{disturbed:.0f} of {undisturbed:.0f} samples/s, with pauses of up to {gap:.1f} s"
    print(f"goodput of {way.__name__}: {figures}", file=sys.stderr)
    return disturbed / undisturbed


def goodput(folder):
    ours, *peers = (kept_share(way, folder) for way in (InTheLoop, UnderTorchrun, UnderTorchft))
    return {"goodput": {"ours": ours, "peer": max(peers), "unit": "share"}}
