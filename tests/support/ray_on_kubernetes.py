"""Finds and kills the pods of a job's own Ray cluster."""

import contextlib

import psutil

SMALL_NODES = {"cpu": "100m", "roles": {role: {"cpu_limit": "1"} for role in ("driver", "worker")}}
"""The test cluster has two cores to give out."""


def pod_of(site, submission, replica):
    pods = [pod for pod in site.pods(submission) if pod["status"]["phase"] == "Running"]
    return next(name for pod in pods if (name := pod["metadata"]["name"]).startswith(f"{submission}-{replica}-"))


def kill_pod(site, submission, replica):
    """SIGKILL the pod's first process, which ends all the others. The job's id is random, so it is the test's own."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            is_agent = replica in words and any(word.endswith("agent.main") for word in words)
            if is_agent and process.environ().get("DISTJOB_JOB_ID") == submission:
                return process.kill()
    raise AssertionError(f"{replica} of {submission} has no process on this machine")
