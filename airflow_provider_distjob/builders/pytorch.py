"""The builder of PyTorch jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from airflow_provider_distjob.builders.base import TrainingJobBuilder
from airflow_provider_distjob.spec.config import Framework

if TYPE_CHECKING:
    from airflow_provider_distjob.builders.base import Number, Text


class PyTorchJobBuilder(TrainingJobBuilder):
    """A PyTorch job. Its command runs once per rank, or once per node if it starts with ``torchrun``."""

    framework = Framework.PYTORCH

    def active_deadline_seconds(self, seconds: Number) -> Self:
        """The longest that the job may exist unfinished, waiting included. The backend enforces it."""
        return self._set(active_deadline_seconds=seconds)

    def ttl_seconds_after_finished(self, seconds: Number) -> Self:
        """How long Kubernetes keeps the finished job."""
        return self._set(ttl_seconds_after_finished=seconds)

    def clean_pod_policy(self, policy: Text) -> Self:
        """Which pods to delete once the task has the verdict: ``None``, ``Running`` (default) or ``All``."""
        return self._set(clean_pod_policy=policy)
