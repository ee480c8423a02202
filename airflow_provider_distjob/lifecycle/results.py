"""Fetches what a job has made: its result, and the place of its checkpoint."""

import contextlib
import functools
from typing import Any

from airflow_provider_distjob.backends.api import Backend, LogStoreError
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, JobFailedError
from airflow_provider_distjob.lifecycle.connections import open_backend_of
from airflow_provider_distjob.lifecycle.logs.storable import storable
from airflow_provider_distjob.lifecycle.services import Services, TaskKey, TryEndedError
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.lifecycle.xcom_keys import JOB_CHECKPOINT, JOB_RESULT, RETURN_VALUE
from airflow_provider_distjob.runtime.protocol.messages import Decoder
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.ref import JobRef


async def fetch_result(verdict: Verdict, services: Services, task: TaskKey | None = None) -> Any:
    """Read rank 0's result from the log. If the log is gone, use the copy that ``task`` saved while it watched."""
    log, purpose = services.log, "read the job's result"

    async def pull(of_task: TaskKey, key: str) -> Any:
        return await retry_transient(lambda: services.pull_xcom(of_task, key), log, purpose)

    if verdict.result_task:
        return await pull(verdict.result_task, RETURN_VALUE)
    ref = verdict.job
    if ref is None:
        return None
    is_expected = ref.is_function or verdict.has_result or any(verdict.result_at.values())
    found, log_error = None, None
    async with open_backend_of(ref, services) as backend:
        try:
            found = await retry_transient(lambda: _search(backend, ref, verdict.result_at), log, purpose)
        except LogStoreError as error:
            log.warning("%s succeeded, but its log, in which any result is, cannot be read. %s", ref.submission, error)
            log_error = error
    if found is None and is_expected:
        saved_copy = task and await pull(task, JOB_RESULT)
        if saved_copy and saved_copy["at"] == verdict.result_at:
            check_version("job's saved result", saved_copy["version"], 1)
            return saved_copy["value"]
        if log_error:
            raise BackendError(f"{ref.submission} succeeded, and a retry will only fetch its result. {log_error}")
        raise JobFailedError(
            f"{ref.submission} finished, but its result is not in its log. "
            "Part of the log was lost, or rank 0 exited without returning."
        )
    return storable((found or {}).get("value"))


async def fetch_checkpoint_dir(ref: JobRef, services: Services) -> str | None:
    """That of a job which its task does not wait for. None if the task has since been cleared or deleted."""
    if not (ref.detached and ref.owner):
        return None
    pull = functools.partial(services.pull_xcom, TaskKey.model_validate(ref.owner.task_key), JOB_CHECKPOINT)
    with contextlib.suppress(TryEndedError):
        saved = await retry_transient(pull, services.log, "read the checkpoint's place")
        if saved and saved["name"] == ref.name:
            check_version("checkpoint's place", saved["version"], 1)
            checkpoint_dir: str | None = saved["checkpoint_dir"]
            return checkpoint_dir
    return None


async def _search(backend: Backend, ref: JobRef, cursors: dict[str, str | None]) -> dict[str, Any] | None:
    for replica, cursor in cursors.items():
        decoder, found, expected = Decoder(ref.nonce), None, False
        async for lines, _ in backend.logs(ref, replica, cursor):
            for frame in filter(None, (decoder.parse(line).frame for line in lines if ref.nonce.encode() in line)):
                if frame.kind == "result":
                    found, expected = decoder.assemble(frame), True
                elif frame.kind == "returned" and not expected:
                    found = {}
                elif frame.kind == "halted" and (found is not None or expected):
                    # The ranks start again after a resize, and only the last round's result counts.
                    found, expected = {}, False
        if found is not None:
            return found
    return None
