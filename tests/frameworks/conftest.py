import os

import pytest

from tests.support.sites import FRAMEWORKS, cannot_run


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
