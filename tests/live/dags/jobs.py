"""Airflow DAGs whose job comes from the run's conf."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_distjob.operators import DistributedTrainingOperator, ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor


def job(**arguments):
    return DistributedTrainingOperator(
        task_id="job",
        job="{{ dag_run.conf.job }}",
        conn_id="{{ dag_run.conf.conn_id }}",
        checkpoint_root="{{ dag_run.conf.checkpoint_root }}",
        deferrable="{{ dag_run.conf.deferrable }}",
        grace_period=5,
        retry_delay=timedelta(0),
        **arguments,
    )


with DAG("retried", render_template_as_native_obj=True):
    job(retries=1)

with DAG("last_try", render_template_as_native_obj=True):
    job()

with DAG("limited", render_template_as_native_obj=True):
    job(execution_timeout=timedelta(seconds=15))

with DAG("sensed", render_template_as_native_obj=True):
    job(retries=1)
    DistributedJobSensor(task_id="running", job_task_id="job", until="running", deferrable=True)
    DistributedJobSensor(task_id="succeeded", job_task_id="job", deferrable=True)

with DAG("resized", render_template_as_native_obj=True):
    job()
    ElasticScaleOperator(task_id="grow", job_task_id="job", by=1, deferrable=True)
