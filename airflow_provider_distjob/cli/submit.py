"""The commands ``render`` and ``run``, which build a job's spec outside a DAG run, through the task's own code."""

import asyncio
import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self, cast

import jinja2
import pendulum
import yaml
from airflow.sdk import DAG, Context, XComArg, macros
from airflow.sdk.exceptions import AirflowException, ParamValidationError
from airflow.utils.cli import get_bagged_dag

from airflow_provider_distjob.cli.console import command, console_services, show
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.lifecycle import client, generations
from airflow_provider_distjob.lifecycle.submission.failover import entry_name, place_name
from airflow_provider_distjob.lifecycle.submission.places import Place, naming_entry
from airflow_provider_distjob.operators import DistributedTrainingOperator
from airflow_provider_distjob.operators.base import JobOperator
from airflow_provider_distjob.spec.fields import MASK, suggestion
from airflow_provider_distjob.spec.job import JobSpec


@command
async def render(args: Namespace) -> None:
    if (args.job_file is None) == (args.task is None):
        raise InvalidJobError("Give either a job file, or --task DAG_ID TASK_ID.")
    if args.task and args.code:
        raise InvalidJobError("--code is for a job file. A task has its own.")
    task = _task_of_dag(*args.task) if args.task else _task_of_file(args.job_file, args.code)
    places, shown = await asyncio.to_thread(places_of, task, args.params, is_dry_run=True), []
    is_list, services = len(places) > 1, console_services()
    numbered = list(enumerate(places))
    if args.is_conn_id_given:
        own = [(number, place) for number, place in numbered if place.conn_id == args.conn_id]
        if is_list and not own:
            names = ", ".join(place_name(place.conn_id) for place in places)
            raise InvalidJobError(f"--conn-id is {args.conn_id!r}, but must be one of the task's places: {names}.")
        numbered = own or [(0, replace(places[0], conn_id=args.conn_id))]
    for number, place in numbered:
        if is_list:
            services.log.info("%s:", entry_name(number, place.conn_id))
        with naming_entry(number, place.conn_id, is_one_of_several=is_list):
            shown.append((number, place.conn_id, await client.dry_run(await _spec(place), place.conn_id, services)))
    if args.output == "json":
        by_place = [{"conn_id": conn_id, "documents": documents} for _, conn_id, documents in shown]
        show(by_place if len(shown) > 1 else shown[0][2], args.output)
        return
    for number, conn_id, documents in shown:
        if is_list:
            print(f"# {entry_name(number, conn_id)}".replace("\n", " "))
        yaml.safe_dump_all(documents, sys.stdout, sort_keys=False, allow_unicode=True, explicit_start=is_list)


@command
async def run(args: Namespace) -> None:
    services, task = console_services(), _task_of_file(args.job_file, args.code)
    (place,) = await asyncio.to_thread(places_of, task, args.params, is_dry_run=False)
    spec = await _spec(place)
    submitting = asyncio.ensure_future(client.submit(spec, args.conn_id, services))
    try:
        ref = await asyncio.shield(submitting)
        row = {"job": ref.name} if args.detach else {"job": ref.name, "result": await client.wait(ref, services)}
    except asyncio.CancelledError:
        services.log.warning("Stopping the job. Ctrl-C once more leaves it as it is.")
        await generations.cancel(await submitting, "its command was interrupted", services)
        raise
    finally:
        # A job that we render expires by itself, and until then its log can be read. A manifest may never expire.
        if spec.options.manifest and not args.detach and _has_result(submitting):
            await client.release(submitting.result(), services)
    show([row], args.output)


def _has_result(future: asyncio.Future[Any]) -> bool:
    return future.done() and not future.cancelled() and not future.exception()


class _Masked(jinja2.ChainableUndefined):
    """Renders as ``***`` the values that exist only in a DAG run, or that may be secret."""

    def __str__(self) -> str:
        return MASK

    def __call__(self, *args: Any, **kwargs: Any) -> Self:  # type: ignore[override]
        return self


def _task_of_file(name: str, code: str | None) -> JobOperator:
    dag = DAG("distjob")
    dag.fileloc = str(Path.cwd() / "dag.py")
    return DistributedTrainingOperator(task_id="job", dag=dag, job=Path(name).absolute(), code=code)


def _task_of_dag(dag_id: str, task_id: str) -> JobOperator:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            tasks = get_bagged_dag(None, dag_id).task_dict
    except AirflowException as error:
        raise InvalidJobError(str(error)) from None
    job_tasks = {name: task for name, task in tasks.items() if isinstance(task, JobOperator)}
    if task_id not in job_tasks:
        hint = suggestion(task_id, job_tasks) if job_tasks else "it has none."
        raise InvalidJobError(f"{task_id!r} is no unmapped task of {dag_id} that submits a job; {hint}")
    return job_tasks[task_id]


def places_of(task: JobOperator, params: str | None, *, is_dry_run: bool) -> list[Place]:
    for field in task.template_fields:
        setattr(task, field, _replace_outputs(getattr(task, field)))
    context = _context(task, params, is_dry_run)
    with _explaining_templates():
        task.render_template_fields(context)
    return task._places(context)


async def _spec(place: Place) -> JobSpec:
    with _explaining_templates():  # A job file's own templates are rendered only now.
        return await place.make_spec()


@contextlib.contextmanager
def _explaining_templates() -> Iterator[None]:
    try:
        yield
    except (jinja2.TemplateError, TypeError) as error:
        advice = [*getattr(error, "__notes__", ())]
        if not isinstance(error, jinja2.TemplateSyntaxError):
            advice.append("Give params with --params. Variables and connections can be read only in a task.")
        raise InvalidJobError(f"A template cannot be rendered here: {error}. {' '.join(advice)}".strip()) from None


def _context(task: JobOperator, given: str | None, is_dry_run: bool) -> Context:
    params, now = task.params, pendulum.now("UTC")
    try:
        params.update(conf := dict(json.loads(given or "{}")))
        values = params.validate()  # type: ignore[union-attr]
    except (ValueError, TypeError, ParamValidationError) as error:
        raise InvalidJobError(f"--params is {given!r}, but must be a JSON object of valid params: {error}") from None
    run = {"run_id": "by-hand", **dict.fromkeys(["logical_date", "data_interval_start", "data_interval_end"], now)}
    context = {
        **run,
        "ds": now.to_date_string(),
        "ds_nodash": now.format("YYYYMMDD"),
        "ts": now.isoformat(),
        "macros": macros,
        "dag": task.dag,
        "task": task,
        "params": values,
        "dag_run": SimpleNamespace(conf=conf, **run),
    }
    if is_dry_run:
        context.update(dict.fromkeys(["var", "conn", "ti", "task_instance"], _Masked()))
    return cast("Context", context)


def _replace_outputs(value: Any) -> Any:
    if isinstance(value, XComArg):
        return f"<output of {', '.join(task.task_id for task, _ in value.iter_references())}>"
    if isinstance(value, Mapping):
        return {key: _replace_outputs(item) for key, item in value.items()}
    return [_replace_outputs(item) for item in value] if isinstance(value, (list, tuple)) else value
