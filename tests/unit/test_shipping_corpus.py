"""A shipped function gives the result that it gives when it is called directly.

Each case in `corpus/` is a DAG file with a function `job`. A case's title may end with what the job needs beyond
Python 3.9: `[3.10]`, or `[libraries]`.
"""

import importlib.util
import multiprocessing
import re
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_provider_distjob.builders.shipping import ship_function
from tests.support.sites import oldest_python

CASES = {
    f"{path.stem}: {title}": source
    for path in sorted(Path(__file__).with_name("corpus").glob("*.txt"))
    for title, source in re.findall(r"^=== (.+)\n((?:(?!=== ).*\n)*)", path.read_text(), re.MULTILINE)
}
DAG_MODULE = f"unusual_prefix_{'0' * 40}_dag"
LIBRARIES = {
    "library": "VALUE, PLUGINS = 1, []\ndef register(function): PLUGINS.append(function.__name__)",
    "plugin": "import library; library.PLUGINS.append('plugin')",
    "other_plugin": "import library; library.PLUGINS.append('other')",
}


def ship_and_call_directly(path):
    spec = importlib.util.spec_from_file_location(DAG_MODULE, path)
    module = sys.modules[DAG_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module.job, "function", module.job)
    shipped = ship_function(function, project_folders=[path.parent])
    return shipped, ascii(function()).replace(DAG_MODULE, "distjob_function")


@pytest.fixture(scope="module")
def processes():
    """A DAG file changes its process, so each one is loaded in a fork of a process that has imported Airflow."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "airflow.sdk", "airflow_provider_distjob.decorators"])
    return context


@pytest.fixture
def compare(processes, tmp_path):
    def run_both_ways(case, python):
        files = {f"elsewhere/{name}.py": text for name, text in LIBRARIES.items()} | {"dags/dag.py": CASES[case]}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        with processes.Pool(1) as pool:
            shipped, expected = pool.apply(ship_and_call_directly, [tmp_path / "dags/dag.py"])
        (tmp_path / "distjob_function.py").write_text(shipped.source)
        flags = ["-E"] if case.endswith("[libraries]") else ["-E", "-S"]
        call = f"import distjob_function; print(ascii(distjob_function.{shipped.name}()))"
        job = subprocess.run([python, *flags, "-c", call], cwd=tmp_path, capture_output=True, text=True)
        assert job.stdout.strip() == expected, f"{job.stderr}\n{shipped.source}"

    return run_both_ways


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] if "torch" in CASES[case] else []) for case in CASES]
)
def test_a_function_gives_what_a_direct_call_gives(compare, case):
    compare(case, sys.executable)


@pytest.mark.system
@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith("]")])
def test_it_does_so_on_python_3_9(compare, case):
    compare(case, oldest_python())
