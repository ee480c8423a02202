"""The builders of MPI, Horovod, DeepSpeed and elastic Horovod jobs."""

from typing import Self

from airflow_provider_distjob.builders.base import Number, Switch, Text, TrainingJobBuilder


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
