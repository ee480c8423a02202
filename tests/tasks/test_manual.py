"""Every `python` and `yaml` block of the manual runs. A `py` block needs GPUs or a service, and is only described."""

import re
import runpy
from pathlib import Path

import pytest
from airflow.sdk import DAG, BaseOperator, task

from airflow_provider_distjob import builders, operators
from airflow_provider_distjob.builders import load_job
from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.cli.tasks import described
from airflow_provider_distjob.operators.base import JobOperator
from tests.support.dag_runs import run_through_airflow

ROOT = Path(__file__).parents[2]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
    ]


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block, database, tmp_path, monkeypatch):
    made, original = [], DAG.__enter__
    monkeypatch.setattr(DAG, "__enter__", lambda dag: made.append(dag) or original(dag))
    (tmp_path / "example.py").write_text(block)
    runpy.run_path(str(tmp_path / "example.py"))
    for dag in list(made):
        dag.relative_fileloc = "example.py"
        assert set(run_through_airflow(dag).states.values()) == {"success"}


@pytest.mark.parametrize("block", blocks("py"))
def test_fragment(block, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "example.py").write_text(block)
    known = {name: getattr(module, name) for module in (builders, operators) for name in module.__all__}
    with DAG("fragment") as dag:
        others = {name: BaseOperator(task_id=f"other_{name}") for name in ("fit", "wait_for_night")}
        made = runpy.run_path(str(tmp_path / "example.py"), {**known, **others, "task": task})
        if "train" in made:
            made["train"]()
    dag.fileloc = str(tmp_path / "example.py")
    jobs = [described(one, None, is_dry_run=True) for one in dag.tasks if isinstance(one, JobOperator)]
    jobs += [one.build() for one in made.values() if isinstance(one, JobBuilder)]
    assert jobs or any(isinstance(one, operators.ElasticScaleOperator) for one in dag.tasks)


@pytest.mark.parametrize("block", [block for block in blocks("yaml") if "rbac.authorization" not in block.values[0]])
def test_job_file(block, tmp_path):
    (tmp_path / "job.yaml").write_text(block)
    assert load_job(tmp_path / "job.yaml").name in block
