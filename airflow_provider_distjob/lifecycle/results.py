"""Fetches what a job that has succeeded returned."""

from __future__ import annotations

from typing import Any

from airflow_provider_distjob.backends.api import Backend, LogStoreError
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.exceptions import BackendError, JobFailedError
from airflow_provider_distjob.lifecycle.connections import open_backend_of
from airflow_provider_distjob.lifecycle.logs.storable import storable
from airflow_provider_distjob.lifecycle.services import JOB_RESULT, RETURN_VALUE, Services, TaskKey
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.runtime.protocol.messages import Decoder
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.ref import JobRef


async def fetch_result(verdict: Verdict, services: Services, task: TaskKey | None = None) -> Any:
    """What the master of a succeeded job returned. ``task`` has a spare copy, if it saw the result go by."""
    log, doing = services.log, "read the job's result"

    async def pull(of_task: TaskKey, key: str) -> Any:
        return await retry_transient(lambda: services.pull_xcom(of_task, key), log, doing)

    if verdict.result_task:
        return await pull(verdict.result_task, RETURN_VALUE)
    ref = verdict.job
    if ref is None:
        return None
    is_expected = ref.is_function or verdict.has_result or any(verdict.result_at.values())
    found, trouble = None, None
    async with open_backend_of(ref, services) as backend:
        try:
            found = await retry_transient(lambda: _search(backend, ref, verdict.result_at), log, doing)
        except LogStoreError as error:
            log.warning("%s succeeded, but its log, in which any result is, cannot be read. %s", ref.submission, error)
            trouble = error
    if found is None and is_expected:
        spare = task and await pull(task, JOB_RESULT)
        if spare and spare["at"] == verdict.result_at:
            check_version("job's saved result", spare["version"], 1)
            return spare["value"]
        if trouble:
            raise BackendError(f"{ref.submission} succeeded, and a retry will only fetch its result. {trouble}")
        raise JobFailedError(
            f"{ref.submission} finished, but its result is not in its log. "
            "Part of the log was lost, or rank 0 redirected its standard output."
        )
    return storable((found or {}).get("value"))


async def _search(backend: Backend, ref: JobRef, places: dict[str, str | None]) -> dict[str, Any] | None:
    for replica, cursor in places.items():
        decoder, found, expected = Decoder(ref.nonce), None, False
        async for lines, _ in backend.logs(ref, replica, cursor):
            for frame in filter(None, (decoder.parse(line).frame for line in lines if ref.nonce.encode() in line)):
                if frame.kind == "result":
                    found, expected = decoder.assemble(frame), True
                elif frame.kind == "returned" and not expected:
                    found = {}
                elif frame.kind == "halted" and (found is not None or expected):
                    # A resize starts the ranks again, and only what the last of them say counts.
                    found, expected = {}, False
        if found is not None:
            return found
    return None
