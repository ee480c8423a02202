"""The task that runs a distributed training job."""

from __future__ import annotations

import datetime
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk import RetryAction
from airflow.sdk.exceptions import AirflowFailException

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.airflow_side import TaskKey
from airflow_provider_distjob.lifecycle.connections import chosen_conn_id
from airflow_provider_distjob.lifecycle.settings import Settings
from airflow_provider_distjob.lifecycle.stretch import Stretch, invalid_is_final, postpone_airflows_timeout
from airflow_provider_distjob.lifecycle.task_job import Done, Request, TaskJob
from airflow_provider_distjob.lifecycle.templating import KeepsPlainText
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.operators import describing
from airflow_provider_distjob.triggers import JobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, JobBuilder, Number, Quantity, Switch, Table, Text
    from airflow_provider_distjob.builders.mxnet import MXJob

    Duration = datetime.timedelta | Quantity


class DistributedTrainingOperator(KeepsPlainText):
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
        *("job", "op_args", "op_kwargs", "code", "python", *describing.SHORTCUTS),
        *("conn_id", "deferrable", "wait_for_completion", "queue_timeout", "startup_timeout", "run_timeout"),
        *("stall_timeout", "grace_period", "max_preemptions", "checkpoint_root", "log_ranks"),
    )
    template_fields_renderers = {"job": "json", "op_args": "py", "op_kwargs": "py"}
    shallow_copy_attrs: Sequence[str] = ("python_callable",)
    ui_color = "#dcebfa"

    _stretch: Stretch | None = None
    _killed = False
    _deferred_inline = False

    def __init__(
        self,
        *,
        job: JobBuilder | MXJob | Table | os.PathLike[str] | None = None,
        command: Items | None = None,
        python_callable: Callable[..., Any] | None = None,
        op_args: Items | None = None,
        op_kwargs: Table | None = None,
        code: Text | os.PathLike[str] | None = None,
        python: Text | os.PathLike[str] | None = None,
        framework: Text | None = None,
        num_nodes: Number | None = None,
        processes_per_node: Number | None = None,
        min_workers: Number | None = None,
        max_workers: Number | None = None,
        image: Text | None = None,
        cpu: Quantity | None = None,
        memory: Text | None = None,
        gpu_count: Number | None = None,
        envs: Table | None = None,
        secret_envs: Table | None = None,
        conn_id: Text | None = None,
        deferrable: Switch | None = None,
        wait_for_completion: Switch = True,
        queue_timeout: Duration | None = None,
        startup_timeout: Duration | None = None,
        run_timeout: Duration | None = None,
        stall_timeout: Duration | None = None,
        grace_period: Duration = 30,
        max_preemptions: Number = 3,
        checkpoint_root: Text | os.PathLike[str] | None = None,
        log_ranks: Items | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        marked = describing.marked_shortcuts(python_callable)
        self.job = describing.plain_job(job)
        self.command = command
        self.python_callable = python_callable
        self.op_args: Any = op_args
        self.op_kwargs: Any = op_kwargs
        self.code = code
        self.python = python
        self.framework = marked.get("framework") if framework is None else framework
        self.num_nodes = marked.get("num_nodes") if num_nodes is None else num_nodes
        self.processes_per_node = marked.get("processes_per_node") if processes_per_node is None else processes_per_node
        self.min_workers = min_workers
        self.max_workers = max_workers
        self.image = image
        self.cpu = cpu
        self.memory = memory
        self.gpu_count = gpu_count
        self.envs = envs
        self.secret_envs = secret_envs
        self.conn_id: Any = conn_id
        self.deferrable = deferrable
        self.wait_for_completion = wait_for_completion
        self.queue_timeout = queue_timeout
        self.startup_timeout = startup_timeout
        self.run_timeout = run_timeout
        self.stall_timeout = stall_timeout
        self.grace_period = grace_period
        self.max_preemptions = max_preemptions
        self.checkpoint_root = checkpoint_root
        self.log_ranks = log_ranks
        describing.refuse_literal_secrets(self.task_id, self.job, secret_envs)

    def execute(self, context: Context) -> Any:
        return self._advance(context, None)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        return self._advance(context, Verdict.from_dict(event))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        # The trigger broke, which says nothing about the job.
        details = next_kwargs or {}
        cause = "".join(details.get("traceback") or [str(details.get("error"))])
        return self._advance(context, Verdict(out_of_reach=True, message=cause))

    def on_kill(self) -> None:
        self._killed = True
        if self._deferred_inline:
            signal.raise_signal(signal.SIGINT)
        elif self._stretch:
            self._stretch.interrupt()

    def _advance(self, context: Context, verdict: Verdict | None) -> Any:
        stretch = self._stretch = Stretch(self.log, interrupted=self._killed)
        with invalid_is_final():
            request = self._request(context)
            job = TaskJob(request, self.log)
            try:
                outcome = stretch.run(lambda: job.advance(verdict))
            except BaseException as error:
                was_refused = isinstance(error, InvalidJobError) and job.record and not job.record.checkpoint_dir
                if job.record and job.record.outcome is None and not was_refused:
                    stretch.settle(job.record.ref, request.task, error, runs_again=self._runs_again(context, error))
                raise
        if isinstance(outcome, Done):
            return outcome.value
        self._deferred_inline = stretch.in_test_command
        return self.defer(trigger=JobTrigger(**outcome.to_dict()), method_name="execute_complete")

    def _request(self, context: Context) -> Request:
        ti, settings = context["ti"], Settings.of(self, context["params"])
        if settings.execution_timeout:
            postpone_airflows_timeout(settings.grace_period)
        return Request(
            task=TaskKey.of(ti),
            try_id=str(ti.id),
            max_tries=ti.max_tries,
            started_at=pendulum.instance(ti.start_date),
            store=context["task_state_store"],
            make_spec=lambda: describing.describe_job(self, settings, context),
            conn_id=chosen_conn_id(self.conn_id),
            limits=settings.limits,
            log_ranks=settings.log_ranks,
            max_preemptions=settings.max_preemptions,
            wait=settings.wait_for_completion,
            defer=settings.deferrable,
        )

    def _runs_again(self, context: Context, error: BaseException) -> bool:
        ti = context["ti"]
        # `airflow tasks test` runs try 0 and no other.
        if isinstance(error, (InvalidJobError, AirflowFailException)) or not 0 < ti.try_number <= ti.max_tries:
            return False
        if self.retry_policy is None:
            return True
        decision = self.retry_policy.evaluate(error, ti.try_number, ti.max_tries, context)
        return decision.action != RetryAction.FAIL
