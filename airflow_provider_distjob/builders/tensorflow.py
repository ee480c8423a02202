"""The builder of TensorFlow jobs."""

from typing import Self

from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text, TrainingJobBuilder


class TFJobBuilder(TrainingJobBuilder):
    """A TensorFlow job. Its command runs once on every node, with ``TF_CONFIG`` set."""

    _kind = "tensorflow"

    def enable_chief(self, enabled: Switch = True) -> Self:
        """Add a chief to the workers. It is then the master, in place of worker 0."""
        return self._set(enable_chief=enabled)

    def enable_evaluator(self, enabled: Switch = True) -> Self:
        """Add an evaluator, which is stopped when training ends."""
        return self._set(enable_evaluator=enabled)

    def ps_count(self, count: Number) -> Self:
        """The number of parameter servers. Default 0."""
        return self._set(ps_count=count)

    def role_sequence(self, roles: Items) -> Self:
        """The order in which roles start, as in ``["ps", "worker"]``. Those left out start last."""
        return self._set(role_sequence=roles)

    def worker_image(self, image: Text) -> Self:
        """The image of the workers, the chief and the evaluator, in place of ``image``."""
        return self._set(worker_image=image)

    def ps_image(self, image: Text) -> Self:
        """The image of the parameter servers, in place of ``image``."""
        return self._set(ps_image=image)

    def ps_gpu(self, count: Number) -> Self:
        """GPUs for each parameter server. Default 0."""
        return self._set(ps_gpu=count)

    def worker_cpu(self, cpu: Quantity) -> Self:
        """Cores to request for each worker, in place of ``cpu``."""
        return self._set(worker_cpu=cpu)

    def worker_cpu_limit(self, cpu: Quantity) -> Self:
        """The most cores that each worker may use. Default its request."""
        return self._set(worker_cpu_limit=cpu)

    def worker_memory(self, memory: Text) -> Self:
        """Memory to request for each worker, in place of ``memory``."""
        return self._set(worker_memory=memory)

    def worker_memory_limit(self, memory: Text) -> Self:
        """The most memory that each worker may use. Default its request."""
        return self._set(worker_memory_limit=memory)

    def worker_selectors(self, selectors: Table) -> Self:
        """Labels that the machine of each worker must have, in place of ``node_selectors``."""
        return self._add("worker_selectors", selectors)

    def worker_port(self, port: Number) -> Self:
        """The port on which each worker listens, on a cluster."""
        return self._set(worker_port=port)

    def ps_cpu(self, cpu: Quantity) -> Self:
        """Cores to request for each parameter server, in place of ``cpu``."""
        return self._set(ps_cpu=cpu)

    def ps_cpu_limit(self, cpu: Quantity) -> Self:
        """The most cores that each parameter server may use. Default its request."""
        return self._set(ps_cpu_limit=cpu)

    def ps_memory(self, memory: Text) -> Self:
        """Memory to request for each parameter server, in place of ``memory``."""
        return self._set(ps_memory=memory)

    def ps_memory_limit(self, memory: Text) -> Self:
        """The most memory that each parameter server may use. Default its request."""
        return self._set(ps_memory_limit=memory)

    def ps_selectors(self, selectors: Table) -> Self:
        """Labels that the machine of each parameter server must have, in place of ``node_selectors``."""
        return self._add("ps_selectors", selectors)

    def ps_port(self, port: Number) -> Self:
        """The port on which each parameter server listens, on a cluster."""
        return self._set(ps_port=port)

    def chief_cpu(self, cpu: Quantity) -> Self:
        """Cores to request for the chief, in place of ``cpu``."""
        return self._set(chief_cpu=cpu)

    def chief_cpu_limit(self, cpu: Quantity) -> Self:
        """The most cores that the chief may use. Default its request."""
        return self._set(chief_cpu_limit=cpu)

    def chief_memory(self, memory: Text) -> Self:
        """Memory to request for the chief, in place of ``memory``."""
        return self._set(chief_memory=memory)

    def chief_memory_limit(self, memory: Text) -> Self:
        """The most memory that the chief may use. Default its request."""
        return self._set(chief_memory_limit=memory)

    def chief_selectors(self, selectors: Table) -> Self:
        """Labels that the machine of the chief must have, in place of ``node_selectors``."""
        return self._add("chief_selectors", selectors)

    def chief_port(self, port: Number) -> Self:
        """The port on which the chief listens, on a cluster."""
        return self._set(chief_port=port)

    def evaluator_cpu(self, cpu: Quantity) -> Self:
        """Cores to request for the evaluator, in place of ``cpu``."""
        return self._set(evaluator_cpu=cpu)

    def evaluator_cpu_limit(self, cpu: Quantity) -> Self:
        """The most cores that the evaluator may use. Default its request."""
        return self._set(evaluator_cpu_limit=cpu)

    def evaluator_memory(self, memory: Text) -> Self:
        """Memory to request for the evaluator, in place of ``memory``."""
        return self._set(evaluator_memory=memory)

    def evaluator_memory_limit(self, memory: Text) -> Self:
        """The most memory that the evaluator may use. Default its request."""
        return self._set(evaluator_memory_limit=memory)

    def evaluator_selectors(self, selectors: Table) -> Self:
        """Labels that the machine of the evaluator must have, in place of ``node_selectors``."""
        return self._add("evaluator_selectors", selectors)
