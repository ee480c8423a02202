"""Works out a job's status from Ray's record, the supervisor's status file and any request to stop."""

from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.runtime.protocol import job_folder
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.status import BackendStatus, JobState, Stop

ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


def status_of(record: Mapping[str, Any], saved: Mapping[str, Any], stop: Stop | None) -> BackendStatus:
    """The caller reads ``record`` before ``saved``, so if the record has ended, the saved status is final."""
    check_version("Ray job", saved.get("version"), job_folder.VERSION)
    waiting = {"state": JobState.QUEUED, "reason": "Ray is starting its driver"}
    # A record that was deleted while its job ended can come back with nothing but a status.
    submitted = {"submitted_at": record["start_time"] / 1000} if record.get("start_time") else {}
    status = BackendStatus.from_status_file({**(saved or waiting), **submitted})
    has_ended = record["status"] in ENDED
    if status.state.is_finished:
        return status
    # Ray's record can outlive the driver's files, and a driver exits with 0 only if the job has succeeded.
    if record["status"] == "SUCCEEDED":
        return status.model_copy(update={"state": JobState.SUCCEEDED, "reason": ""})
    # A supervisor looks for a stop request before it starts anything, so a pending job will never start.
    if stop and (has_ended or record["status"] == "PENDING"):
        return status.stopped_by(stop)
    if record["status"] == "STOPPED":
        return status.model_copy(update={"state": JobState.CANCELLED, "reason": "it was stopped on Ray"})
    if has_ended:
        message = str(record.get("message", ""))[-1500:].strip()
        what = "its driver died, so its ranks were ended" if saved else "Ray could not start it"
        return status.model_copy(update={"state": JobState.FAILED, "reason": f"{what}.\n{message}"})
    return status
