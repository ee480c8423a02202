"""Tests for a machine with an NVIDIA GPU, which `make test-gpu` runs. One GPU is enough."""

import os
import subprocess

import pytest

collect_ignore_glob = [] if os.environ.get("DISTJOB_TEST_DEVICE") == "cuda" else ["test_*.py"]


@pytest.fixture
def site(local_site):
    return local_site


@pytest.fixture
def sharing_a_gpu(tmp_path, monkeypatch):
    """NCCL refuses two ranks on one GPU, unless it takes them for two machines. It then connects them by sockets."""
    (folder := tmp_path / "host-ids").mkdir()
    (folder / "sitecustomize.py").write_text("import os\nos.environ['NCCL_HOSTID'] = str(os.getpid())\n")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture
def pids_on_gpus():
    def ask_the_driver():
        query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
        return set(map(int, subprocess.check_output(query, text=True).split()))

    return ask_the_driver
