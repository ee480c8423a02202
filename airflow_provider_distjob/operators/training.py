"""The task that runs a distributed training job."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_provider_distjob._airflow.settings import Settings
from airflow_provider_distjob.operators import describing
from airflow_provider_distjob.operators.base import JobOperator
from airflow_provider_distjob.spec.job import JobSpec

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, JobBuilder, Number, Quantity, Table, Text
    from airflow_provider_distjob.builders.mxnet import MXJob


class DistributedTrainingOperator(JobOperator):
    """Runs a command or a function on several nodes, and returns rank 0's result.

    A retry picks up a job that still runs and replaces one that failed. A clear starts anew. Any argument may be
    Jinja or an upstream task's output, counts also take ``"params:a.b"``, and durations are seconds or a timedelta.
    It pushes the XComs ``job_ref`` and ``job_summary``.

    :param job: a builder or its ``Job``, an ``MXJob``, a dict, or the path of a YAML or JSON file, relative to the DAG.
    :param command: a list of exact arguments, or text for the job's shell.
    :param python_callable: a function to run on every rank, shipped as source.
    :param op_args: its positional arguments, as JSON.
    :param op_kwargs: its keyword arguments, as JSON.
    :param code: a folder to ship, relative to the DAG. It becomes the working directory.
    :param python: the job's interpreter.
    :param framework: default ``"pytorch"``. This and the arguments down to ``secret_envs`` override ``job``.
    :param num_nodes: the number of nodes, the master included.
    :param processes_per_node: by default one per GPU, else 1.
    :param min_workers: the fewest nodes.
    :param max_workers: the most nodes.
    :param image: the container image, on a cluster.
    :param cpu: cores for each node.
    :param memory: memory for each node, such as ``"16Gi"``.
    :param gpu_count: GPUs for each node.
    :param envs: environment variables, added to the job's own.
    :param secret_envs: variables by reference, such as ``{"TOKEN": "variable:hub_token"}``.
    :param conn_id: where to run. None is ``[distjob] default_conn_id``, else this machine.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    :param wait_for_completion: if False, return the job's reference at once and leave the job running.
    :param queue_timeout: the longest wait for machines.
    :param startup_timeout: the longest time from being placed to running.
    :param run_timeout: the longest time running.
    :param stall_timeout: the longest time in which no rank prints or reports.
    :param grace_period: the time between SIGTERM and SIGKILL when the job is stopped.
    :param max_preemptions: how often a preempted job is submitted again without using a retry.
    :param checkpoint_root: the folder under which ``runtime.checkpoint_dir()`` is made.
    :param log_ranks: the ranks whose lines are shown; by default all. A failing rank's last lines always are.
    """

    template_fields: Sequence[str] = (
        *dict.fromkeys(["job", "op_args", "op_kwargs", *describing.SHORTCUTS, *JobOperator.template_fields]),
    )
    template_fields_renderers = {"job": "json", "op_args": "py", "op_kwargs": "py"}
    shallow_copy_attrs: Sequence[str] = ("python_callable",)
    ui_color = "#dcebfa"

    def __init__(
        self,
        *,
        job: JobBuilder | MXJob | Table | os.PathLike[str] | None = None,
        command: Items | None = None,
        python_callable: Callable[..., Any] | None = None,
        op_args: Items | None = None,
        op_kwargs: Table | None = None,
        framework: Text | None = None,
        num_nodes: Number | None = None,
        processes_per_node: Number | None = None,
        min_workers: Number | None = None,
        max_workers: Number | None = None,
        image: Text | None = None,
        cpu: Quantity | None = None,
        memory: Text | None = None,
        gpu_count: Number | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        marked = describing.marked_shortcuts(python_callable)
        self.job = describing.plain_job(job)
        self.command = command
        self.python_callable = python_callable
        self.op_args: Any = op_args
        self.op_kwargs: Any = op_kwargs
        self.framework = marked.get("framework") if framework is None else framework
        self.num_nodes = marked.get("num_nodes") if num_nodes is None else num_nodes
        self.processes_per_node = marked.get("processes_per_node") if processes_per_node is None else processes_per_node
        self.min_workers = min_workers
        self.max_workers = max_workers
        self.image = image
        self.cpu = cpu
        self.memory = memory
        self.gpu_count = gpu_count
        describing.refuse_literal_secrets(self.task_id, self.job)

    def _describe(self, settings: Settings, context: Context) -> JobSpec:
        return describing.describe_job(self, settings, context)
