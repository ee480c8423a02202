"""What a DAG file's function needs from Airflow's side when it runs as a real job."""

import os
import pickle

from airflow.sdk import task


class Model:
    weight = 3


def weight_of(text):
    return pickle.loads(bytes.fromhex(text)).weight


def test_what_one_job_pickles_loads_in_another_job_and_in_an_ordinary_task(run):
    @task.distributed_job
    def save():
        return pickle.dumps(Model()).hex()

    @task
    def in_task(text):
        return type(pickle.loads(bytes.fromhex(text))) is Model

    saved = save()
    in_task(saved)
    task.distributed_job(task_id="in_job")(weight_of)(saved)
    outcome = run()
    assert (outcome.value("in_task"), outcome.value("in_job")) == (True, 3)


def test_a_statement_that_stays_behind_is_named_in_the_log_and_envs_outrank_the_file(run, monkeypatch):
    monkeypatch.setenv("MODEL_CACHE", "worker")
    os.environ["MODEL_CACHE"] = "file"

    @task.distributed_job(envs={"MODEL_CACHE": "task"})
    def job():
        return os.environ["MODEL_CACHE"]

    job()
    outcome = run()
    assert outcome.value() == "task"
    assert outcome.logged(r"job: line \d+ of test_functions.py sets MODEL_CACHE, but the job's own value stands")
