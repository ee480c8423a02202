"""The base of the operators that submit and own a job."""

import asyncio
import copy
import difflib
import functools
import math
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowTaskTimeout

from airflow_provider_distjob._airflow import lineage, outlets, sdk
from airflow_provider_distjob._airflow.conn_id_list import entries_of, plain_conn_id
from airflow_provider_distjob._airflow.execution import LifecycleOperator, WorkerStoppedError, clear_mark_of
from airflow_provider_distjob._airflow.executors import ephemeral_worker
from airflow_provider_distjob._airflow.links import JOB_LINKS
from airflow_provider_distjob._airflow.non_retryable import no_retry_if_invalid
from airflow_provider_distjob._airflow.services import TaskStateStore
from airflow_provider_distjob._airflow.settings import TaskSettings, checkpoint_root_or_default
from airflow_provider_distjob.builders.base import Duration, Items, Number, Switch, Table, Text
from airflow_provider_distjob.builders.job import canonical_keys, split_kind
from airflow_provider_distjob.builders.loading import plain_job
from airflow_provider_distjob.builders.requirements import project_folder
from airflow_provider_distjob.builders.resolving import code_folder_of, resolve, with_overrides
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.services import TaskKey
from airflow_provider_distjob.lifecycle.submission import interruption
from airflow_provider_distjob.lifecycle.submission.places import Place, naming_entry
from airflow_provider_distjob.lifecycle.submission.record import TaskRecord
from airflow_provider_distjob.lifecycle.submission.runner import Done, TaskRunner
from airflow_provider_distjob.lifecycle.submission.states import CurrentTry, TaskStatus
from airflow_provider_distjob.lifecycle.submission.submitter import JobRequest
from airflow_provider_distjob.lifecycle.verdict import Verdict, WatchProblem
from airflow_provider_distjob.spec.checking import refuse
from airflow_provider_distjob.spec.job import JobSpec, ShippedFunction
from airflow_provider_distjob.spec.paths import remove_extracted, zip_file_around
from airflow_provider_distjob.spec.secrets import kubernetes_secrets, literal_secrets, passwords_in_requirements
from airflow_provider_distjob.triggers import JobTrigger

_STOP_WAIT_SECONDS = 60
_FAILOVER_SECONDS = 10 * 60
_TYPING_ERROR = 0.9
"""No job option is this similar to an argument."""
_SAME_AT_EVERY_PLACE = (
    *("deferrable", "wait_for_completion", "log_ranks", "queue_timeout", "execution_timeout", "max_preemptions"),
    *("name", "python_callable", "actor", "retries", "retry_delay", "pool", "executor", "executor_config"),
)


class JobOperator(LifecycleOperator):
    """Submits the job that a subclass describes. See ``DistributedTrainingOperator`` for the arguments."""

    template_fields: Sequence[str] = (
        *("code", "requirements", "python", "envs", "secret_envs"),
        *("conn_id", "deferrable", "wait_for_completion", "queue_timeout", "startup_timeout", "run_timeout"),
        *("stall_timeout", "grace_period", "max_preemptions", "checkpoint_root", "log_ranks", "failover_after"),
        "rank_stall_timeout",
    )

    operator_extra_links = JOB_LINKS

    _deferred_inline = False
    _job_overrides: Mapping[str, Any] = {}
    """The job options that an entry of ``conn_id`` sets. They take precedence over the task's arguments."""

    def __init__(
        self,
        *,
        code: Text | os.PathLike[str] | None = None,
        requirements: Items | os.PathLike[str] | None = None,
        python: Text | os.PathLike[str] | None = None,
        envs: Table | None = None,
        secret_envs: Table | None = None,
        conn_id: Text | Items | None = None,
        failover_after: Duration | None = None,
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
        rank_stall_timeout: Duration | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.code = code
        self.requirements = requirements
        self.python = python
        self.envs = envs
        self.secret_envs = secret_envs
        self.conn_id: Any = plain_conn_id(conn_id)
        self.failover_after = failover_after
        self.deferrable = deferrable
        self.wait_for_completion = wait_for_completion
        self.queue_timeout = queue_timeout
        self.startup_timeout = startup_timeout
        self.run_timeout = run_timeout
        self.stall_timeout = stall_timeout
        self.rank_stall_timeout = rank_stall_timeout
        self.grace_period = grace_period
        self.max_preemptions = max_preemptions
        self.checkpoint_root = checkpoint_root
        self.log_ranks = log_ranks
        refuse(f"The task {self.task_id}", literal_secrets(secret_envs) + passwords_in_requirements(requirements))
        for entry in self.conn_id if isinstance(self.conn_id, list) else [self.conn_id]:
            self._refuse_secrets_in(entry)
            self._refuse_secrets_in(isinstance(entry, dict) and entry.get("job"))

    def execute(self, context: Context) -> Any:
        return self._advance(context, None, is_starting=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> Any:
        is_own = self._is_own_event(event, context, "result_at")
        return self._advance(context, Verdict.from_dict(event) if is_own else None)

    def on_kill(self) -> None:
        super().on_kill()
        if self._deferred_inline:
            signal.raise_signal(signal.SIGINT)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return lineage.lineage_of(self, task_instance, *self._data_places())

    def _data_places(self) -> tuple[Sequence[object], Sequence[object]]:
        """The paths or URLs of what the job reads, and of what it writes."""
        return [], [self._summary.get("checkpoint_dir")] if "state" in self._summary else []

    def _resume_without_trigger(self, context: Context, cause: str) -> Any:
        return self._advance(context, Verdict(problem=WatchProblem.CRASHED, message=cause))

    def _refuse_secrets_in(self, job: object) -> None:
        """Call this at parse time, because Airflow stores a task's arguments before the task runs."""
        if isinstance(job, dict):
            options = canonical_keys(job, ["secret_envs", "requirements", "companions"], "The job")
            passwords = passwords_in_requirements(options.get("requirements"))
            passwords += kubernetes_secrets(options.get("companions"))
            refuse(f"The task {self.task_id}", literal_secrets(options.get("secret_envs")) + passwords)

    def _build_spec(self, settings: TaskSettings, context: Context) -> JobSpec:
        raise NotImplementedError

    @property
    def _dag_folder(self) -> Path:
        return Path(self.dag.fileloc).absolute().parent

    def _places(self, context: Context) -> list[Place]:
        entries, places = entries_of(self.conn_id), []
        for number, entry in enumerate(entries):
            with naming_entry(number, entry.conn_id, is_one_of_several=bool(entry.arguments)):
                task = self._with_arguments(entry.arguments) if entry.arguments else self
                settings = TaskSettings.of(task, context["params"])
            make_spec = functools.partial(sdk.call, task._build_spec, settings, context)
            failover_after = (settings.failover_after or _FAILOVER_SECONDS) if len(entries) > 1 else None
            places.append(Place(entry.conn_id, make_spec, settings.limits, failover_after))
        return places

    def _with_arguments(self, given: Mapping[str, Any]) -> Self:
        """This task as it is at one place. A key that is none of its arguments is an option of its job."""
        given = canonical_keys(given, [*self.template_fields, *_SAME_AT_EVERY_PLACE], "The entry")
        if fixed := [name for name in _SAME_AT_EVERY_PLACE if name in given]:
            raise InvalidJobError(f"{fixed[0]} cannot differ between places. Give it to the task itself.")
        arguments = {name: value for name, value in given.items() if name in self.template_fields}
        options = {name: value for name, value in given.items() if name not in arguments}
        for name in options:
            if close := difflib.get_close_matches(name, self.template_fields, n=1, cutoff=_TYPING_ERROR):
                raise InvalidJobError(f"{name}: unknown argument; did you mean {close[0]!r}?")
        job = plain_job(arguments.get("job"))
        if isinstance(job, Mapping) and split_kind(job)[0] is None:
            options = {**arguments.pop("job"), **options}
        task = copy.copy(self)
        own = {name: getattr(self, name) for name in arguments}
        vars(task).update(with_overrides(own, arguments), _job_overrides=options)
        return task

    def _resolve(
        self,
        job: Mapping[str, Any],
        shortcuts: Mapping[str, Any],
        settings: TaskSettings,
        context: Context,
        function: ShippedFunction | None,
    ) -> JobSpec:
        return resolve(
            job,
            with_overrides(shortcuts, self._job_overrides),
            params=context["params"],
            function=function,
            code=settings.code,
            base_folder=self._dag_folder,
            is_base_folder_replaced=sdk.is_in_versioned_bundle(context) or bool(zip_file_around(self._dag_folder)),
            python=settings.python,
            checkpoint_root=checkpoint_root_or_default(settings.checkpoint_root),
            limits=settings.limits,
            grace_period=settings.grace_period,
            max_preemptions=settings.max_preemptions,
        )

    def _shipping_options(self, settings: TaskSettings, job: Mapping[str, Any]) -> dict[str, Any]:
        """The folders from which the DAG imports its modules, those that are shipped, and the job's own variables."""
        folders, relative = [self._dag_folder], Path(self.dag.relative_fileloc or "")
        if relative.parts and not relative.is_absolute():
            # Airflow also puts the root of the DAG's bundle on the import path.
            folders += Path(self.dag.fileloc).absolute().parents[len(relative.parts) - 1 : len(relative.parts)]
        own = canonical_keys(job, ["envs", "secret_envs", "requirements"], "The job")
        requirements = own.get("requirements") if self.requirements is None else self.requirements
        code = code_folder_of(settings.code, requirements, self._dag_folder)
        project = project_folder(requirements, self._dag_folder)
        shipped = list(filter(None, [code, project, project and project / "src"]))
        tables = [self.envs, self.secret_envs, own.get("envs"), own.get("secret_envs")]
        envs = [str(name) for table in tables if isinstance(table, Mapping) for name in table]
        return {"project_folders": folders, "code_folders": shipped, "envs": envs}

    def _advance(self, context: Context, event: Verdict | None, *, is_starting: bool = False) -> Any:
        with no_retry_if_invalid():
            runner = self._runner(context, is_starting=is_starting)
            try:
                outcome = self._run(lambda: runner.run(event))
            except BaseException as error:
                if (record := runner.record) and record.may_be_live:
                    stopping = self._stop_if_abandoned(record, context, error)
                    asyncio.run(interruption.warn_if_stop_fails(stopping, record.ref, _STOP_WAIT_SECONDS, self.log))
                raise
            finally:
                self._summary = runner.summary
                remove_extracted()
        if isinstance(outcome, Done):
            outlets.fill_events(self.outlets, context, outcome.value, self._summary)
            return outcome.value
        self._deferred_inline = sdk.in_test_command()
        return self._defer_to(JobTrigger(**outcome.to_dict()), context)

    def _runner(self, context: Context, *, is_starting: bool) -> TaskRunner:
        ti, settings = context["ti"], TaskSettings.of(self, context["params"])
        if settings.execution_timeout:
            sdk.postpone_execution_timeout(settings.grace_period)
        places = self._places(context)
        if is_starting:
            self._warn_of_idle_failover(places, settings)
        request = JobRequest(
            task=TaskKey.of(ti),
            started_at=self._started_at(context),
            places=places,
            log_ranks=settings.log_ranks,
            max_preemptions=settings.max_preemptions,
            wait=settings.wait_for_completion,
        )
        current = CurrentTry(
            id=str(ti.id),
            max_tries=ti.max_tries,
            clear_mark=clear_mark_of(context),
            conn_ids=tuple(place.conn_id for place in places),
            deferrable=settings.deferrable,
            is_starting=is_starting,
            has_all_retries=ti.max_tries - (ti.try_number - 1) == (self.retries or 0),
            is_test_command=sdk.in_test_command(),
            ephemeral_worker=ephemeral_worker(),
        )
        return TaskRunner(request, current, TaskStateStore(context["task_state_store"]), self._services)

    def _warn_of_idle_failover(self, places: Sequence[Place], settings: TaskSettings) -> None:
        first = places[0].failover_after
        if first is None and settings.failover_after:
            self.log.warning("failover_after has no effect, since conn_id names only one place.")
        if first and first >= (settings.queue_timeout or math.inf):
            self.log.warning("queue_timeout ends the wait before failover_after (%s) can move it.", duration(first))

    async def _stop_if_abandoned(self, record: TaskRecord, context: Context, error: BaseException) -> None:
        """Stop the job if a user asked for that or no retry will follow. Otherwise leave it for the next try."""
        if isinstance(error, (WorkerStoppedError, KeyboardInterrupt)) and sdk.in_test_command():
            status = TaskStatus(None, ending="was interrupted")
        elif isinstance(error, AirflowTaskTimeout):
            status = TaskStatus(None, ending="reached its execution_timeout")
        else:
            task, store = TaskKey.of(context["ti"]), TaskStateStore(context["task_state_store"])
            runs_again = self._will_run_again(context, error)
            status = await interruption.status_after_error(
                record.ref, task, store, self._services, runs_again=runs_again
            )
        if not await interruption.stop_if_abandoned(record, status, self._services):
            self.log.warning("%s is left as it is, for the next try to pick up.", record.ref.submission)

    def _will_run_again(self, context: Context, error: BaseException) -> bool:
        ti = context["ti"]
        # `airflow tasks test` runs only try 0, and never retries.
        if isinstance(error, (InvalidJobError, AirflowFailException)) or not ti.try_number:
            return False
        policy = self.retry_policy
        action = policy.evaluate(error, ti.try_number, ti.max_tries, context).action.value if policy else "default"
        # From Airflow 3.4 a policy can reschedule the try, which does not use up a retry.
        return action == "reschedule" or (action != "fail" and ti.try_number <= ti.max_tries)
