import builtins
import contextlib
import json
import os
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob import sizing
from airflow_provider_distjob.sizing import Stage, curator, ray_capacity
from airflow_provider_distjob.sizing.core import Amounts, Node, size_pool, slots

RECORDED = Path(os.environ.get("DISTJOB_TEST_CRDS", "-")).with_name("sizing") / "curator_cases.json"
# The right answers, where Curator's are wrong or wasteful and are not the number that can be placed.
BETTER = {"c14": 0, "c15": 0, "c18": 2, "c23": 2, "c43": 1, "c52": 7, "c53": 16, "c54": 16}


@pytest.fixture
def cluster(monkeypatch):
    """A clock, and the nodes that there are from each time on."""
    state = SimpleNamespace(now=0, stages=[], demands=0)

    def live_nodes(ignore_head_node=False):
        nodes = [nodes for since, nodes in state.stages if since <= state.now][-1]
        return [
            Node("", Amounts(one["free_cpus"], one["free_gpus"]), Amounts(one["total_cpus"], one["total_gpus"]))
            for one in nodes
            if one["alive"] and not (ignore_head_node and one["head"])
        ]

    def sleep(seconds):
        state.now += seconds

    def demand(stage):
        state.demands += 1
        return contextlib.nullcontext(lambda: False)

    monkeypatch.setattr(ray_capacity, "live_nodes", live_nodes)
    monkeypatch.setattr(curator, "time", SimpleNamespace(monotonic=lambda: state.now, sleep=sleep))
    monkeypatch.setattr(curator, "_demand_for", demand)
    return state


def test_curators_recorded_cases(cluster):
    if not RECORDED.exists():
        pytest.skip("needs sizing/curator_cases.json beside the folder DISTJOB_TEST_CRDS")
    for case in json.loads(RECORDED.read_text())["cases"]:
        arguments, expected = case["input"], case["expected"]
        later = [(one["at_s"], one["nodes"]) for one in arguments.pop("later", [])]
        cluster.now, cluster.demands, cluster.stages = 0, 0, [(0, arguments.pop("nodes")), *later]
        arguments.update({"stage": Stage("stage", **arguments["stage"])} if "stage" in arguments else {})
        if case["id"] in BETTER:
            expected = {"value": BETTER[case["id"]]}
        elif case["weakness"] and "placeable" in case:
            expected = {"value": case["placeable"]} if case["placeable"] else {"error_base": "ValueError"}
        function = getattr(sizing, case["function"])
        if "value" in expected:
            assert json.loads(json.dumps(function(**arguments))) == expected["value"], case
        else:
            with pytest.raises(getattr(builtins, expected["error_base"])):
                function(**arguments)
        assert bool(cluster.demands) == (case["id"] in ("c54", "c55"))


def test_the_explanation_has_what_was_free_reserved_and_limiting():
    nodes = [Node(name, Amounts(8, 1), Amounts(8, 2)) for name in "ab"]
    assert size_pool(nodes, Stage("Scorer", cpus=2, gpus=0.1), 100, Amounts(3)).explanation == (
        "Scorer: 6 actor(s) of 2 CPUs, 0.1 GPUs each, limited by the free CPUs, less the reservation. "
        "Free on 2 node(s): 16 CPUs, 2 GPUs. Reserved: 3 CPUs, 0 GPUs."
    )


def test_a_stage_of_curators_own_is_understood():
    stage = SimpleNamespace(name="a", resources=SimpleNamespace(cpus=0.1, gpus=0), batch_size=1, num_workers=lambda: 0)
    assert sizing.calculate_optimal_actors_for_resources(stage, 100, (1, 0)) == 10


def hundredths(most):
    return st.integers(0, most).map(lambda number: Fraction(number, 100))


@given(
    nodes=st.lists(st.tuples(hundredths(800), st.integers(0, 4), hundredths(99)), max_size=4),
    cpus=hundredths(400).filter(bool),
    gpus=hundredths(100) | st.integers(1, 3),
    reserved=st.tuples(hundredths(300), hundredths(200)),
)
def test_that_many_can_be_placed_and_one_more_cannot(nodes, cpus, gpus, reserved):
    free = [[cores, [1] * whole + [part]] for cores, whole, part in nodes]

    def place_one():
        left = [sum(node[0] for node in free) - cpus, sum(sum(node[1]) for node in free) - gpus]
        if left[0] < reserved[0] or (gpus and left[1] < reserved[1]):
            return False
        for node in free:
            share, count = (1, gpus) if gpus >= 1 else (gpus, 1)
            devices = [index for index, rest in enumerate(node[1]) if rest >= share][: int(count)]
            if node[0] >= cpus and len(devices) == count:
                node[0] -= cpus
                node[1] = [rest - share * (index in devices) for index, rest in enumerate(node[1])]
                return True
        return False

    snapshot = [Node("", Amounts(float(cores), float(whole + part)), Amounts()) for cores, whole, part in nodes]
    count, _ = slots(snapshot, Amounts(float(cpus), float(gpus)), Amounts(*map(float, reserved)))
    assert all(place_one() for _ in range(count))
    assert not place_one()
