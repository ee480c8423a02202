"""Airflow DAGs whose job comes from the run's conf."""

import os
import signal
import time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule, task

from airflow_provider_distjob.operators import DistributedTrainingOperator, ElasticScaleOperator, RayActorPoolOperator
from airflow_provider_distjob.sensors import DistributedJobSensor


def job(**arguments):
    return DistributedTrainingOperator(
        task_id="job",
        job="{{ dag_run.conf.job }}",
        conn_id="{{ dag_run.conf.conn_id }}",
        checkpoint_root="{{ dag_run.conf.checkpoint_root }}",
        deferrable="{{ dag_run.conf.deferrable }}",
        failover_after="{{ dag_run.conf.get('failover_after') }}",
        run_timeout="{{ dag_run.conf.get('run_timeout') }}",
        **{"grace_period": 5, "retry_delay": timedelta(0), **arguments},
    )


def arrange_to_die(context):
    """In the first try, at the step of the submit that the conf names."""
    from airflow_provider_distjob.lifecycle.submission.runner import TaskRunner

    conf, saves, save = context["dag_run"].conf, [], TaskRunner._save
    if conf.get("forgets"):
        context["task_state_store"].clear()

    def die_if(step):
        if conf.get("die_at") == step and context["ti"].try_number == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    async def save_or_die(job, record):
        die_if("after the create" if saves else "before the name is saved")
        if record.phase == "searching" and record.ref.moves:
            die_if("after the withdrawal")
        saves.append(await save(job, record))
        if record.phase == "withdrawing":
            die_if("before the withdrawal")
        die_if("after the name is saved")

    def defer_or_die(operator, **arguments):
        die_if("before deferring")
        defer(operator, **arguments)

    defer = DistributedTrainingOperator.defer
    TaskRunner._save, DistributedTrainingOperator.defer = save_or_die, defer_or_die


def linger_on_resuming(context):
    """So that a test can clear the first try while its worker resumes. It tells the test through a file."""
    signal_file = context["dag_run"].conf.get("linger_file")
    if signal_file and context["ti"].try_number == 1 and context["ti"].xcom_pull(task_ids="job", key="job_ref"):
        Path(signal_file).touch()
        while not context["task"]._killed:
            time.sleep(0.1)


with DAG("chaos", render_template_as_native_obj=True):
    job(retries=20, on_execute_callback=[arrange_to_die, linger_on_resuming])

with DAG("retried", render_template_as_native_obj=True):
    job(retries=1)

with DAG("retried_late", render_template_as_native_obj=True):
    job(retries=1, retry_delay=timedelta(hours=1))

with DAG("last_try", render_template_as_native_obj=True):
    job()

with DAG("limited", render_template_as_native_obj=True):
    job(execution_timeout=timedelta(seconds=15))

with DAG("slow_to_stop", render_template_as_native_obj=True):
    job(execution_timeout=timedelta(seconds=10), grace_period=120)

with DAG("by_policy", render_template_as_native_obj=True):
    if hasattr(RetryAction, "RESCHEDULE"):
        rule = RetryRule(Exception, RetryAction.RESCHEDULE, retry_delay=timedelta(seconds=1), max_reschedules=2)
        job(retry_policy=ExceptionRetryPolicy([rule]))
    else:
        job(retry_policy=ExceptionRetryPolicy([RetryRule(Exception, RetryAction.RETRY)]), retries=2)

with DAG("sensed", render_template_as_native_obj=True):
    job(retries=1)
    DistributedJobSensor(task_id="running", job_task_id="job", until="running", deferrable=True)
    DistributedJobSensor(task_id="succeeded", job_task_id="job", deferrable=True)

with DAG("resized", render_template_as_native_obj=True):
    job()
    ElasticScaleOperator(task_id="grow", job_task_id="job", by=1, deferrable=True)

with DAG("mapped", render_template_as_native_obj=True):
    DistributedTrainingOperator.partial(task_id="job", conn_id="{{ dag_run.conf.conn_id }}", deferrable=True).expand(
        command=task(lambda dag_run: dag_run.conf["commands"], task_id="commands")()
    )


def invert(number, board):
    while number == 40 and not Path(board, "finish").exists():
        time.sleep(0.1)
    time.sleep(0.1)
    return 1 / number


with DAG("pool"):
    RayActorPoolOperator(
        task_id="job",
        conn_id="{{ dag_run.conf.conn_id }}",
        actor=invert,
        actor_kwargs={"board": "{{ dag_run.conf.board }}"},
        items=list(range(41)),
        num_workers=1,
        on_error="collect",
        deferrable=True,
    )
