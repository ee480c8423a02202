import os
import subprocess

import pytest

from tests.support.sites import FRAMEWORKS, cannot_run

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(params=["local", "kubernetes"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture
def python_of(monkeypatch):
    """The interpreter of a framework's own environment."""
    if not FRAMEWORKS.exists():
        cannot_run("the frameworks are not installed: run `make test-frameworks`")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{FRAMEWORKS}/tools/bin")
    return lambda name: str(FRAMEWORKS / name / "bin/python")


@pytest.fixture
def model_cache(python_of):
    """The variables of a job that finds the model in a cache, since the pods of the test cluster have no network."""
    env = {"HF_HOME": str(FRAMEWORKS / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    download = (
        f"import huggingface_hub as h; h.snapshot_download({MODEL!r}, allow_patterns=['*.json', '*.safetensors'])"
    )
    subprocess.run([python_of("trainers"), "-c", download], env={**os.environ, **env}, check=True)
    return {**env, "HF_HUB_OFFLINE": "1"}
