"""The node agent as a process, when whoever reads its log makes it fall behind its rank."""

import array
import fcntl
import os
import subprocess
import sys
import termios

import psutil
import pytest

from airflow_provider_distjob.runtime.protocol import environment, messages
from tests.support.waiting import eventually

NONCE = "0123abcd"
RANK = """
import os, pathlib, resource, sys
from airflow_provider_distjob.runtime.ranks import api

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
# Fewer bytes than a pipe holds, but far more once every line has its rank's tag.
os.write(1, b"x\\n" * 20_000)
pathlib.Path(sys.argv[1]).read_text()
api.send("exiting", code=0, pid=os.getpid(), finalizing=sys.argv[2] == "True")
os.abort()
"""


def unread_bytes(pipe):
    count = array.array("i", [0])
    fcntl.ioctl(pipe, termios.FIONREAD, count)
    return count[0]


@pytest.mark.parametrize(("finalizing", "expected"), [(True, 0), (False, 134)])
def test_an_exit_is_judged_by_the_last_message_that_the_rank_sent(tmp_path, finalizing, expected):
    os.mkfifo(gate := tmp_path / "gate")
    module = "airflow_provider_distjob.runtime.agent.single_process"
    command = [sys.executable, "-m", module, "pytorch", "1", sys.executable, "-c", RANK, gate, str(finalizing)]
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    variables |= {environment.NONCE: NONCE, environment.ROLE: "worker", environment.INDEX: "0"}
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as agent:
        try:
            eventually(lambda: unread_bytes(agent.stdout), "the agent is stuck in writing its log")
            (rank,) = psutil.Process(agent.pid).children()
            gate.write_text("")
            eventually(lambda: rank.status() == psutil.STATUS_ZOMBIE, "the rank has crashed")
            log = agent.communicate(timeout=60)[0]
        finally:
            agent.kill()
    decoder = messages.Decoder(NONCE)
    exit_message = decoder.assemble(decoder.parse(log.splitlines()[-1]).frame)
    assert (agent.returncode, "crashed with SIGABRT" in exit_message.get("warning", "")) == (expected, finalizing)
