"""The builder of Volcano jobs."""

from typing import Self

from airflow_provider_distjob.builders.base import Items, Number, Quantity, Text, TrainingJobBuilder


class VolcanoJobBuilder(TrainingJobBuilder):
    """A gang of tasks, one for each image. With no ``command``, each runs its image's entry point."""

    _kind = "volcano"

    def task_images(self, images: Items) -> Self:
        """One image for each task, in place of ``image``."""
        return self._set(task_images=images)

    def task_name(self, name: Text) -> Self:
        """The tasks are ``<name>-0``, ``<name>-1`` and so on. Default ``task``."""
        return self._set(task_name=name)

    def task_replicas(self, count: Number) -> Self:
        """The pods of each task, in place of ``worker_count``. Default 1."""
        return self._set(task_replicas=count)

    def task_cpu(self, cpu: Quantity) -> Self:
        """Cores for each pod, in place of ``cpu``."""
        return self._set(task_cpu=cpu)

    def task_memory(self, memory: Text) -> Self:
        """Memory for each pod, in place of ``memory``."""
        return self._set(task_memory=memory)

    def task_port(self, port: Number) -> Self:
        """The port on which each pod listens, on a cluster. Default 2222."""
        return self._set(task_port=port)
