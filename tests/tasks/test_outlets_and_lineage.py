import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from airflow.sdk import Asset, AssetAlias

from airflow_provider_distjob._airflow import lineage
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.sites import script


def reporting(result):
    return script(f"""
        from airflow_provider_distjob import runtime
        runtime.report(step=3, loss=0.5)
        runtime.set_result({result})
    """)


def events_of(dag):
    from airflow.models.asset import AssetEvent
    from airflow.utils.session import create_session
    from sqlalchemy import select

    with create_session() as session:
        events = session.scalars(select(AssetEvent).where(AssetEvent.source_dag_id == dag.dag_id))
        return {event.source_task_id: event.extra for event in events}


def test_the_events_of_outlets_have_the_result_the_metrics_and_the_checkpoint(local_site, run, dag):
    def add_own(context, _):
        context["outlet_events"][model].extra["team"] = "vision"

    model, large, awaited = (Asset(f"{dag.dag_id}-{name}") for name in ("model", "large", "awaited"))
    outlets = [model, AssetAlias(f"{dag.dag_id}-alias")]
    local_site.task(command=reporting({"accuracy": 0.9}), outlets=outlets, post_execute=add_own, deferrable=True)
    submit = local_site.task("submit", command=reporting("'x' * 100_000"), wait_for_completion=False, outlets=[large])
    DistributedJobSensor(task_id="wait", job=submit.output, outlets=[awaited])
    outcome = run()
    events, summary = events_of(dag), outcome.xcom("job_summary")
    made = {"job": summary["name"], "checkpoint_dir": summary["checkpoint_dir"], "metrics": {"loss": 0.5}, "step": 3}
    assert events["job"] == {**made, "result": {"accuracy": 0.9}, "team": "vision"}
    (folder,) = map(str, local_site.root.glob("checkpoints/*/submit/*"))
    assert events["wait"] == {
        **made,
        "job": outcome.value("submit")["name"],
        "checkpoint_dir": folder,
        "result_is_too_large": True,
    }
    assert events["submit"]["checkpoint_dir"] == folder


@pytest.mark.parametrize(
    ("place", "dataset"),
    [
        ("s3://lab@corpus/texts/2024-*/part-?.parquet", ("s3://corpus", "texts")),
        ("s3://corpus/*.parquet", ("s3://corpus", "/")),
        ("gs://lab@models/out/", ("gs://models", "out")),
        ("abfs://blobs@models/a.csv", ("abfss://models@account.dfs.core.windows.net", "a.csv")),
        ("azureml://datastores/store/paths/a/b/", ("azureml://datastores/store", "a/b")),
        ("/data/in.jsonl", ("file", "/data/in.jsonl")),
        ("s3://key:secret@corpus/a", None),
        ("in-the-jobs-code.csv", None),
        (["/an/item"], None),
    ],
)
def test_a_dataset_is_named_by_openlineages_conventions_and_never_by_its_connection(place, dataset, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_BLOBS", json.dumps({"conn_type": "wasb", "login": "account", "password": "key"}))
    found = lineage.lineage_of(SimpleNamespace(inlets=[], outlets=[]), None, [place], [])
    assert [(one.namespace, one.name) for one in found.inputs] == [dataset] * bool(dataset)


DAG_FILE = """
from airflow.sdk import DAG, Asset
from airflow_provider_distjob.operators import DistributedTrainingOperator, RayActorPoolOperator
from airflow_provider_distjob.sensors import DistributedJobSensor

def double(row):
    return {"n": 2 * row["n"]}

with DAG("lineage"):
    RayActorPoolOperator(task_id="pool", actor=double, items="FOLDER/in/*.jsonl", output_path="FOLDER/out.jsonl")
    train = DistributedTrainingOperator(
        task_id="train", command="true", checkpoint_root="FOLDER/saved", outlets=[Asset("file:///model")]
    )
    submit = DistributedTrainingOperator(
        task_id="submit", command="true", checkpoint_root="FOLDER/saved", wait_for_completion=False
    )
    train >> DistributedJobSensor(task_id="see_train", job_task_id="train")
    submit >> DistributedJobSensor(task_id="see_submit", job_task_id="submit")
"""


@pytest.mark.slow
def test_openlineage_gets_a_pools_data_and_a_jobs_checkpoint_beside_its_outlets(database, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/rows.jsonl").write_text('{"n": 1}\n')
    (tmp_path / "lineage.py").write_text(DAG_FILE.replace("FOLDER", str(tmp_path)))
    transport = {"type": "file", "log_file_path": str(tmp_path / "events"), "append": True}
    env = {"AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(transport), "AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path)}
    command = [sys.executable, "-m", "airflow", "dags", "test", "lineage"]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    events = map(json.loads, (tmp_path / "events").read_text().splitlines())
    names = {
        event["job"]["name"]: [[one["name"] for one in event[side]] for side in ("inputs", "outputs")]
        for event in events
        if event["eventType"] == "COMPLETE"
    }
    (checkpoint,) = tmp_path.glob("saved/lineage/train/*")
    assert names["lineage.pool"] == [[f"{tmp_path}/in"], [f"{tmp_path}/out.jsonl"]]
    assert names["lineage.train"] == [[], [str(checkpoint), "/model"]]
    assert names["lineage.see_train"] == names["lineage.submit"] == [[], []]
    assert names["lineage.see_submit"] == [[], [*map(str, tmp_path.glob("saved/lineage/submit/*"))]] != [[], []]
