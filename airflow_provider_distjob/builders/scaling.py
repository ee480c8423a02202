"""The builders of requests to resize a job."""

from typing import Self

from airflow_provider_distjob.builders.base import Duration, JobBuilder, Number, Table, Text


class _ScaleBuilder(JobBuilder):
    """A request to resize a running elastic job."""

    def name(self, name: Text) -> Self:
        """The name of the job to resize."""
        return self._set(name=name)

    def count(self, count: Number) -> Self:
        """How many workers to add or remove. Default 1."""
        return self._set(count=count)

    def timeout(self, timeout: Duration) -> Self:
        """The longest that the change may take, in seconds or as a timedelta. Default 60 s."""
        return self._set(timeout=timeout)

    def retry(self, count: Number) -> Self:
        """How often to try again after a failure. Default 0."""
        return self._set(retry=count)

    def script(self, path: Text) -> Self:
        """A program on an elastic Horovod launcher that is told of the change, as ``host:slots,host:slots``."""
        return self._set(script=path)

    def envs(self, envs: Table) -> Self:
        """Environment variables for the script."""
        return self._add("envs", envs)


class ScaleInETJobBuilder(_ScaleBuilder):
    """A request to remove workers."""

    _kind = "scalein"


class ScaleOutETJobBuilder(_ScaleBuilder):
    """A request to add workers."""

    _kind = "scaleout"
