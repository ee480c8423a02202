"""Real agents and ranks with no supervisor, as on Kubernetes, each in a network namespace whose link can be cut."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from airflow_provider_distjob.backends.bundle import library_files
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.frameworks.layout import Address, RolePlan
from airflow_provider_distjob.runtime.agent.commands import module_command
from airflow_provider_distjob.runtime.protocol.messages import Decoder
from airflow_provider_distjob.runtime.protocol.plan import ElasticPlan, Plan
from tests.support.loop_job import NODE_TIMEOUT, LoopJob, assert_undisturbed
from tests.support.sites import cannot_run
from tests.support.waiting import eventually

pytestmark = pytest.mark.system


class Network(contextlib.ExitStack):
    """Three nodes on a bridge, none of which has a way to this machine's own network."""

    def __init__(self):
        super().__init__()
        if os.geteuid() or not shutil.which("ip"):
            cannot_run("network namespaces need root and iproute2")
        self.switch = self._namespace()
        self.run(self.switch, "link add switch type bridge", "link set switch up")
        self.nodes = [self._namespace() for _ in range(3)]
        for number, node in enumerate(self.nodes):
            self.run(self.switch, f"link add port{number} type veth peer name eth0 netns {node}")
            self.run(self.switch, f"link set port{number} master switch up")
            self.run(node, f"address add 10.99.0.1{number}/24 dev eth0", "link set eth0 up", "link set lo up")

    def _namespace(self):
        holder = self.start(["unshare", "--net", "sleep", "900"])
        own = os.readlink("/proc/self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != own, "the namespace is made")
        return holder.pid

    def start(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, start_new_session=True, **options))
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def inside(self, namespace):
        return ["nsenter", f"--net=/proc/{namespace}/ns/net"]

    def run(self, namespace, *commands):
        for command in commands:
            subprocess.run([*self.inside(namespace), "ip", *command.split()], check=True)


def start_agents(network, job, folder):
    for name, content in library_files(resolve({"command": "true"})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    addresses = {"address": Address("10.99.0.1#", 29500), "contact": Address("", 29499)}
    elastic = ElasticPlan("worker", 0, "worker-0", True, False, **addresses, max_losses=3, node_seconds=NODE_TIMEOUT)
    role = RolePlan("worker", 3, 1, [sys.executable, *job.options["command"][1:]])
    plan = Plan([role], sys.executable, str(folder), {}, "pytorch", "abc", 5, Address("10.99.0.10", 29499), elastic)
    (folder / "plan.json").write_text(plan.to_json())
    env = {**os.environ, **job.options["envs"], "PYTHONPATH": str(folder), "GLOO_SOCKET_IFNAME": "eth0"}
    env.update(DISTJOB_NONCE="abc", DISTJOB_CHECKPOINT_DIR=str(folder / "checkpoints"))
    agents = []
    for number, node in enumerate(network.nodes):
        (scratch := folder / f"scratch-{number}").mkdir()
        command = [
            *network.inside(node),
            *module_command(folder, "agent.main"),
            folder / "plan.json",
            f"worker-{number}",
        ]
        with (folder / f"worker-{number}.log").open("wb") as log:
            own = {"DISTJOB_IP": f"10.99.0.1{number}", "DISTJOB_SCRATCH": str(scratch)}
            agents.append(network.start(command, env={**env, **own}, stdout=log, stderr=log))
    return agents


def test_a_first_node_that_is_cut_off_commits_nothing_more_and_rejoins_later(local_site, tmp_path):
    job = LoopJob(local_site, envs={"INTERVAL": "0.1"})
    with Network() as network:
        agents = start_agents(network, job, tmp_path)
        first, *others = job.trains_on(3)

        # A short outage only holds the step up.
        network.run(network.switch, "link set port0 nomaster")
        time.sleep(NODE_TIMEOUT / 4)
        network.run(network.switch, "link set port0 master switch")
        assert job.trains_on(3)[0]["process"] == first["process"]

        network.run(network.switch, "link set port0 nomaster")
        went_on = job.trains_on(2)
        assert [one["process"] for one in went_on] == [one["process"] for one in others]
        time.sleep(NODE_TIMEOUT)
        network.run(network.switch, "link set port0 master switch")
        assert job.trains_on(3)[2]["node"] == "0"
        job.tell_to_finish()
        assert [agent.wait(60) for agent in agents] == [0, 0, 0]

    its_updates = [one for one in job.ledger() if one["process"] == first["process"] and one["updated"]]
    assert its_updates[-1]["time"] < went_on[0]["time"]
    decoder = Decoder("abc")
    frames = [decoder.parse(line).frame for line in (tmp_path / "worker-1.log").read_bytes().splitlines()]
    assert_undisturbed([decoder.assemble(frame) for frame in frames if frame and frame.kind == "result"][-1]["value"])
    assert not job.has_read_a_checkpoint()
