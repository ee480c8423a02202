"""The node agent as a process, when whoever reads its log makes it fall behind its rank."""

import array
import contextlib
import fcntl
import os
import subprocess
import sys
import termios
import time

import psutil
import pytest

from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.ranks.labelling import UNFINISHED_LINE_SECONDS
from tests.support.waiting import eventually

RANK = """
import os, pathlib, resource, signal, sys
from airflow_provider_distjob.runtime.ranks import api

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# Fewer bytes than a pipe holds, but far more once every line has its rank's tag.
os.write(1, b"x\\n" * 20_000 + sys.argv[2].encode())
exec(pathlib.Path(sys.argv[1]).read_text())
"""


class StalledAgent:
    def __init__(self, process, nonce, gate):
        self.process, self.decoder, self.gate = process, messages.Decoder(nonce), gate

    def unread_bytes(self):
        count = array.array("i", [0])
        fcntl.ioctl(self.process.stdout, termios.FIONREAD, count)
        return count[0]

    def end_rank_with(self, code):
        (rank,) = psutil.Process(self.process.pid).children()
        self.gate.write_text(code)
        eventually(lambda: rank.status() == psutil.STATUS_ZOMBIE, "the rank has ended")

    def read_log(self):
        """The lines of text, and the message about the rank's exit."""
        lines = [self.decoder.parse(line) for line in self.process.communicate(timeout=60)[0].splitlines()]
        return [line.text for line in lines if line.text], self.decoder.assemble(lines[-1].frame)


@contextlib.contextmanager
def stalled_agent(tmp_path, unfinished_line=""):
    os.mkfifo(gate := tmp_path / "gate")
    module, nonce = "airflow_provider_distjob.runtime.agent.single_process", os.urandom(6).hex()
    command = [sys.executable, "-m", module, "pytorch", "1", sys.executable, "-c", RANK, gate, unfinished_line]
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    variables |= {environment.NONCE: nonce, environment.ROLE: "worker", environment.INDEX: "0"}
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as process:
        try:
            agent = StalledAgent(process, nonce, gate)
            eventually(agent.unread_bytes, "the agent is stuck in writing its log")
            yield agent
        finally:
            process.kill()


@pytest.mark.parametrize(("finalizing", "expected"), [(True, 0), (False, 134)])
def test_an_exit_is_judged_by_the_last_message_that_the_rank_sent(tmp_path, finalizing, expected):
    with stalled_agent(tmp_path) as agent:
        agent.end_rank_with(f"api.send('exiting', code=0, pid=os.getpid(), finalizing={finalizing}); os.abort()")
        _, exit_message = agent.read_log()
    warning = exit_message.get("warning", "")
    assert (agent.process.returncode, "crashed with SIGABRT" in warning) == (expected, finalizing)


@pytest.mark.parametrize(
    ("name", "stopped"), [("SIGKILL", False), ("SIGSEGV", False), ("SIGTERM", True), ("SIGABRT", True)]
)
def test_a_crash_is_not_put_down_to_a_stop_that_came_after_it(tmp_path, name, stopped):
    with stalled_agent(tmp_path) as agent:
        agent.end_rank_with(f"os.kill(os.getpid(), signal.{name})")
        agent.process.terminate()
        _, exit_message = agent.read_log()
    assert exit_message["stopped"] is stopped


def test_a_line_is_not_cut_because_the_agent_was_kept_waiting(tmp_path):
    with stalled_agent(tmp_path, "one half") as agent:
        agent.end_rank_with("os.write(1, b' and the other\\n')")
        time.sleep(UNFINISHED_LINE_SECONDS + 0.2)
        lines, _ = agent.read_log()
    assert lines[-1] == b"one half and the other"
