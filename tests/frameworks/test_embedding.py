"""The example embeds a table from an object store with a real model, and loses a worker on the way."""

import io
import os
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.dag_runs import run_through_airflow
from tests.support.ray_on_kubernetes import SMALL_NODES, kill_pod
from tests.support.resizing import the_only_job
from tests.support.sites import assert_nothing_left, beside_the_job
from tests.support.waiting import eventually

EXAMPLE = Path(__file__).parents[2] / "dags_examples/embed_texts.py"
COUNT = 2000
ALONE = """
import runpy, sys, numpy
task = runpy.run_path(sys.argv[1])["dag"].get_task("embed")
texts = sys.argv[3:]
numpy.save(sys.argv[2], task.actor(**task.actor_kwargs)({"id": texts, "text": texts})["embedding"].numpy())
"""


def kill_a_worker(site):
    if hasattr(site, "namespace"):
        return kill_pod(site, the_only_job(site).submission, "worker-0")
    (wrapper, *_) = [one for one in site.processes() if "local_cluster" in " ".join(one.cmdline())]
    actors = [one for one in wrapper.children(recursive=True) if " ".join(one.cmdline()).startswith("ray::Embedder")]
    return max(actors, key=lambda one: sum(one.cpu_times()[:2])).kill()


@pytest.mark.extended
def test_the_example_embeds_every_text_in_order_though_a_worker_is_killed(
    connected_site, site, database, python_of, model_cache, s3, tmp_path
):
    texts = [
        f"Report {number} is about {'a very ' * (number % 7)}long {number % 13}th matter." for number in range(COUNT)
    ]
    pq.write_table(pa.table({"id": range(COUNT), "text": texts}), table := io.BytesIO(), row_group_size=500)
    s3.client.put("texts.parquet", table.getvalue())

    def kill_on_the_way():
        def pieces():
            return [key for key in s3.objects() if "/pieces/" in key]

        eventually(lambda: len(pieces()) >= 8, "some results are saved", timeout=300)
        kill_a_worker(site)

    dag = runpy.run_path(str(EXAMPLE))["dag"]
    dag.relative_fileloc, task = EXAMPLE.name, dag.get_task("embed")
    task.envs, task.job = model_cache, {**site.job, **SMALL_NODES} if site.job else None
    killed = beside_the_job(site, kill_on_the_way)
    paths = {"items": f"{s3.url}/*.parquet", "output_path": f"{s3.url}/embedded.parquet"}
    outcome = run_through_airflow(dag, conn_id=site.conn_id, python=python_of("trainers"), **paths)
    killed.result()

    assert outcome.value("embed") == {"output_path": paths["output_path"], "count": COUNT}
    assert outcome.logged("An actor is replaced")
    assert s3.objects().keys() == {"texts.parquet", "embedded.parquet"}
    assert s3.secret not in outcome.stored + "".join(outcome.log)
    written = pq.read_table(io.BytesIO(s3.client.get("embedded.parquet").bytes()))
    assert written.schema.types == [pa.int64(), pa.list_(pa.float32(), 384)]
    assert written["id"].to_pylist() == list(range(COUNT))
    command = [python_of("trainers"), "-c", ALONE, EXAMPLE, tmp_path / "alone.npy", *texts[::97]]
    subprocess.run(command, env={**os.environ, **model_cache, "PYTHONPATH": str(EXAMPLE.parents[1])}, check=True)
    np.testing.assert_allclose(written["embedding"].to_pylist()[::97], np.load(tmp_path / "alone.npy"), atol=1e-4)
    assert_nothing_left(site)
