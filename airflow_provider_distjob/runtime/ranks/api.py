"""The functions of ``airflow_provider_distjob.runtime``."""

from __future__ import annotations

import functools
import json
import os
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.jsonable import TooManyValuesError, to_jsonable
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor
from airflow_provider_distjob.runtime.ranks import commits, identity, log_forwarding, mpi_variables
from airflow_provider_distjob.runtime.ranks.step_monitor import StepMonitor

MAX_RESULT_BYTES = 1024 * 1024
_REPORTED = threading.Event()


def rank() -> int:
    """This process's number in the whole job, from 0. It is -1 in a role that only serves the ranks."""
    return identity.current().rank


def world_size() -> int:
    """The number of ranks in the whole job."""
    return identity.current().world_size


def local_rank() -> int:
    """This process's number on its node, which is also the number of its GPU."""
    return identity.current().local_rank


def role() -> str:
    """The role of this process's node, such as ``"worker"``, ``"chief"`` or ``"ps"``."""
    return "worker" if mpi_variables.is_mpi_rank() else identity.job_variable(environment.ROLE) or "worker"


def is_master() -> bool:
    """True in exactly one rank: the one whose result the task returns."""
    return rank() == 0


def checkpoint_dir() -> Path:
    """A folder that lasts across retries, preemptions and clears, and is fresh once the job has succeeded.

    Outside a job it is a new temporary folder.
    """
    folder = Path(identity.job_variable(environment.CHECKPOINT_DIR) or _scratch_folder())
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def commit_checkpoint() -> None:
    """Say that this rank has finished its share of a checkpoint. Call it on every rank, also those that write nothing.

    With an object store as ``checkpoint_root``, it returns once the changed files have been copied aside, and they
    are uploaded in the background. Anywhere else it does nothing.
    """
    commits.commit()


def report(step: int | None = None, **metrics: Any) -> None:
    """Send figures such as ``loss=0.3`` to the task. A report counts as progress for ``stall_timeout``.

    From its first report with a ``step`` on, a rank is also held to ``rank_stall_timeout``.
    """
    values = {name: to_jsonable(value, f"report({name}=...)", spell_nan=True) for name, value in metrics.items()}
    number = to_jsonable(step, "report(step=...)")
    send("report", step=number, metrics=values)
    _REPORTED.set()
    if isinstance(number, (int, float)):
        step_monitor().note_step(number)
    else:
        step_monitor().note_progress()


def finish_steps() -> None:
    """Say that this rank has taken its last step for now. It is not held to ``rank_stall_timeout`` until its next."""
    step_monitor().note_end_of_training()


def step_monitor() -> StepMonitor:
    return _step_monitor_of(os.getpid())


@functools.cache
def _step_monitor_of(_pid: int) -> StepMonitor:
    """One for each process, since a forked child has none of its parent's threads."""
    return StepMonitor(send)


def has_reported() -> bool:
    return _REPORTED.is_set()


def set_result(value: Any) -> None:
    """Set what the task returns. Only the master's value counts, and its last one wins."""
    if not is_master():
        return
    remedy = f"the limit is {MAX_RESULT_BYTES:,}. Write it to runtime.checkpoint_dir() and return the path."
    try:
        # Every value takes at least two bytes of JSON.
        plain = to_jsonable(value, "result", max_values=MAX_RESULT_BYTES / 2)
    except TooManyValuesError:
        raise ValueError(f"result is too many bytes of JSON: {remedy}") from None
    size = len(json.dumps(plain, ensure_ascii=False).encode(errors="replace"))
    if size > MAX_RESULT_BYTES:
        raise ValueError(f"result is {size:,} bytes of JSON and {remedy}")
    if job_redactor()(plain) != plain:
        print("[distjob] The result holds the value of a secret, which the task gets as ***.", file=sys.stderr)
    send("result", value=plain)


def send(kind: str, **body: Any) -> None:
    """Send a message as this rank. Outside a job nobody listens, so nothing is written."""
    if nonce := identity.job_variable(environment.NONCE):
        body = {name: job_redactor()(value) for name, value in body.items()}
        sender = {"rank": rank() if rank() >= 0 else None, "worker": identity.job_variable(environment.WORKER)}
        log_forwarding.write_frames(messages.encode(nonce, kind, {**sender, "time": time.time(), **body}))


@functools.cache
def _scratch_folder() -> str:
    return tempfile.mkdtemp(prefix="distjob-checkpoints-")
