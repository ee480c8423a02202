"""A pool beside Ray Data, from Parquet to Parquet. Each side is a new driver on one running Ray, as a task's job is."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from airflow_provider_distjob import runtime

ROWS = 1_000_000
ROUNDS = 5


def score(batch):
    import pyarrow.compute as pc

    return batch.append_column("score", pc.multiply(batch["value"], pc.utf8_length(batch["text"])))


class Scorer:
    def __call__(self, batch):
        return score(batch)


def write_input(path, rows):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    schema = pa.schema({"id": pa.int64(), "value": pa.float64(), "text": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, 100_000):
            texts = [f"a short text, number {number}" for number in random.integers(10**9, size=100_000)]
            writer.write_table(pa.table([range(start, start + 100_000), random.random(100_000), texts], schema))


def ours(source, output):
    from airflow_provider_distjob.runtime.pool.driver import Pool
    from airflow_provider_distjob.runtime.pool.settings import PoolSettings

    # What the operator passes when it is given only these three.
    settings = PoolSettings(source, output_path=f"{output}/", batch_format="arrow", batch_size=1024)
    Pool(settings, "pool_parquet", "score", {}).run()


def ray_data(source, output, workers, blocks, batch_size):
    import pool_parquet
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    options = {"batch_format": "pyarrow", "zero_copy_batch": True, "batch_size": int(batch_size) or None}
    if workers == "actors":
        # Whole cores would leave none for the tasks that read and write.
        options.update(fn=pool_parquet.Scorer, compute=ray.data.ActorPoolStrategy(size=2), num_cpus=0.5)
    rows = ray.data.read_parquet(source, override_num_blocks=int(blocks) or None)
    rows.map_batches(**{"fn": pool_parquet.score, **options}).write_parquet(output)


def one_run(side, *arguments):
    """The time from a connected driver to a whole output. Importing either side's modules is not counted."""
    import ray

    __import__("ray.data" if side == "ray_data" else "airflow_provider_distjob.runtime.pool.driver")
    ray.init()
    began = time.perf_counter()
    globals()[side](*arguments)
    Path("seconds").write_text(str(time.perf_counter() - began))


def rate(side, *settings):
    import pyarrow.parquet as pq

    source, output = Path("in.parquet").absolute(), Path("out").absolute()
    shutil.rmtree(output, ignore_errors=True)
    time.sleep(3)  # Ray replaces the workers that the last driver has used.
    command = [sys.executable, __file__, side, source, output, *map(str, settings)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=120)
    written = pq.read_table(output)
    assert (len(written), written.column_names) == (ROWS, ["id", "value", "text", "score"])
    return ROWS / float(Path("seconds").read_text())


def compare():
    write_input("in.parquet", ROWS)
    candidates = [("tasks", blocks, batch_size) for blocks in (0, 1, 2, 8) for batch_size in (0, 65536)]
    tried = {settings: rate("ray_data", *settings) for settings in [*candidates, ("actors", 2, 0), ("actors", 8, 0)]}
    best = max(tried, key=tried.get)
    rounds = [(rate("ours"), rate("ray_data", *best)) for _ in range(ROUNDS)]
    own, peer = (statistics.median(side) for side in zip(*rounds, strict=True))
    described = {"{}, {} blocks, batches of {}".format(*settings): round(found) for settings, found in tried.items()}
    return {"ours": own, "peer": peer, "unit": "items/s", "tried": described}


if __name__ == "__main__":
    one_run(*sys.argv[1:]) if sys.argv[1:] else runtime.set_result(compare())
