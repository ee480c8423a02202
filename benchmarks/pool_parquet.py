"""A pool beside Ray Data, from Parquet to Parquet. Each side is a new driver on one running Ray, as a task's job is."""

import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from airflow_provider_distjob import runtime

ROWS = 1_000_000
ROUNDS = 5


def score(batch):
    import pyarrow.compute as pc

    return batch.append_column("score", pc.multiply(batch["value"], pc.utf8_length(batch["text"])))


class Scorer:
    def __call__(self, batch):
        return score(batch)


def write_input(path, rows, rows_per_group=None):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    texts = [f"a short text, number {number}" for number in random.integers(10**9, size=rows)]
    table = pa.table({"id": np.arange(rows), "value": random.random(rows), "text": texts})
    pq.write_table(table, path, row_group_size=rows_per_group or rows)


def ours(source, output, is_folder=True):
    from airflow_provider_distjob.runtime.pool.driver import Pool
    from airflow_provider_distjob.runtime.pool.settings import PoolSettings

    # What the operator passes when it is given only these three.
    settings = PoolSettings(source, output_path=output + "/" * is_folder, batch_format="arrow", batch_size=1024)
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


def two_runs(side, source, output, *settings):
    """The time from a connected driver to a whole output, and the same once more. The driver's imports come first."""
    import ray

    __import__("ray.data" if side == "ray_data" else "airflow_provider_distjob.runtime.pool.driver")
    ray.init()
    seconds = []
    for _ in range(2):
        shutil.rmtree(output, ignore_errors=True)
        began = time.perf_counter()
        globals()[side](source, output, *settings)
        seconds.append(time.perf_counter() - began)
    Path("seconds").write_text(json.dumps(seconds))


def rates(side, *settings):
    import pyarrow.parquet as pq

    source, output = Path("in.parquet").absolute(), Path("out").absolute()
    time.sleep(3)  # Ray replaces the workers that the last driver has used.
    command = [sys.executable, __file__, side, source, output, *map(str, settings)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=120)
    written = pq.read_table(output)
    assert (len(written), written.column_names) == (ROWS, ["id", "value", "text", "score"])
    return [ROWS / seconds for seconds in json.loads(Path("seconds").read_text())]


def memory(rows):
    """The peak of the driver and of the largest actor together, in MB. The input is one row group."""
    source = str(Path("in.parquet").absolute())
    subprocess.run([sys.executable, __file__, "write", source, str(rows)], check=True)
    peaks, job = {}, psutil.Process().parent()

    def watch():
        while not time.sleep(0.02):
            for process in job.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if process.name().startswith("ray::score"):
                        peaks["actor"] = max(peaks.get("actor", 0), process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    ours(source, str(Path("out.parquet").absolute()), is_folder=False)
    return (psutil.Process().memory_info().rss + peaks["actor"]) / 2**20


def compare():
    write_input("in.parquet", ROWS, 100_000)
    candidates = [("tasks", blocks, batch_size) for blocks in (0, 1, 2, 8) for batch_size in (0, 65536)]
    tried = {
        settings: rates("ray_data", *settings)[0] for settings in [*candidates, ("actors", 2, 0), ("actors", 8, 0)]
    }
    best = max(tried, key=tried.get)
    rounds = [(*rates("ours"), *rates("ray_data", *best)) for _ in range(ROUNDS)]
    own, own_again, peer, peer_again = (statistics.median(side) for side in zip(*rounds, strict=True))
    described = {"{}, {} blocks, batches of {}".format(*settings): round(found) for settings, found in tried.items()}
    return {"ours": own, "peer": peer, "unit": "items/s", "second run": [own_again, peer_again], "tried": described}


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            runtime.set_result(compare())
        case ["memory", rows]:
            runtime.set_result(memory(int(rows)))
        case ["write", path, rows]:
            write_input(path, int(rows))
        case arguments:
            two_runs(*arguments)
