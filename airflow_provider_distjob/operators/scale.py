"""The task that resizes a running job."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum

from airflow_provider_distjob._airflow import refusals, sdk
from airflow_provider_distjob._airflow.execution import clear_mark_of
from airflow_provider_distjob._airflow.metrics import record_resize
from airflow_provider_distjob._airflow.services import TaskStateStore
from airflow_provider_distjob._airflow.settings import Settings, chosen_conn_id
from airflow_provider_distjob._airflow.targets import TargetsAJob
from airflow_provider_distjob._airflow.templating import KeepsPlainText
from airflow_provider_distjob.backends.retry import retry_transient
from airflow_provider_distjob.builders.job import split_kind, standard_names
from airflow_provider_distjob.builders.kinds import kind_named
from airflow_provider_distjob.builders.resolving import fill_params
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError, ScaleError
from airflow_provider_distjob.lifecycle.resize.clusters import ClusterResizeRequest, plan_cluster_resize
from airflow_provider_distjob.lifecycle.resize.jobs import JobResizeRequest, scale
from airflow_provider_distjob.lifecycle.scale_record import SCALE_RECORD_KEY, ScaleRecord
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.operators.describing import plain_job
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.framework_options import ScaleOptions
from airflow_provider_distjob.spec.options import AUTO
from airflow_provider_distjob.spec.ref import digest
from airflow_provider_distjob.spec.scaling import CLUSTER_SECONDS, JOB_SECONDS, NO_WORKERS, ScaleArguments
from airflow_provider_distjob.spec.size import HostChangeScript
from airflow_provider_distjob.triggers import ScaleTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import JobBuilder, Number, Table, Text
    from airflow_provider_distjob.operators.base import Duration


class ElasticScaleOperator(KeepsPlainText, TargetsAJob):
    """Resizes a running job or actor pool, and returns ``{"before": ..., "after": ...}`` once the new size is real.

    It changes the job once, however often it is retried. If the new size cannot be had in time, the job goes on at its
    old one and the task fails with the reason.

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

    template_fields: Sequence[str] = (*TargetsAJob.template_fields, "request", *ScaleArguments.model_fields)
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
        return self._scale(context, may_defer=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> dict[str, int]:
        if not self._is_own_event(event, context, "sizes", "kind"):
            return self._scale(context, may_defer=True)
        check_version("scale trigger's event", event["version"], 1)
        if "error" in event:
            error_type = {"refused": refusals.ScaleError, "failed": ScaleError}.get(event["kind"], BackendError)
            raise error_type(event["error"])
        return _counted(event["sizes"], context)

    def _resume_without_trigger(self, context: Context, cause: str) -> dict[str, int]:
        self.log.warning("This worker takes over from the trigger, which says: %s", cause)
        return self._scale(context, may_defer=False)

    def _scale(self, context: Context, *, may_defer: bool) -> dict[str, int]:
        """Safe to repeat, since the job remembers who has asked for each change."""
        with refusals.invalid_is_final(refusals.ScaleError):
            settings = Settings.of(self, context["params"])
            order = self._order(context, settings)
            if settings.deferrable and may_defer:
                self._defer_to(ScaleTrigger(**order.to_dict()), context)
            sdk.postpone_airflows_timeout(0)
            return _counted(self._run(lambda: scale(order, self._services)), context)

    async def _record(self, context: Context, cluster_size: tuple[int, int] | None = None) -> ScaleRecord:
        store = TaskStateStore(context["task_state_store"])
        saved = await retry_transient(lambda: store.get(SCALE_RECORD_KEY), self.log, "read the task's state")
        earlier = ScaleRecord.from_dict(saved) if saved else None
        record = ScaleRecord.for_try(earlier, context["ti"].max_tries, clear_mark_of(context))
        record = record.model_copy(update={"before": record.before or cluster_size})
        await retry_transient(lambda: store.set(SCALE_RECORD_KEY, record.to_dict()), self.log, "save the task's state")
        return record

    def _order(self, context: Context, settings: Settings) -> JobResizeRequest | ClusterResizeRequest:
        given = fill_params({name: getattr(self, name) for name in ScaleArguments.model_fields}, context["params"], {})
        valid, problems = check_options(ScaleArguments, given, rendered=True)
        refuse(f"The task {self.task_id}", problems)
        arguments, ti = ScaleArguments.model_construct(**valid), context["ti"]
        sign, request = self._request(context) if self.request is not None else (0, None)
        job = self.job if self.job is not None or settings.job_task_id else request.name if request else None
        refuse(f"The task {self.task_id}", self._conflicts(arguments, [job, settings.job_task_id, arguments.compute]))
        allowed = settings.execution_timeout
        deadline = self._started_at(context) + pendulum.duration(seconds=allowed) if allowed else None
        if arguments.compute:
            seconds = min(arguments.scale_timeout or CLUSTER_SECONDS, allowed or float("inf"))
            conn_id = chosen_conn_id(self.conn_id)
            order = self._run(lambda: plan_cluster_resize(conn_id, arguments, time.time() + seconds, self._services))
            before = self._run(lambda: self._record(context, order.before)).before
            return order.model_copy(update={"before": before, "try_id": str(ti.id)})
        return JobResizeRequest(
            target=self._target(job, TaskKey.of(ti), settings, until="running", deadline=deadline),
            try_id=str(ti.id),
            asker=digest(f"{TaskKey.of(ti).to_dict()} {self._run(lambda: self._record(context)).request_id}", 16),
            attempt=digest(f"{ti.id} {ti.start_date}"),
            workers=arguments.workers,
            by=sign * request.count if request else arguments.by or 0,
            seconds=arguments.scale_timeout or (request.timeout if request else JOB_SECONDS),
            tries=1 + (request.retry if request else 0),
            notice=HostChangeScript(script=request.script, envs=request.envs) if request and request.script else None,
        )

    def _request(self, context: Context) -> tuple[int, ScaleOptions]:
        request = plain_job(self.request)
        kind, given = split_kind(request) if isinstance(request, Mapping) else (None, {})
        if kind is None or kind_named(kind).options is not ScaleOptions:
            raise InvalidJobError("request must come from a ScaleInETJobBuilder or a ScaleOutETJobBuilder.")
        given = fill_params(standard_names(given, ScaleOptions.model_fields, "The request"), context["params"], {})
        valid, problems = check_options(ScaleOptions, given, rendered=True)
        problems += ["envs are for its script, and it has none."] * bool(valid.get("envs") and "script" not in valid)
        refuse("The request", problems)
        return 1 if kind_named(kind).name == "scaleout" else -1, ScaleOptions.model_construct(**valid)

    def _conflicts(self, arguments: ScaleArguments, targets: list[Any]) -> list[str]:
        changes = [value for value in (arguments.workers, arguments.by, self.request) if value is not None]
        problems = ["give one of job_task_id, job and compute."] * (sum(one is not None for one in targets) != 1)
        if arguments.compute:
            is_plain = arguments.by is None and self.request is None and arguments.workers != AUTO
            is_given = changes or arguments.max_workers is not None
            return problems + ["a compute takes numbers for workers and max_workers."] * (not (is_plain and is_given))
        problems += ["give one of workers, by and request."] * (len(changes) != 1)
        problems += [NO_WORKERS] * (arguments.workers == 0)
        return problems + ["max_workers is for a compute. A job's range is set when it is submitted."] * (
            arguments.max_workers is not None
        )


def _counted(sizes: dict[str, int], context: Context) -> dict[str, int]:
    if sizes["before"] != sizes["after"]:
        record_resize(TaskKey.of(context["ti"]))
    return sizes
