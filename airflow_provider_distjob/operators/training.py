"""The task that runs a distributed training job."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from airflow.sdk import Context

from airflow_provider_distjob._airflow.settings import TaskSettings
from airflow_provider_distjob.builders.base import Items, JobBuilder, Number, Quantity, Table, Text
from airflow_provider_distjob.builders.job import canonical_keys, split_kind
from airflow_provider_distjob.builders.loading import load_job, plain_job
from airflow_provider_distjob.builders.mxnet import MXJob
from airflow_provider_distjob.builders.shipping import ship_function
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.operators.base import JobOperator
from airflow_provider_distjob.spec.config import CONFIG_ATTRIBUTE
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.paths import locate

# The arguments that override the option of the same name in `job`.
_SHORTCUTS = (
    *("framework", "num_nodes", "processes_per_node", "min_workers", "max_workers"),
    *("command", "image", "cpu", "memory", "gpu_count", "envs", "secret_envs", "requirements"),
)


class DistributedTrainingOperator(JobOperator):
    """Runs a command or a function on several nodes, and returns rank 0's result.

    A retry reattaches to a running job and replaces a failed one. A clear starts a new job. Any argument may be
    Jinja or an upstream task's output, counts also take ``"params:a.b"``, and durations are seconds or a timedelta.
    The task pushes the XComs ``job_ref`` and ``job_summary``.

    :param job: a builder or its ``Job``, an ``MXJob``, a dict, or the path of a YAML or JSON file, relative to the DAG.
        A Kubernetes manifest or an Azure ML command job is submitted as written, and takes no overriding argument.
    :param command: a list of exact arguments, or text for the job's shell.
    :param python_callable: a function to run on every rank, shipped as source.
    :param op_args: its positional arguments, as JSON.
    :param op_kwargs: its keyword arguments, as JSON.
    :param code: a folder to ship, relative to the DAG. It becomes the working directory.
    :param requirements: packages to install on each node, on top of the interpreter's own: a list, or the path of a
        ``requirements.txt``, ``pyproject.toml`` or ``uv.lock``, relative to the DAG. It overrides that of ``job``.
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
    :param conn_id: where to run. None is ``[distjob] default_conn_id``, else this machine. A list names places
        to try in order. Each entry is an id, or a dict of ``conn_id`` and the arguments or job options that differ
        there.
    :param failover_after: with a list, how long the job waits at one place before it tries the next. Default
        10 minutes.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    :param wait_for_completion: if False, return the job's reference at once and leave the job running.
    :param queue_timeout: the longest wait for machines.
    :param startup_timeout: the longest time from being placed to running.
    :param run_timeout: the longest time running.
    :param stall_timeout: the longest time in which no rank prints or reports.
    :param rank_stall_timeout: the longest time for which a rank that reports steps may stop doing so.
    :param grace_period: the time between SIGTERM and SIGKILL when the job is stopped.
    :param max_preemptions: how often a preempted job is submitted again without using a retry.
    :param checkpoint_root: the folder under which ``runtime.checkpoint_dir()`` is made, or the URL of an object store
        in which it is kept, such as ``s3://conn_id@bucket/prefix``.
    :param log_ranks: the ranks whose lines are shown; by default all. A failing rank's last lines always are.
    """

    template_fields: Sequence[str] = (
        *dict.fromkeys(["job", "op_args", "op_kwargs", *_SHORTCUTS, *JobOperator.template_fields]),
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
        config = getattr(python_callable, CONFIG_ATTRIBUTE, None)
        marked = {**vars(config), "framework": str(config.framework)} if config else {}
        self.job = plain_job(job)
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
        self._refuse_secrets_in(self.job)

    def _build_spec(self, settings: TaskSettings, context: Context) -> JobSpec:
        job = self._job_options(context)
        shortcuts = {name: getattr(self, name) for name in _SHORTCUTS}
        if "name" not in canonical_keys(split_kind(job)[1], ["name"], "The job"):
            shortcuts["name"] = self.task_id
        function = None
        if self.python_callable is not None:
            options = self._shipping_options(settings, job)
            function = ship_function(
                self.python_callable, self.op_args or (), self.op_kwargs, context=context, **options
            )
        elif self.op_args or self.op_kwargs:
            raise InvalidJobError(
                "op_args and op_kwargs go to a python_callable, and there is none. Put them in command."
            )
        return self._resolve(job, shortcuts, settings, context, function)

    def _job_options(self, context: Context) -> Mapping[str, Any]:
        job = plain_job(self.job)
        if isinstance(job, str) and not job.lstrip().startswith("{") and "\n" not in job:
            return dict(self.render_template(dict(load_job(locate(self._dag_folder, job))), context))
        if job is None or isinstance(job, Mapping):
            return job or {}
        raise InvalidJobError(
            f"job is of type {type(job).__name__}, but must be a builder, a dict or the path of a file. "
            "For a dict from another task, pass that task's output itself, not a template."
        )
