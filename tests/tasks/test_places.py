"""How a list in `conn_id` is read and checked. tests/conformance has the jobs that move."""

import asyncio
import json
from datetime import timedelta

import pytest
from airflow.sdk import task

from airflow_provider_distjob._airflow.conn_id_list import entries_of
from airflow_provider_distjob.builders import PyTorchJobBuilder
from airflow_provider_distjob.builders.kinds import _KINDS
from airflow_provider_distjob.cli.submit import places_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.operators import DistributedTrainingOperator, RayActorPoolOperator
from tests.support.places import unreachable


def specs(conn_id, **arguments):
    operator = DistributedTrainingOperator(task_id="job", conn_id=conn_id, **arguments)
    return [asyncio.run(place.make_spec()) for place in places_of(operator, None, is_dry_run=True)]


def test_an_entry_changes_only_its_own_place(dag):
    differences = {"numNodes": 4, "image": "other", "queue": "research", "envs": {"B": "3"}, "run_timeout": 9}
    own = {"command": "true", "image": "usual", "num_nodes": 2, "envs": {"A": "1", "B": "2"}}
    first, second, third = specs(["a", {"conn_id": "b", **differences}, "c"], job={"queue": "shared"}, **own)
    assert first == third
    assert (first.workers, first.options.image, first.options.queue) == (2, "usual", "shared")
    assert (second.workers, second.options.image, second.options.queue) == (4, "other", "research")
    assert (second.options.envs, second.limits.run_timeout) == ({"A": "1", "B": "3"}, 9)


def test_a_whole_job_replaces_the_tasks_and_options_are_added_to_it(dag):
    whole, options = PyTorchJobBuilder().command("whole"), {"namespace": "ml"}
    entries = [{"conn_id": "a", "job": whole}, {"conn_id": "b", "job": options}]
    first, second = (spec.options for spec in specs(entries, job={"command": "usual", "queue": "shared"}))
    assert (first.command, first.queue) == ("whole", None)
    assert (second.command, second.queue, second.namespace) == ("usual", "shared", "ml")


@pytest.mark.parametrize("operator", [DistributedTrainingOperator, RayActorPoolOperator])
def test_no_job_option_is_taken_for_a_mistyped_argument(dag, operator):
    arguments = {"actor": len, "items": [1]} if operator is RayActorPoolOperator else {}
    options = {name for kind in _KINDS for name in kind.options.model_fields} - {"name", *operator.template_fields}
    changed = operator(task_id="job", **arguments)._with_arguments(dict.fromkeys(options, 1))
    assert changed._job_overrides.keys() == options


def test_each_place_has_its_own_patience(dag):
    entries = ["a", {"conn_id": "b", "failover_after": timedelta(hours=1)}]
    operator = RayActorPoolOperator(task_id="job", actor=len, items=[1], conn_id=entries)
    assert [place.failover_after for place in places_of(operator, None, is_dry_run=True)] == [600, 3600]


@pytest.mark.parametrize("as_given", [list, tuple, repr, json.dumps])
def test_a_list_may_have_become_text(as_given):
    assert entries_of(as_given(["a", {"conn_id": "b", "num_nodes": 2}])) == [("a", {}), ("b", {"num_nodes": 2})]


@pytest.mark.parametrize(
    ("conn_id", "expected"),
    [
        ([], "has 0 entries"),
        (["a"] * 17, "has 17 entries, but must have from 1 to 16"),
        (["a", ""], r"conn_id\[1\] is ''"),
        (["a", ["b"]], r"conn_id\[1\] is a list"),
        (["a", {"image": "x"}], r"conn_id\[1\] is a dict without the key conn_id"),
        (["a", {"conn_id": "b", "queue_timeout": 5}], r"conn_id\[1\] \(b\): queue_timeout cannot differ"),
        (["a", {"conn_id": "b", "failover_after": "soon"}], r"conn_id\[1\] \(b\): .*failover_after is 'soon'"),
        (["a", {"conn_id": "b", "retries": 5}], "retries cannot differ"),
        (["a", {"conn_id": "b", "num_node": 5}], "did you mean 'num_nodes'"),
        ("[a, b]", "begins like a list, but is none"),
    ],
)
def test_a_malformed_list_is_refused(dag, conn_id, expected):
    with pytest.raises(InvalidJobError, match=expected):
        specs(conn_id, command="true")


@pytest.mark.parametrize("wrap", [dict, lambda options: {"job": options}], ids=["entry", "its job"])
def test_a_secret_in_an_entry_is_refused_before_airflow_stores_it(dag, wrap):
    with pytest.raises(InvalidJobError, match="secret_envs") as caught:
        DistributedTrainingOperator(
            task_id="job", conn_id=[{"conn_id": "a", **wrap({"secret_envs": {"K": "hunter2"}})}]
        )
    assert "hunter2" not in str(caught.value)


def test_every_entry_that_could_never_run_the_job_is_named_before_anything_starts(local_site, monkeypatch, run):
    entries = [
        local_site.conn_id,
        "mistyped",
        {"conn_id": local_site.conn_id, "imgae": "x"},
        {"conn_id": unreachable(monkeypatch), "framework": "mpi"},
        {"conn_id": local_site.conn_id, "secret_envs": {"KEY": "variable:absent"}},
    ]
    DistributedTrainingOperator(task_id="job", command="true", conn_id=entries, failover_after=0.1, retries=2)
    outcome = run()
    _, *problems = outcome.failure(InvalidJobError).splitlines()
    expected = ["no such connection", "did you mean 'image'", "cannot run here", "no usable value"]
    for number, (problem, words) in enumerate(zip(problems, expected, strict=True), 1):
        assert problem.startswith(f"  conn_id[{number}] (")
        assert words in problem
    assert outcome.tries["job", -1] == 1
    assert not list(local_site.root.glob("jobs/*"))


def test_the_list_and_its_values_may_be_templates_or_outputs(local_site, monkeypatch, run):
    nowhere, nodes = unreachable(monkeypatch), task(lambda: 2, task_id="nodes")()
    lists = {
        "text": "{{ dag_run.conf.places }}",
        "values": ["{{ dag_run.conf.places[0] }}", {"conn_id": local_site.conn_id, "num_nodes": nodes}],
    }
    for name, conn_id in lists.items():
        DistributedTrainingOperator(task_id=name, command="true", conn_id=conn_id, failover_after="{{ 1 / 10 }}")
    outcome = run(places=[nowhere, {"conn_id": local_site.conn_id, "num_nodes": 2}])
    for name in lists:
        assert outcome.xcom("job_summary", name).items() >= {"conn_id": local_site.conn_id, "nodes": 2}.items()


def test_a_list_of_one_is_a_single_connection(local_site, run):
    DistributedTrainingOperator(task_id="job", command="true", conn_id=[local_site.conn_id], failover_after=5)
    outcome = run()
    assert outcome.xcom("job_summary")["places"] == []
    assert outcome.logged("failover_after has no effect")


def test_a_job_that_nobody_waits_for_goes_to_the_first_place_that_answers(local_site, monkeypatch, run):
    entries = [unreachable(monkeypatch), local_site.conn_id]
    DistributedTrainingOperator(
        task_id="job", command="true", conn_id=entries, failover_after=0.1, wait_for_completion=False
    )
    outcome = run()
    assert local_site.hook.wait(outcome.value()) is None
    assert outcome.logged("No effect here with wait_for_completion=False: failover_after")
