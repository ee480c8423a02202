"""The manual's examples work, and the messages that it quotes exist.

A `python` block is run on the local backend. A `py` block needs GPUs or a service, so its jobs are only built. A `yaml`
block is loaded as a job file.
"""

import ast
import asyncio
import functools
import re
import runpy
from pathlib import Path

import pytest
from airflow.sdk import DAG, BaseOperator, task

from airflow_provider_distjob import builders, operators
from airflow_provider_distjob.builders import load_job
from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.cli.submit import places_of
from airflow_provider_distjob.operators.base import JobOperator
from tests.support.dag_runs import run_through_airflow

ROOT = Path(__file__).parents[2]


def page_name(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md")


def blocks(language):
    return [
        pytest.param(block, id=f"{page_name(page)}-{number}")
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.fixture
def dags(monkeypatch):
    """Collects the DAGs that an example defines."""
    made, original = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: made.append(dag) or original(dag))
    return made


@pytest.mark.slow
@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, dags, database, tmp_path):
    (tmp_path / "example.py").write_text(block)
    runpy.run_path(str(tmp_path / "example.py"))
    for dag in list(dags):
        dag.relative_fileloc = "example.py"
        assert set(run_through_airflow(dag).states.values()) == {"success"}


@pytest.mark.parametrize("block", blocks("py"))
def test_fragment(block, dags, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "example.py").write_text(block)
    known = {name: getattr(module, name) for module in (builders, operators) for name in module.__all__}
    with DAG("fragment"):
        others = {name: BaseOperator(task_id=f"other_{name}") for name in ("fit", "wait_for_night")}
        made = runpy.run_path(str(tmp_path / "example.py"), {**known, **others, "task": task})
        if "train" in made:
            made["train"]()
    for dag in dags:
        dag.fileloc = str(tmp_path / "example.py")
    tasks = [one for dag in dags for one in dag.tasks]
    submitting = [one for one in tasks if isinstance(one, JobOperator)]
    jobs = [asyncio.run(place.make_spec()) for one in submitting for place in places_of(one, None, is_dry_run=True)]
    jobs += [one.build() for one in made.values() if isinstance(one, JobBuilder)]
    assert jobs or any(isinstance(one, operators.ElasticScaleOperator) for one in tasks)


@pytest.mark.parametrize("block", [block for block in blocks("yaml") if "rbac.authorization" not in block.values[0]])
def test_job_file(block, tmp_path):
    (tmp_path / "job.yaml").write_text(block)
    assert load_job(tmp_path / "job.yaml").name in block


def string_literals(source):
    """The strings in Python source, without docstrings. An f-string gives each of its constant parts."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return [value for value in constants if isinstance(value, str)]


@functools.cache
def message_text_by_file():
    package = ROOT / "airflow_provider_distjob"
    modules = ["\n".join(string_literals(path.read_text())) for path in package.rglob("*.py")]
    return modules + [path.read_text() for path in package.rglob("*.sh")]


@pytest.mark.parametrize("heading", re.findall(r"^### (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.M))
def test_troubleshooting_quotes_a_real_message(heading):
    quoted = re.fullmatch(r"`(.+)`", heading)
    assert quoted, "Each entry is headed by a message in backticks, with <name> for the parts that vary."
    fragments = [fragment.strip() for fragment in re.split(r"<\w+>", quoted[1])]
    assert any(all(fragment in text for fragment in fragments) for text in message_text_by_file())
