"""Tells KubeRay how a driver is doing that does not run as a Ray job."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.ray.node_process import NodeError

_PATIENCE_SECONDS = 120
_OUTCOME_FILE = f'"${environment.SCRATCH}/outcome"'


class PlaceholderJob:
    """The Ray job that KubeRay follows. It runs on the head for as long as the driver does, and ends as that has.

    It must exist from the start. While KubeRay finds no job, one failed request makes it give up 5 minutes later.
    """

    def __init__(self) -> None:
        self._name = os.environ["RAY_JOB_SUBMISSION_ID"]
        waiting = f"until [ -s {_OUTCOME_FILE} ]; do sleep 1; done; exit $(cat {_OUTCOME_FILE})"
        if problem := self._until(lambda client: _submit(client, self._name, waiting)):
            raise NodeError(f"The dashboard of the Ray head takes no job, which KubeRay needs: {problem}")

    def finish(self, *, has_succeeded: bool) -> None:
        def has_ended(client: Any) -> bool:
            _submit(client, f"{self._name}-outcome", f"echo {int(not has_succeeded)} > {_OUTCOME_FILE}")
            return bool(client.get_job_status(self._name).is_terminal())

        if problem := self._until(has_ended):
            say(f"KubeRay may show this job as failed, whatever its outcome, since Ray could not be told: {problem}")

    def _until(self, is_done: Callable[[Any], bool]) -> str | None:
        from ray.job_submission import JobSubmissionClient

        address = f"http://{os.environ['RAY_DASHBOARD_ADDRESS'].rpartition('//')[2]}"
        deadline, problem = time.monotonic() + _PATIENCE_SECONDS, "it took too long"
        while time.monotonic() < deadline:
            try:
                if is_done(JobSubmissionClient(address)):
                    return None
            except (OSError, RuntimeError) as error:
                problem = str(error)[-500:]
            time.sleep(0.5)
        return problem


def _submit(client: Any, name: str, command: str) -> bool:
    if all(job.submission_id != name for job in client.list_jobs()):
        client.submit_job(entrypoint=command, submission_id=name)
    return True
