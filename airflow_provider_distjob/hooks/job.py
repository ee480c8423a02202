"""The hook that submits, follows and stops jobs."""

from __future__ import annotations

import asyncio
import datetime
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import BaseHook

from airflow_provider_distjob.backends.base import Submission
from airflow_provider_distjob.builders import load_job
from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.builders.mxnet import MXJob
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import BackendError, DistJobError, JobTimeoutError
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.lifecycle.airflow_side import call
from airflow_provider_distjob.lifecycle.connections import chosen_conn_id, open_backend, open_backend_of
from airflow_provider_distjob.lifecycle.follow import fetch_result, follow
from airflow_provider_distjob.lifecycle.patience import patiently
from airflow_provider_distjob.lifecycle.scaling import JobOrder, scale
from airflow_provider_distjob.lifecycle.secrets import resolve_secrets
from airflow_provider_distjob.lifecycle.sizing import sized
from airflow_provider_distjob.lifecycle.verdict import Assignment
from airflow_provider_distjob.spec import JobRef, JobState, JobStatus
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.scaling import JOB_SECONDS, NO_WORKERS, ScaleArguments

JobLike = JobRef | Mapping[str, Any] | str


class DistJobHook(BaseHook):
    """Works with the jobs of one connection. A job is given as its reference, that reference's dict, or its name.

    A job submitted here belongs to no task: nothing reattaches to it, and nothing stops it but ``cancel``.

    :param conn_id: None is ``[distjob] default_conn_id``, else this machine.
    """

    conn_name_attr = "conn_id"
    default_conn_name = "distjob_local_default"
    conn_type = "distjob_local"
    hook_name = "Distributed jobs: this machine"

    def __init__(self, conn_id: str | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id

    def submit(
        self,
        job: JobBuilder | MXJob | Mapping[str, Any] | str | os.PathLike[str],
        *,
        code: str | os.PathLike[str] | None = None,
        python: str | None = None,
        checkpoint_root: str | None = None,
    ) -> JobRef:
        """Start a job, without waiting for it. Templates are not rendered."""
        resolved = resolve(
            job.build() if isinstance(job, (JobBuilder, MXJob)) else load_job(job),
            code=None if code is None else os.fspath(code),
            base_folder=Path.cwd(),
            python=python,
            checkpoint_root=checkpoint_root,
        )

        async def submit() -> JobRef:
            conn_id = chosen_conn_id(self.conn_id)
            async with open_backend(conn_id) as backend:
                spec = await sized(backend, resolved, self.log)
                ref = await actions.new_ref(backend, spec, str(uuid.uuid4()), self.log, conn_id=conn_id, detached=True)
                secrets = await call(resolve_secrets, spec.options.secret_envs)
                submission = Submission(ref, spec, checkpoint_key=ref.name, secrets=secrets)
                await patiently(lambda: backend.submit(submission), self.log, "submit the job")
                return ref

        return asyncio.run(submit())

    def find(self, job: JobLike) -> JobRef:
        """The reference of a job. A name that several jobs had means the one that is live, else the newest."""
        return asyncio.run(actions.find_job(job, self.conn_id, self.log))

    def status(self, job: JobLike) -> JobStatus:
        """The job's state now."""

        async def status(ref: JobRef) -> JobStatus:
            async with open_backend_of(ref) as backend:
                return await backend.status(await actions.latest_generation(backend, ref))

        return asyncio.run(status(self.find(job)))

    def wait(self, job: JobLike, timeout: float | datetime.timedelta | None = None) -> Any:
        """Log the job's output until it ends; give its result, or raise its failure. A timeout leaves it running."""
        allowed = datetime.timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout
        assignment = Assignment(job=self.find(job), deadline=None if allowed is None else pendulum.now() + allowed)
        verdict = asyncio.run(follow(assignment, self.log))
        if verdict.out_of_reach:
            raise BackendError(verdict.message)
        if verdict.state is None:
            raise JobTimeoutError(f"The wait has timed out. {verdict.message} The job is left as it is.")
        if verdict.state is not JobState.SUCCEEDED:
            raise verdict.error()
        return asyncio.run(fetch_result(verdict, self.log))

    def cancel(self, job: JobLike, reason: str = "stopped through DistJobHook") -> JobStatus:
        """Stop the job and wait until it has ended. A job that has already ended stays as it is."""

        async def cancel(ref: JobRef) -> JobStatus:
            async with open_backend_of(ref) as backend:
                return await actions.stop_and_wait(
                    backend, await actions.latest_generation(backend, ref), reason, self.log
                )

        return asyncio.run(cancel(self.find(job)))

    def scale(
        self,
        job: JobLike,
        *,
        workers: int | str | None = None,
        by: int | str | None = None,
        timeout: float | datetime.timedelta = JOB_SECONDS,
    ) -> dict[str, int]:
        """Resize the job, as ``ElasticScaleOperator`` does. Gives its size ``before`` and ``after``."""
        given, problems = check_options(
            ScaleArguments, {"workers": workers, "by": by, "scale_timeout": timeout}, rendered=True
        )
        problems += ["give one of workers and by."] * ((workers is None) == (by is None))
        refuse("The resize", problems + [NO_WORKERS] * (given.get("workers") == 0))
        asker, seconds = uuid.uuid4().hex[:16], given.pop("scale_timeout")
        order = JobOrder(target=Assignment(job=self.find(job)), asker=asker, attempt=asker, seconds=seconds, **given)
        return asyncio.run(scale(order, self.log))

    def test_connection(self) -> tuple[bool, str]:
        """Say what was reached, or what is wrong."""

        async def describe() -> str:
            async with open_backend(chosen_conn_id(self.conn_id)) as backend:
                return await backend.describe()

        try:
            return True, f"Reached {asyncio.run(describe())}."
        except DistJobError as error:
            return False, str(error)


class AzureMLJobHook(DistJobHook):
    """Airflow wants a class of its own for each connection type."""

    default_conn_name = "distjob_azureml_default"
    conn_type = "distjob_azureml"
    hook_name = "Distributed jobs: Azure ML"


class RayJobHook(DistJobHook):
    """Airflow wants a class of its own for each connection type."""

    default_conn_name = "distjob_ray_default"
    conn_type = "distjob_ray"
    hook_name = "Distributed jobs: Ray"
