"""The pool beside ray.util.ActorPool and Ray Data, with 2 actors of the same class, from first item to last."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

from airflow_provider_distjob import runtime

ROUNDS = 3
WORK = {
    "pool_noop": [0] * 20_000,
    "pool_small": [0.001] * 2_000,
    "pool_skewed": [0.2 if index % 40 == 7 else 0.005 for index in range(200)],
}


class Worker:
    """Gives the times at which each call began and ended, which leaves the start of the actors out on every side."""

    def __call__(self, seconds):
        began = time.time()
        if seconds:
            time.sleep(seconds)
        return [began, time.time()]


class RowWorker(Worker):
    def __call__(self, row):
        return dict(zip(("began", "ended"), super().__call__(row["item"]), strict=True))


class BatchWorker(Worker):
    def __call__(self, batch):
        times = [Worker.__call__(self, float(seconds)) for seconds in batch["item"]]
        return {"began": [began for began, _ in times], "ended": [ended for _, ended in times]}


class Echo:
    def __call__(self, item):
        return item


def rate(times):
    return len(times) / (max(ended for _, ended in times) - min(began for began, _ in times))


def ours(items, name="Worker", **settings):
    from airflow_provider_distjob.runtime.pool.driver import Pool
    from airflow_provider_distjob.runtime.pool.settings import PoolSettings

    return Pool(PoolSettings(items, num_workers=2, min_workers=2, **settings), "pools", name, {}).run()


def actor_pool(items):
    import pools
    import ray

    actors = [ray.remote(num_cpus=1)(pools.Worker).remote() for _ in range(2)]
    ray.get([actor.__call__.remote(0) for actor in actors])
    times = list(ray.util.ActorPool(actors).map(lambda actor, item: actor.__call__.remote(item), items))
    for actor in actors:
        ray.kill(actor)
    return times


def ray_data(items):
    import pools
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    rows = ray.data.from_items(items).map(pools.RowWorker, compute=ray.data.ActorPoolStrategy(size=2), num_cpus=1)
    return [(row["began"], row["ended"]) for row in rows.take_all()]


def tuned_ray_data(items, blocks):
    import pools
    import ray

    pool = {"compute": ray.data.ActorPoolStrategy(size=2), "num_cpus": 1, "batch_size": None}
    rows = ray.data.from_items(items, override_num_blocks=blocks).map_batches(pools.BatchWorker, **pool)
    return [(row["began"], row["ended"]) for row in rows.take_all()]


def speed(name):
    import ray

    ray.init()
    rounds = [[rate(side(WORK[name])) for side in (ours, actor_pool, ray_data)] for _ in range(ROUNDS)]
    own, pool, data = (statistics.median(side) for side in zip(*rounds, strict=True))
    # As someone would tune it: batches, and the best of three numbers of blocks.
    tuned = max(rate(tuned_ray_data(WORK[name], blocks)) for blocks in (2, 8, 32))
    return {
        "ours": own,
        "peer": max(pool, data),
        "unit": "items/s",
        "ActorPool": pool,
        "Ray Data": data,
        "tuned": tuned,
    }


def memory(count):
    """The driver's peak, in MB."""
    with Path("items.jsonl").open("w") as file:
        file.writelines(json.dumps({"number": number, "text": "x" * 100}) + "\n" for number in range(count))
    written = ours(str(Path("items.jsonl").absolute()), "Echo", output_path=str(Path("results.jsonl").absolute()))
    assert written["count"] == count
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    runtime.set_result(speed(sys.argv[1]) if sys.argv[1] in WORK else memory(int(sys.argv[1])))
