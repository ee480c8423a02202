"""The hook that submits, follows and stops jobs."""

import asyncio
import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import BaseHook

from airflow_provider_distjob._airflow.plugin_hooks import tested_connection
from airflow_provider_distjob._airflow.services import AirflowServices
from airflow_provider_distjob._airflow.settings import TaskSettings, checkpoint_root_or_default, conn_id_or_default
from airflow_provider_distjob.backends.api import RunsDiagnostics
from airflow_provider_distjob.builders import load_job
from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.builders.mxnet import MXJob
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import DistJobError
from airflow_provider_distjob.lifecycle import client, finding, generations, stores
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.spec import JobRef, JobStatus
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.scaling import JOB_SECONDS

JobLike = JobRef | Mapping[str, Any] | str


class DistJobHook(BaseHook):
    """Works with the jobs of one connection. A job is given as its reference, that reference's dict, or its name.

    A job submitted here belongs to no task, so no retry reattaches to it and only ``cancel`` stops it.

    :param conn_id: None is ``[distjob] default_conn_id``, else this machine.
    """

    conn_name_attr = "conn_id"
    default_conn_name = "distjob_local_default"
    conn_type = "distjob_local"
    hook_name = "Distributed jobs: this machine"

    def __init__(self, conn_id: str | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id

    @property
    def _services(self) -> AirflowServices:
        return AirflowServices(self.log)

    def submit(
        self,
        job: JobBuilder | MXJob | Mapping[str, Any] | str | os.PathLike[str],
        *,
        code: str | os.PathLike[str] | None = None,
        python: str | None = None,
        checkpoint_root: str | None = None,
        max_preemptions: int = 3,
    ) -> JobRef:
        """Start a job, without waiting for it. Templates are not rendered.

        ``max_preemptions`` is how often an elastic job may lose nodes and go on. No job is submitted again from here.
        """
        valid, problems = check_options(TaskSettings, {"max_preemptions": max_preemptions}, rendered=True)
        refuse("The job", problems)
        resolved = resolve(
            job.build() if isinstance(job, (JobBuilder, MXJob)) else load_job(job),
            code=None if code is None else os.fspath(code),
            base_folder=Path.cwd(),
            python=python,
            checkpoint_root=checkpoint_root_or_default(checkpoint_root),
            **valid,
        )
        return asyncio.run(client.submit(resolved, conn_id_or_default(self.conn_id), self._services))

    def find(self, job: JobLike) -> JobRef:
        """Return a job's reference. If several jobs share the name, the live one is chosen, else the newest."""
        return asyncio.run(finding.find_job(job, [conn_id_or_default(self.conn_id)], self._services))

    def status(self, job: JobLike) -> JobStatus:
        """Return the job's current status."""
        return asyncio.run(client.status(self.find(job), self._services))

    def wait(self, job: JobLike, timeout: float | datetime.timedelta | None = None) -> Any:
        """Log the job's output until it ends; return its result, or raise its failure. A timeout leaves it running."""
        allowed = datetime.timedelta(seconds=timeout) if isinstance(timeout, (int, float)) else timeout
        return asyncio.run(client.wait(self.find(job), self._services, allowed))

    def cancel(self, job: JobLike, reason: str = "stopped through DistJobHook") -> JobStatus:
        """Stop the job and wait until it has ended. A job that has already ended stays as it is."""
        return asyncio.run(generations.cancel(self.find(job), reason, self._services))

    def scale(
        self,
        job: JobLike,
        *,
        workers: int | str | None = None,
        by: int | str | None = None,
        timeout: float | datetime.timedelta = JOB_SECONDS,
    ) -> dict[str, int]:
        """Resize the job, as ``ElasticScaleOperator`` does. Returns its size ``before`` and ``after``."""
        return asyncio.run(client.resize(self.find(job), workers, by, timeout, self._services))

    def download_checkpoint(self, checkpoint_dir: str, folder: str | os.PathLike[str]) -> Path:
        """Fetch a task's newest checkpoint from an object store into ``folder``, and return that folder.

        :param checkpoint_dir: the URL under that name in the task's ``job_summary``.
        """
        asyncio.run(stores.download_checkpoint(checkpoint_dir, Path(folder), self._services))
        return Path(folder)

    def test_connection(self) -> tuple[bool, str]:
        """Check the connection, and report what was reached or what is wrong."""

        async def check() -> tuple[bool, str]:
            async with open_backend(conn_id_or_default(self.conn_id), self._services) as backend:
                reached = f"Reached {await backend.describe()}."
                findings = await backend.diagnose() if isinstance(backend, RunsDiagnostics) else []
            problems = [finding for finding in findings if finding.result == "failed"]
            works = all(problem.only_to_submit for problem in problems)
            return works, " ".join([*(problem.detail for problem in problems), reached])

        try:
            works, message = asyncio.run(check())
        except DistJobError as error:
            works, message = False, str(error)
        real_id = tested_connection.get({}).get("conn_id")
        return works, message.replace(self.conn_id, real_id) if self.conn_id and real_id else message


class AzureMLJobHook(DistJobHook):
    """The same hook under another connection type, because Airflow needs one class for each."""

    default_conn_name = "distjob_azureml_default"
    conn_type = "distjob_azureml"
    hook_name = "Distributed jobs: Azure ML"


class RayJobHook(DistJobHook):
    """The same hook under another connection type, because Airflow needs one class for each."""

    default_conn_name = "distjob_ray_default"
    conn_type = "distjob_ray"
    hook_name = "Distributed jobs: Ray"
