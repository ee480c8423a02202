"""Pools over files, through Airflow. tests/unit has the formats in detail."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import ObjectStoragePath

from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.operators import RayActorPoolOperator
from tests.support.sites import assert_nothing_left, oldest_python


def pool(site, task_id="job", **arguments):
    return RayActorPoolOperator(task_id=task_id, conn_id=site.conn_id, **{"num_workers": 2, **arguments})


def put(store, key, **columns):
    pq.write_table(pa.table(columns), content := io.BytesIO(), row_group_size=700)
    store.client.put(key, content.getvalue())


def lengths(frame):
    if (frame["id"] == 1234).any():
        raise ValueError("a bad row")
    assert not [name for name in os.environ if name.endswith("_STORE")]
    return frame.assign(length=frame["text"].str.len())


@pytest.mark.parametrize(
    ("site", "store"),
    [pytest.param("ray", "s3", marks=pytest.mark.system), pytest.param("local", "blob", marks=pytest.mark.extended)],
    indirect=["site"],
)
def test_a_glob_in_a_store_becomes_a_folder_of_parts(site, run, store, request):
    store = request.getfixturevalue(store)
    for number, name in enumerate(["a é.parquet", "b%20#.parquet"]):
        ids = range(2000 * number, 2000 * (number + 1))
        put(store, f"in/{name}", id=ids, text=["x" * (one % 9) for one in ids], unused=ids)
    put(store, "out/part-00007.parquet", id=[-1])
    arguments = {"columns": ["id", "text"], "batch_format": "pandas", "batch_size": 100, "on_error": "collect"}
    pool(
        site,
        actor=lengths,
        items=f"{store.url}/in/*.parquet",
        output_path=ObjectStoragePath(f"{store.url}/out"),
        **arguments,
    )
    outcome = run()
    assert outcome.value() == {"output_path": f"{store.url}/out", "count": 4000}
    assert [key for key in store.objects() if not key.startswith("in/")] == ["out/_SUCCESS", "out/part-00000.parquet"]
    rows = pq.read_table(io.BytesIO(store.client.get("out/part-00000.parquet").bytes())).to_pylist()
    good = [
        {"id": one, "text": "x" * (one % 9), "length": one % 9, "error": None, "index": None} for one in range(4000)
    ]
    bad = {"id": None, "text": None, "length": None, "error": "ValueError: a bad row", "index": 1234}
    assert rows == [*good[:1234], bad, *good[1235:]]
    assert outcome.logged(r"It is row 1,235 of .*in/a é\.parquet")
    assert outcome.xcom("job_summary")["metrics"]["failed"] == 1
    assert store.secret not in outcome.stored + "".join(outcome.log)
    assert_nothing_left(site)


def test_what_is_wrong_in_a_store_is_refused_before_anything_starts(local_site, run, s3):
    put(s3, "taken/mine.parquet", id=[1])
    pool(local_site, "glob", actor=lengths, items=f"{s3.url}/*.csv")
    pool(local_site, "folder", actor=lengths, items=[1], output_path=f"{s3.url}/taken/")
    pool(local_site, "bucket", actor=lengths, items=f"s3://{s3.conn_id}@absent/in.parquet")
    put(s3, "half/part-00000.parquet", id=[1])
    s3.client.put(".half.partial/piece", b"")
    pool(local_site, "half", actor=lengths, items=f"{s3.url}/half")
    errors = run().errors
    assert all(isinstance(error, InvalidJobError) for error in errors)
    for expected in [
        "*.csv', which matches no file",
        "taken/mine.parquet. Name a folder",
        "Create the bucket absent",
        "has not finished writing",
    ]:
        assert expected in str(list(map(str, errors))).replace("\\'", "'")
    assert not (local_site.root / "jobs").exists()


def kills_the_driver_once(row, board):
    import psutil

    with Path(board, "calls").open("a") as calls:
        calls.write(f"{row['id']}\n")
    time.sleep(0.01)
    if row["id"] == 300 and not Path(board, "killed").exists():
        Path(board, "killed").touch()
        wrapper = next(one for one in psutil.Process().parents() if "local_cluster" in " ".join(one.cmdline()))
        (driver,) = [one for one in wrapper.children() if "function_runner" in " ".join(one.cmdline())]
        driver.send_signal(signal.SIGKILL)
        time.sleep(600)
    return {"id": row["id"], "name": f"={row['name']}"}


@pytest.mark.ray
@pytest.mark.extended
def test_after_the_driver_is_killed_the_retry_does_only_what_is_not_written(local_site, run, tmp_path):
    lines = "".join(f'{number};"n\r\n{number}"\r\n;\r\n' for number in range(800))
    (tmp_path / "in.csv").write_bytes(f"id;name\r\n{lines}".encode("utf-8-sig"))
    paths = {"items": tmp_path / "in.csv", "output_path": tmp_path / "out.parquet"}
    pool(local_site, actor=kills_the_driver_once, actor_kwargs={"board": tmp_path}, retries=1, num_nodes=3, **paths)
    outcome = run()
    assert (outcome.value()["count"], outcome.tries["job", -1]) == (800, 2)
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [
        {"id": one, "name": f"=n\n{one}"} for one in range(800)
    ]
    assert 800 < len((tmp_path / "calls").read_text().split()) < 920
    assert outcome.logged("No effect on this machine: .*num_nodes")


def changes_its_input(row, path):
    Path(path).write_text("n\n7\n")
    return row


@pytest.mark.ray
@pytest.mark.extended
def test_input_that_changes_under_the_pool_fails_it_and_nothing_is_published(local_site, run, tmp_path):
    (tmp_path / "in.csv").write_text("n\n1\n2\n")
    paths = {"items": tmp_path / "in.csv", "output_path": tmp_path / "out.csv"}
    pool(local_site, actor=changes_its_input, actor_kwargs={"path": paths["items"]}, **paths)
    assert "in.csv was changed or deleted while the pool was running" in run().failure(JobFailedError)
    assert not paths["output_path"].exists()


def doubles(batch):
    return batch["n"] * 2


@pytest.mark.ray
@pytest.mark.extended
def test_results_of_column_batches_come_back_as_an_xcom_and_no_rows_give_an_empty_file(local_site, run, tmp_path):
    (tmp_path / "empty.csv").write_text("n\n")
    pool(local_site, actor=doubles, items=[{"n": 1}, {"n": 2.5}], batch_format="numpy")
    pool(local_site, "empty", actor=doubles, items=tmp_path / "empty.csv", output_path=tmp_path / "out.parquet")
    outcome = run()
    assert outcome.value() == [2, 5]
    assert outcome.value("empty")["count"] == len(pq.read_table(tmp_path / "out.parquet")) == 0


def with_versions(frame):
    return frame.assign(python=sys.version[:3], pyarrow=sys.modules["pyarrow"].__version__)


@pytest.mark.ray
@pytest.mark.extended
def test_the_oldest_python_with_only_ray_installs_what_the_data_needs(local_site, run, s3, tmp_path):
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    subprocess.run([uv, "venv", "-q", "--python", oldest_python(), tmp_path / "env"], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", python, "ray"], check=True)
    s3.client.put("in.csv", b"id;day\n1;2026-01-02\n;\n")
    paths = {"items": f"{s3.url}/in.csv", "output_path": f"{s3.url}/out.parquet"}
    envs = {"DISTJOB_CACHE_DIR": str(tmp_path / "cache")}
    pool(local_site, actor=with_versions, batch_format="pandas", python=python, envs=envs, **paths)
    assert run().value()["count"] == 1
    (row,) = pq.read_table(io.BytesIO(s3.client.get("out.parquet").bytes())).to_pylist()
    assert (row["id"], str(row["day"]), row["python"], row["pyarrow"][:3]) == (1, "2026-01-02", "3.9", "21.")


def hangs_or_dies(row):
    if row["n"] == 40:
        time.sleep(600)
    if row["n"] == 70:
        os._exit(1)
    return row


@pytest.mark.ray
@pytest.mark.extended
def test_rows_that_hang_or_kill_their_actor_are_collected_and_a_bad_file_shows_no_traceback(local_site, run, tmp_path):
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "in.parquet")
    (tmp_path / "bad.csv").write_bytes("name\nMüller\n".encode("cp1252"))
    arguments = {
        "item_timeout": 1,
        "max_item_retries": 0,
        "on_error": "collect",
        "output_path": tmp_path / "out.parquet",
    }
    pool(local_site, actor=hangs_or_dies, items=tmp_path / "in.parquet", **arguments)
    pool(local_site, "bad", actor=hangs_or_dies, items=tmp_path / "bad.csv")
    outcome = run()
    written = pq.read_table(outcome.value()["output_path"]).to_pydict()
    assert written["n"] == [None if number in (40, 70) else number for number in range(100)]
    assert (written["error"][40], written["error"][70][:14]) == ("it passed the item_timeout of 1 s", "its actor died")
    assert "in line 2" in outcome.failure(JobFailedError, "bad")
    assert not outcome.logged("concurrent")
