"""The task that resizes a running job."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import pendulum
from airflow.sdk import Context

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.execution import clear_mark_of
from airflow_provider_distjob._airflow.non_retryable import NonRetryableScaleError, no_retry_if_invalid
from airflow_provider_distjob._airflow.services import TaskStateStore
from airflow_provider_distjob._airflow.settings import TaskSettings, conn_id_or_default, valid_arguments
from airflow_provider_distjob._airflow.targets import ExistingJobOperator
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.builders.base import Duration, JobBuilder, Number, Table, Text
from airflow_provider_distjob.builders.job import canonical_keys, split_kind
from airflow_provider_distjob.builders.kinds import kind_named
from airflow_provider_distjob.builders.loading import plain_job
from airflow_provider_distjob.builders.resolving import fill_params
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.resize.clusters import ClusterResizeRequest, plan_cluster_resize
from airflow_provider_distjob.lifecycle.resize.jobs import JobResizeRequest, scale
from airflow_provider_distjob.lifecycle.scale_record import SCALE_RECORD_KEY, ScaleRecord
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.framework_options import ScaleOptions
from airflow_provider_distjob.spec.options import AUTO
from airflow_provider_distjob.spec.ref import digest
from airflow_provider_distjob.spec.scaling import CLUSTER_SECONDS, JOB_SECONDS, NO_WORKERS, ScaleArguments
from airflow_provider_distjob.spec.size import HostChangeScript
from airflow_provider_distjob.triggers import ScaleTrigger


class ElasticScaleOperator(ExistingJobOperator):
    """Resizes a running job or actor pool, and returns ``{"before": ..., "after": ...}`` once it has the new size.

    The job is changed only once, however often the task is retried. If the new size is not reached in time, the job
    continues at its old size and the task fails with the reason.

    :param job_task_id: the task of this run whose job to resize. It waits for that job to run.
    :param job_map_index: which instance, if that task is mapped.
    :param job: instead, a job reference, or a job's name.
    :param conn_id: where to look a name or a compute up.
    :param workers: the new number of workers, or ``"auto"`` for as many more as fit.
    :param by: instead, how many to add; or to remove, if negative.
    :param request: instead, a ``ScaleInETJobBuilder`` or a ``ScaleOutETJobBuilder``, or its ``Job``.
    :param compute: in place of a job, an Azure ML cluster, whose minimum nodes ``workers`` sets.
    :param max_workers: that cluster's maximum nodes.
    :param scale_timeout: the longest that the change may take. Default 10 minutes, and 30 for a cluster.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = (*ExistingJobOperator.template_fields, "request", *ScaleArguments.model_fields)
    ui_color = "#fbeed5"

    def __init__(
        self,
        *,
        workers: Number | None = None,
        by: Number | None = None,
        request: JobBuilder | Table | None = None,
        compute: Text | None = None,
        max_workers: Number | None = None,
        scale_timeout: Duration | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.workers = workers
        self.by = by
        self.request = plain_job(request)
        self.compute = compute
        self.max_workers = max_workers
        self.scale_timeout = scale_timeout

    def execute(self, context: Context) -> dict[str, int]:
        return self._scale(context, may_defer=True, is_starting=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> dict[str, int]:
        if not self._is_own_event(event, context, "sizes", "kind"):
            return self._scale(context, may_defer=True)
        check_version("scale trigger's event", event["version"], 1)
        if "error" in event:
            error_type = {"refused": NonRetryableScaleError, "failed": ScaleError}.get(event["kind"], BackendError)
            raise error_type(event["error"])
        return self._finish(event["sizes"], context)

    def _resume_without_trigger(self, context: Context, cause: str) -> dict[str, int]:
        self.log.warning("This worker takes over from the trigger, which says: %s", cause)
        return self._scale(context, may_defer=False)

    def _scale(self, context: Context, *, may_defer: bool, is_starting: bool = False) -> dict[str, int]:
        """Resize the job. Repeating this is safe, because the job records who requested each change."""
        with no_retry_if_invalid(NonRetryableScaleError):
            settings = TaskSettings.of(self, context["params"])
            resize = self._resize_request(context, settings)
            if is_starting and isinstance(resize, JobResizeRequest):
                self._start_progress(resize.target)
            if settings.deferrable and may_defer:
                self._defer_to(ScaleTrigger(**resize.to_dict()), context)
            sdk.postpone_execution_timeout(0)
            return self._finish(self._run(lambda: scale(resize, self._services)), context)

    async def _save_record(self, context: Context, cluster_size: tuple[int, int] | None = None) -> ScaleRecord:
        store = TaskStateStore(context["task_state_store"])
        saved = await retry_transient(lambda: store.get(SCALE_RECORD_KEY), self.log, "read the task's state")
        earlier = ScaleRecord.from_dict(saved) if saved else None
        record = ScaleRecord.for_try(earlier, context["ti"].max_tries, clear_mark_of(context))
        record = record.model_copy(update={"before": record.before or cluster_size})
        await retry_transient(lambda: store.set(SCALE_RECORD_KEY, record.to_dict()), self.log, "save the task's state")
        return record

    def _resize_request(self, context: Context, settings: TaskSettings) -> JobResizeRequest | ClusterResizeRequest:
        ti = context["ti"]
        arguments = ScaleArguments.model_construct(**valid_arguments(ScaleArguments, self, context["params"]))
        sign, request = self._builder_options(context) if self.request is not None else (0, None)
        job = self.job
        if job is None and request and not settings.job_task_id:
            job = request.name
        refuse(f"The task {self.task_id}", self._conflicts(arguments, [job, settings.job_task_id, arguments.compute]))
        timeout = settings.execution_timeout
        deadline = self._started_at(context) + pendulum.duration(seconds=timeout) if timeout else None
        if arguments.compute:
            seconds = min(arguments.scale_timeout or CLUSTER_SECONDS, timeout or float("inf"))
            conn_id = conn_id_or_default(self.conn_id)
            resize = self._run(lambda: plan_cluster_resize(conn_id, arguments, time.time() + seconds, self._services))
            before = self._run(lambda: self._save_record(context, resize.before)).before
            return resize.model_copy(update={"before": before, "try_id": str(ti.id)})
        return JobResizeRequest(
            target=self._watch_request(job, ti, settings, until="running", deadline=deadline),
            try_id=str(ti.id),
            asker=digest(f"{TaskKey.of(ti).to_dict()} {self._run(lambda: self._save_record(context)).request_id}", 16),
            attempt=digest(f"{ti.id} {ti.start_date}"),
            workers=arguments.workers,
            by=sign * request.count if request else arguments.by or 0,
            seconds=arguments.scale_timeout or (request.timeout if request else JOB_SECONDS),
            tries=1 + (request.retry if request else 0),
            notice=HostChangeScript(script=request.script, envs=request.envs) if request and request.script else None,
        )

    def _builder_options(self, context: Context) -> tuple[int, ScaleOptions]:
        request = plain_job(self.request)
        kind, given = split_kind(request) if isinstance(request, Mapping) else (None, {})
        if kind is None or kind_named(kind).options is not ScaleOptions:
            raise InvalidJobError("request must come from a ScaleInETJobBuilder or a ScaleOutETJobBuilder.")
        given = fill_params(canonical_keys(given, ScaleOptions.model_fields, "The request"), context["params"], {})
        valid, problems = check_options(ScaleOptions, given, rendered=True)
        if valid.get("envs") and "script" not in valid:
            problems.append("envs are for its script, and it has none.")
        refuse("The request", problems)
        return 1 if kind_named(kind).name == "scaleout" else -1, ScaleOptions.model_construct(**valid)

    def _conflicts(self, arguments: ScaleArguments, targets: list[Any]) -> list[str]:
        problems = []
        changes = [value for value in (arguments.workers, arguments.by, self.request) if value is not None]
        if len([target for target in targets if target is not None]) != 1:
            problems.append("give one of job_task_id, job and compute.")
        if arguments.compute:
            is_absolute = arguments.by is None and self.request is None and arguments.workers != AUTO
            if not is_absolute or (not changes and arguments.max_workers is None):
                problems.append("a compute takes numbers for workers and max_workers.")
            return problems
        if len(changes) != 1:
            problems.append("give one of workers, by and request.")
        if arguments.workers == 0:
            problems.append(NO_WORKERS)
        if arguments.max_workers is not None:
            problems.append("max_workers is for a compute. A job's range is set when it is submitted.")
        return problems

    def _finish(self, sizes: dict[str, int], context: Context) -> dict[str, int]:
        if sizes["before"] != sizes["after"]:
            self._services.record_resize(TaskKey.of(context["ti"]))
        return sizes
