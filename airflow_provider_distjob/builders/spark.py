"""The builder of Spark jobs."""

from typing import Self

from airflow_provider_distjob.builders.base import Items, Number, Text, TrainingJobBuilder


class SparkJobBuilder(TrainingJobBuilder):
    """A Spark application on a cluster of its own: a ``jar``, or a ``command`` that runs on the driver."""

    _kind = "spark"

    def jar(self, path: Text) -> Self:
        """The application: the path or URL of a jar, or of a Python file."""
        return self._set(jar=path)

    def main_class(self, name: Text) -> Self:
        """The class to run, unless the jar's manifest names it."""
        return self._set(main_class=name)

    def arguments(self, arguments: Items) -> Self:
        """The arguments of the application in ``jar``."""
        return self._set(arguments=arguments)

    def executor_replicas(self, count: Number) -> Self:
        """The number of executors, in place of ``worker_count``. Default 1."""
        return self._set(executor_replicas=count)

    def driver_cpu_request(self, cores: Number) -> Self:
        """Whole cores for the driver. Default ``cpu``, else 1."""
        return self._set(driver_cpu_request=cores)

    def driver_memory_request(self, memory: Text) -> Self:
        """The heap of the driver, as in ``"500m"`` or ``"4g"``. Default ``memory``, else 1g."""
        return self._set(driver_memory_request=memory)

    def executor_cpu_request(self, cores: Number) -> Self:
        """Whole cores for each executor. Default ``cpu``, else 1."""
        return self._set(executor_cpu_request=cores)

    def executor_memory_request(self, memory: Text) -> Self:
        """The heap of each executor, as in ``"500m"`` or ``"4g"``. Default ``memory``, else 1g."""
        return self._set(executor_memory_request=memory)
