"""The builder of PyTorch jobs."""

from airflow_provider_distjob.builders.base import TrainingJobBuilder


class PyTorchJobBuilder(TrainingJobBuilder):
    """A PyTorch job. Its command runs once per rank, or once per node if it starts with ``torchrun``."""

    _kind = "pytorch"
