"""Pods in states that a test chooses. Times are small numbers of seconds."""

import dataclasses

from airflow_provider_distjob.backends.kubernetes.status.views import Condition, PodView

META = {
    "uid": "u",
    "name": "job-worker",
    "creationTimestamp": "1970-01-01T00:00:01Z",
    "labels": {"distjob/role": "worker"},
}


def pod(index, **changes):
    view = PodView.of({"metadata": META, "spec": {"containers": [], "nodeName": f"node-{index}"}})
    running = {
        "uid": str(index),
        "replica": f"worker-{index}",
        "phase": "Running",
        "scheduled_at": 2,
        "started_at": 3,
        "has_met_peers": True,
    }
    return dataclasses.replace(view, **{**running, **changes})


def ended(code, at=100, reason="Error", phase=None):
    return {"exit_code": code, "exit": Condition(reason, "", at), "phase": phase or ("Failed" if code else "Succeeded")}


def deleted(at):
    return {"delete_asked_at": at, "delete_due_at": at + 30}


def disrupted(at, reason="EvictionByEvictionAPI"):
    return {"disruption": Condition(reason, "", at)}
