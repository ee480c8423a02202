import json

import pytest

from airflow_provider_distjob.builders import load_job
from airflow_provider_distjob.exceptions import InvalidJobError

CLEAN = """\
kind: pytorch
name: café 😀
worker_count: 2
enable_rdma: true
command: [python, train.py, 1.10, 007, no, null, 2026-01-01]
envs:
  RATE: 1e-3
  NO: no
pod_template:
  spec:
    hostNetwork: true
    containers: [{name: main, env: [{name: A, value: 1.10}], ports: [{containerPort: 80}]}]
"""
EXPECTED = {
    "kind": "pytorch",
    "name": "café 😀",
    "worker_count": 2,
    "enable_rdma": True,
    "command": ["python", "train.py", "1.10", "007", "no", "null", "2026-01-01"],
    "envs": {"RATE": "1e-3", "NO": "no"},
    "pod_template": {
        "spec": {
            "hostNetwork": True,
            "containers": [{"name": "main", "env": [{"name": "A", "value": "1.10"}], "ports": [{"containerPort": 80}]}],
        }
    },
}
SAVED = {
    "clean": CLEAN.encode(),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "document marks": f"# a job\n---\n{CLEAN}---\n".encode(),
    "letter case": CLEAN.replace("kind: pytorch", "Kind: PyTorchJob").replace("worker_count", "workerCount").encode(),
    "quoted": CLEAN.replace(": 2", ': "2"').replace("rdma: true", "rdma: 'Yes'").encode(),
    "empty option": f"{CLEAN}image:\n".encode(),
    "merge": CLEAN.replace("  RATE: 1e-3", "  <<: {RATE: 1e-3, NO: yes}").encode(),
    "json": json.dumps(EXPECTED, indent="\t").encode(),
}


@pytest.fixture
def load(tmp_path):
    def save_and_load(content):
        (tmp_path / "job").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(tmp_path / "job")

    return save_and_load


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(load, how):
    assert load(SAVED[how]) == EXPECTED


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("kind: pytorch\nworker_cuont: 2", "worker_cuont: unknown option; did you mean 'worker_count'?"),
        ("kind: pytorch\ncpu: 1\ncpu: 2", "line 3: 'cpu' is given twice"),
        ("kind: pytorch\ngpuCount: 1\ngpu_count: 2", "'gpuCount' and 'gpu_count' are the same option"),
        ("name: x", "kind is missing"),
        ("kind: dask", "which is no known framework"),
        ("", "a job file holds"),
        ("kind: pytorch\n---\nkind: pytorch", "2 documents"),
        ("kind: pytorch\nname: {{ ds }}", "line 2: a value that starts with {{ needs quotes"),
        ("kind: pytorch\nenvs:\n\tA: b", "line 3: not valid YAML"),
        ("kind: pytorch\nname: !!python/object/apply:os.getcwd []", "is not supported"),
        ("kind: pytorch\nname: café".encode("latin-1"), "line 2 is not UTF-8"),
        ("#" * 1024 * 1025, "limit of 1 MB"),
        ("a: " + "[" * 100_000, "limit of 50 levels"),
        ("a: &a [*a]", "limit of 50 levels"),
        (BOMB, "aliases written out"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_cause(load, content, complaint):
    with pytest.raises(InvalidJobError) as refusal:
        load(content)
    assert complaint in str(refusal.value)
