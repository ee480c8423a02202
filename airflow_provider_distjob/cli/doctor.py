"""The command ``doctor``, which checks a connection."""

import sys
from argparse import Namespace
from typing import Any

from airflow_provider_distjob._airflow import sweeper
from airflow_provider_distjob._airflow.executors import ephemeral_executors
from airflow_provider_distjob.backends.api import (
    Backend,
    Finding,
    ReportsCapacity,
    RunsDiagnostics,
    TransientBackendError,
)
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle.connections import open_backend

_REACH = "reach and rights"


@command
async def doctor(args: Namespace) -> None:
    findings = []
    try:
        async with open_backend(args.conn_id, console_services()) as backend:
            findings.append(await _reach(backend))
            if isinstance(backend, RunsDiagnostics):
                findings += await backend.diagnose()
            if backend.runs_on_worker:
                findings += map(_ephemeral_executor, ephemeral_executors())
            if isinstance(backend, ReportsCapacity):
                findings.append(await _capacity(backend))
    except DistJobError as error:
        if all(finding.detail != str(error) for finding in findings):
            findings.append(Finding("the rest" if findings else _REACH, "failed", str(error)))
    if reason := sweeper.why_disabled():
        findings.append(Finding("orphan sweeper", "note", reason))
    show([{"check": one.check, "result": one.result, "detail": one.detail} for one in findings], args.output)
    if any(finding.result == "failed" for finding in findings):
        sys.exit(1)


async def _reach(backend: Backend[Any]) -> Finding:
    try:
        return Finding(_REACH, "ok", f"Reached {await backend.describe()}.")
    except TransientBackendError:
        raise
    except DistJobError as error:
        # The backend has answered, so the other checks may tell what is behind its refusal.
        return Finding(_REACH, "failed", str(error))


def _ephemeral_executor(name: str) -> Finding:
    return Finding(
        "executor",
        "note",
        f"{name} removes a task's worker when the task ends or defers, and a local job with it. So tasks there wait "
        "instead of deferring, wait_for_completion=False is refused, and a job's folder does not outlive its task. "
        "Set checkpoint_root to a volume or an object store, or conn_id to a cluster.",
    )


async def _capacity(backend: ReportsCapacity) -> Finding:
    try:
        workers, explanation = await backend.capacity(backend.worker_resources(resolve({"command": "true", "cpu": 1})))
    except DistJobError as error:
        return Finding("free capacity", "note", str(error))
    if workers:
        return Finding("free capacity", "ok", explanation)
    return Finding("free capacity", "note", f"{explanation} A job would wait: end other jobs, or add nodes.")
