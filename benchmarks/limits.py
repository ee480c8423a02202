"""How long each stated limit takes to refuse what is just past it, and what is ten times past it."""

import contextlib
import os
import tempfile
import time
from pathlib import Path


def _file(folder, content):
    from airflow_provider_distjob.builders import load_job

    (folder / "job.yaml").write_text(content)
    return lambda: load_job(folder / "job.yaml")


def _replicas(folder, times):
    from airflow_provider_distjob.builders import PyTorchJobBuilder

    return PyTorchJobBuilder().command("true").worker_count(10_000 * times + 1).build


def _result(folder, times):
    from airflow_provider_distjob import runtime

    value = [0.5] * (2**20 // 5 * times + 1)
    return lambda: runtime.set_result(value)


def _pool_results(folder, times):
    from airflow_provider_distjob.runtime.pool.results import MAX_RESULTS_BYTES, Results

    def gather():
        results = Results()
        for start in range(0, MAX_RESULTS_BYTES * times // 1000, 1000):
            results.add(start, ["x" * 1000] * 1000)
        results.in_order()

    return gather


def _code(folder, times):
    from airflow_provider_distjob.backends.bundle import MAX_CODE_BYTES
    from airflow_provider_distjob.hooks import DistJobHook

    with (folder / "data").open("wb") as file:
        file.truncate(MAX_CODE_BYTES * times + 1)
    return lambda: DistJobHook().submit({"kind": "pytorch", "command": "true"}, code=folder)


def _kubernetes_code(folder, times):
    from airflow_provider_distjob.backends.kubernetes.render.payload import MAX_BYTES
    from tests.support.rendering import render_job

    (folder / "data").write_bytes(os.urandom(MAX_BYTES * times + 1))
    return lambda: render_job({"image": "a", "command": "true"}, code=str(folder))


LIMITS = {
    "file": (lambda folder, times: _file(folder, "#" * (2**20 * times + 1)), "limit of 1 MB"),
    "depth": (lambda folder, times: _file(folder, "a: " + "[" * (51 * times) + "]" * (51 * times)), "50 levels"),
    "replicas": (_replicas, "at most 10,000"),
    "result": (_result, "the limit is 1,048,576"),
    "pool_results": (_pool_results, "48 MB"),
    "code": (_code, "limit of 100 MB"),
    "kubernetes_code": (_kubernetes_code, "past the 1 MB"),
}


def _seconds_to_refuse(prepare, words, times):
    with tempfile.TemporaryDirectory() as folder:
        attempt = prepare(Path(folder), times)
        # Once for its imports.
        with contextlib.suppress(Exception):
            attempt()
        began = time.perf_counter()
        try:
            attempt()
        except Exception as error:
            if words in str(error):
                return time.perf_counter() - began
            raise
    raise AssertionError(f"It was not refused with {words!r}.")


def refusing():
    return {
        f"refuse_{name}": {"ours": _seconds_to_refuse(*limit, 10), "peer": _seconds_to_refuse(*limit, 1), "unit": "s"}
        for name, limit in LIMITS.items()
    }
