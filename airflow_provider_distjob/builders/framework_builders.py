"""A builder for each framework, with the options that only that framework has. MXNet is in ``mxnet``."""

from typing import Self

from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text, TrainingJobBuilder


class PyTorchJobBuilder(TrainingJobBuilder):
    """A PyTorch job. Its command runs once per rank, or once per node if it has a launcher such as ``torchrun``."""

    _kind = "pytorch"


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


class _LaunchedJobBuilder(TrainingJobBuilder):
    """A job whose ranks a launcher starts on the workers."""

    def command_runs_on(self, where: Text) -> Self:
        """``"launcher"`` for a command that starts the ranks itself, or ``"ranks"`` to run it once per rank.

        By default it is the launcher if the command names ``mpirun``, ``mpiexec``, ``horovodrun`` or ``deepspeed``.
        """
        return self._set(command_runs_on=where)

    def ssh_port(self, port: Number) -> Self:
        """The port of the workers' sshd, on a cluster. Default 2222."""
        return self._set(ssh_port=port)


class MPIJobBuilder(_LaunchedJobBuilder):
    """An MPI job, with Open MPI, MPICH or Intel MPI."""

    _kind = "mpi"

    def enable_gpu_topology(self, enabled: Switch = True) -> Self:
        """Have Alibaba Cloud's topology-aware scheduler pick the GPUs. The workers use the host's network."""
        return self._set(enable_gpu_topology=enabled)

    def enable_mount_pvc_on_launcher(self, enabled: Switch = True) -> Self:
        """Mount ``datas`` on the launcher too, and not only on the workers."""
        return self._set(enable_mount_pvc_on_launcher=enabled)


class HorovodJobBuilder(_LaunchedJobBuilder):
    """A Horovod job of a fixed size."""

    _kind = "horovod"


class DeepSpeedJobBuilder(_LaunchedJobBuilder):
    """A DeepSpeed job. Only a command that runs the ``deepspeed`` launcher needs ssh and pdsh."""

    _kind = "deepspeed"


class ETJobBuilder(_LaunchedJobBuilder):
    """An elastic Horovod job, which finds its workers through a host discovery script."""

    _kind = "et"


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
