"""A stop signals only what the job started, even when the kernel has given one of its ids to a stranger."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.sites import cannot_run

# In a PID namespace of its own, a test can choose the next process id, and can harm nothing outside.
PRELUDE = """
import os, subprocess, sys, time
from airflow_provider_distjob.runtime.agent import process_tree
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree

process_tree.PROC = sys.argv[1]

def start(command="exec sleep 60", owner=None, pid=None):
    if pid:
        # A start time is only as exact as a clock tick, or a second where it comes from ps.
        time.sleep(0.05 if sys.argv[1] == "/proc" else 1.1)
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(pid - 1))
    env = {"PATH": os.defpath, **({"DISTJOB_OWNER": owner} if owner else {})}
    process = subprocess.Popen(["sh", "-c", command], env=env, start_new_session=True, stdout=subprocess.PIPE)
    assert pid in (None, process.pid)
    time.sleep(0.1)
    return process

def end(process):
    process.kill()
    process.wait()

def survives(process):
    time.sleep(0.1)
    return process.poll() is None
"""
CASES = {
    "the id of a member that has ended": """
        ours = start(owner="job/")
        tree = ProcessTree("job/")
        tree.stop_step(force=False)
        end(ours)
        stranger = start(pid=ours.pid)
        tree.kill()
        assert survives(stranger)
    """,
    "the id of a group that has emptied": """
        node = start(owner="job/")
        tree = ProcessTree("job/", groups=[node.pid])
        end(node)
        stranger = start(pid=node.pid)
        tree.kill()
        assert survives(stranger)
    """,
    "an unmarked process in the group of a killed node is still found": """
        node = start("env -i sleep 60 & echo $!; wait", owner="job/")
        left_behind = int(node.stdout.readline())
        end(node)
        tree = ProcessTree("job/", groups=[node.pid])
        tree.kill()
        assert os.waitstatus_to_exitcode(os.waitpid(left_behind, 0)[1]) == -9
    """,
}


@pytest.mark.system
@pytest.mark.parametrize("table", ["/proc", "/as-on-macos"])
@pytest.mark.parametrize("case", CASES)
def test_only_the_jobs_own_processes_are_signalled(case, table):
    isolated = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if sys.platform != "linux" or subprocess.run([*isolated, "true"]).returncode:
        cannot_run("choosing a process id needs a Linux PID namespace")
    program = PRELUDE + textwrap.dedent(CASES[case])
    done = subprocess.run([*isolated, sys.executable, "-c", program, table], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
