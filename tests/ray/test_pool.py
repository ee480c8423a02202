import json
import os
import runpy
import time
from pathlib import Path

import psutil
import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError, ScaleError
from airflow_provider_distjob.operators import RayActorPoolOperator
from tests.support.dag_runs import run_through_airflow
from tests.support.package_index import write_project
from tests.support.resizing import resize, the_only_job
from tests.support.sites import assert_nothing_left, beside_the_job, in_background
from tests.support.waiting import eventually


def pool(site, task_id="job", **arguments):
    here = {"conn_id": site.conn_id, "checkpoint_root": site.checkpoint_root, "num_workers": 2}
    return RayActorPoolOperator(task_id=task_id, **{**here, **arguments})


class Scaler:
    def __init__(self, factor):
        import ray

        self.factor = factor
        self.built = f"{os.getpid()} {time.time()} {ray.get_runtime_context().current_actor!r}"

    def __call__(self, item):
        time.sleep(0.002)
        return item * self.factor, self.built


def test_an_actor_is_built_once_and_results_come_in_order(site, run):
    @task
    def settings():
        return {"factor": 2}

    items = ["{{ not jinja }}", "x" * 5_000_000, *range(3000)]
    pool(site, actor=Scaler, actor_kwargs=settings(), items=items, min_workers=2, deferrable=True)
    outcome = run()
    assert [result for result, _ in outcome.value()] == [2 * item for item in items]
    builds = {built for _, built in outcome.value()}
    assert len(builds) == 2
    assert all("Actor(Scaler," in built for built in builds)
    assert outcome.logged(r"Scaler: 2 actor\(s\) of 1 CPUs, 0 GPUs each, limited by num_workers. Free on 3 node")
    assert outcome.logged("done=3002 total=3002 failed=0 actors=2 per_second=.* seconds_left=0")
    assert_nothing_left(site)


def test_no_items_and_bad_arguments_start_nothing(site, run, local_site, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", "generic://")
    pool(site, actor=Scaler, items=[], conn_id="not even looked up")
    pool(site, "bad", actor=Scaler, items=[1], gpus=1.5, on_error="skip")
    outcome = run()
    assert outcome.value() == []
    assert "has 2 problems" in outcome.failure(InvalidJobError, "bad")


def troublesome(items):
    for item in items:
        with (runtime.checkpoint_dir() / str(item)).open("a") as tries:
            tries.write("x")
        if item == "flaky" and (runtime.checkpoint_dir() / item).read_text() == "x":
            raise OSError("only at first")
        if item == "raises":
            items.reverse()
            raise ValueError("bad item")
        if item == "kills":
            os._exit(1)
        if item == "hangs":
            time.sleep(600)
    return items


@pytest.mark.extended
def test_items_that_raise_hang_or_kill_their_actor_are_collected(site, run):
    items = [*range(20), "raises", 21, "kills", 23, 24, "flaky", "hangs", *range(27, 40)]
    pool(site, actor=troublesome, items=items, batch_size=2, on_error="collect", max_item_retries=1, item_timeout=2)
    outcome = run()
    death = outcome.value()[22]["error"]
    assert death.startswith("its actor died: The actor is dead because its worker process has died")
    errors = {20: "ValueError: bad item", 22: death, 26: "it passed the item_timeout of 2 s"}
    assert outcome.value() == [
        {"error": errors[index], "index": index} if index in errors else item for index, item in enumerate(items)
    ]
    assert outcome.xcom("job_summary")["metrics"]["failed"] == 3


class Unbuildable:
    def __init__(self):
        raise FileNotFoundError("model.pt")

    def __call__(self, item):
        return item


@pytest.mark.extended
def test_a_constructor_that_fails_is_reported_once(site, run):
    pool(site, actor=Unbuildable, items=[1, 2])
    outcome = run()
    message = outcome.failure(JobFailedError)
    assert message.splitlines()[1].endswith("The actor Unbuildable cannot be built: FileNotFoundError: model.pt")
    assert f'File "{__file__}"' in message


@pytest.mark.extended
def test_an_actor_that_can_never_be_placed_ends_the_wait(site, run):
    pool(site, actor=Scaler, actor_kwargs={"factor": 1}, items=[1], gpus=3, resource_timeout=3)
    message = run().failure(JobFailedError)
    assert "NoResourcesAvailableError: 0 of the 1 actor(s)" in message
    assert "limited by what fits on each node" in message


@pytest.mark.extended
def test_a_pools_gpu_hours_are_those_of_its_actors(site, run):
    def wait(seconds):
        time.sleep(seconds)

    pool(site, actor=wait, items=[4], gpus=0.5, num_workers=1, log_ranks=[])
    summary = run().xcom("job_summary")
    assert 0.5 * 4 <= 3600 * summary["gpu_hours"] + 0.01 < 0.5 * summary["time"]["running"]


def fails_in_the_first_job(item):
    first = runtime.checkpoint_dir() / "first job"
    if not first.exists():
        first.write_text(os.environ["DISTJOB_JOB_ID"])
    is_first = first.read_text() in ("", os.environ["DISTJOB_JOB_ID"])
    if is_first and item["n"] == 30_000:
        raise KeyError("not yet")
    return item["n"], is_first


@pytest.mark.extended
def test_a_retry_skips_what_is_written(site, run, tmp_path):
    lines = "".join(json.dumps({"n": number}) + "\r\n" for number in range(40_000))
    (tmp_path / "in.jsonl").write_text(f"{lines}\n", encoding="utf-8-sig")
    (tmp_path / "out.jsonl").write_text("from another run\n")
    pool(site, actor=fails_in_the_first_job, items=tmp_path / "in.jsonl", output_path=tmp_path / "out.jsonl", retries=1)
    outcome = run()
    assert "Item 30000 ({'n': 30000}) failed 3 time(s): KeyError: 'not yet'" in str(outcome.errors[0])
    assert outcome.value() == {"output_path": str(tmp_path / "out.jsonl"), "count": 40_000}
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [number for number, _ in results] == list(range(40_000))
    assert 10_000 < sum(is_first for _, is_first in results) <= 30_000


def where(item, signs):
    import ray

    node = ray.get_runtime_context().get_node_id()
    Path(signs, node).write_text(str(os.getpid()))
    while not Path(signs, "go").exists():
        time.sleep(0.1)
    return node


@pytest.mark.extended
def test_it_waits_for_a_node_grows_into_another_and_survives_losing_one(site, run, tmp_path):
    def change_the_cluster():
        def has_demand():
            actors = site.cluster.listed("actors")
            return any(actor["class_name"] == "where" and actor["state"] == "PENDING_CREATION" for actor in actors)

        eventually(has_demand, "an actor waits for a place")
        nodes = []
        for _ in range(2):
            nodes.append(site.add_node(num_cpus=5))
            eventually((tmp_path / nodes[-1]).exists, "an actor works there")
        actor = psutil.Process(int((tmp_path / nodes[0]).read_text()))
        site.lose_node(nodes[0])
        eventually(lambda: not psutil.wait_procs([actor], timeout=0)[1], "its actor ends")
        (tmp_path / "go").touch()
        return nodes[1]

    changed = beside_the_job(site, change_the_cluster)
    arguments = {"actor_kwargs": {"signs": tmp_path}, "items": list(range(6)), "max_item_retries": 0}
    pool(site, actor=where, cpus=5, num_workers=None, ignore_head_node=True, run_timeout=200, **arguments)
    outcome = run()
    remaining_node = changed.result()
    assert outcome.value() == [remaining_node] * 6
    assert outcome.logged("its node was lost: .*(node has died|unavailable)")


@pytest.mark.ray
@pytest.mark.extended
def test_the_example_trains_and_then_scores_on_a_private_ray(database):
    example = Path(__file__).parents[2] / "dags_examples/train_and_score.py"
    dag = runpy.run_path(str(example))["train_and_score"]()
    dag.relative_fileloc = example.name
    assert run_through_airflow(dag).value("accuracy") > 0.9


def until_told(item, board):
    while item == "last" and not Path(board, "finish").exists():
        time.sleep(0.1)
    return item


@pytest.mark.extended
def test_a_running_pool_grows_and_shrinks_and_loses_no_item(site, run):
    board, _ = site.shared_folder()
    items = [*range(200), "last"]
    pool(site, actor=until_told, actor_kwargs={"board": str(board)}, items=items, num_workers=1)

    def actors():
        listed = site.cluster.listed("actors")
        return sum(one["class_name"] == "until_told" and one["state"] == "ALIVE" for one in listed)

    def grow_and_shrink():
        try:
            ref = the_only_job(site)
            changes = [resize(ref, "up", by=2), actors(), resize(ref, "down", workers=2)]
            eventually(lambda: actors() == 2, "one actor leaves")
            with pytest.raises(ScaleError, match=r"wait for a place\. It goes on with 2"):
                resize(ref, "too far", workers=12, seconds=5)
            return changes
        finally:
            (board / "finish").touch()

    resized = in_background(grow_and_shrink)
    assert run().value() == items
    assert resized.result() == [{"before": 1, "after": 3}, 3, {"before": 3, "after": 2}]


def greet(item):
    import greeting
    import trainer

    return f"{item} {greeting.VERSION} {trainer.NAME}"


def test_actors_have_the_requirements_and_the_project(site, index, tmp_path, run):
    index.publish("greeting", "1.0")
    write_project(tmp_path / "trainer", "NAME = 'mine'")
    pool(site, actor=greet, items=["a", "b"], requirements="trainer/pyproject.toml", envs=index.envs)
    assert run().value() == ["a 1.0 mine", "b 1.0 mine"]
    assert index.downloads.count("greeting-1.0-py3-none-any.whl") <= 2, "once for its metadata, and once to install"


def greeting_version(_):
    import greeting

    return greeting.VERSION


@pytest.mark.extended
@pytest.mark.parametrize("trouble", ["slow", "refused"])
def test_an_actors_machine_installs_the_drivers_versions_or_says_why_not(ray_site, index, run, trouble):
    index.publish("greeting", "1.0")
    # The variable gives each Ray node an environment of its own, as if it were another machine.
    requirements = ["greeting; os_name != '${RAY_RAYLET_PID}'"]
    envs = {**index.envs, "UV_NO_CACHE": "1"}
    pool(ray_site, actor=greeting_version, items=[1, 2], requirements=requirements, envs=envs, ignore_head_node=True)
    answer = index.answer

    def once_the_driver_has_installed(*request):
        if not list(ray_site.cluster.folder.glob("home/.cache/distjob/entries/*/notes.json"))[len(earlier) :]:
            return answer(*request)
        index.publish("greeting", "2.0")
        if trouble == "refused":
            return 401, b""
        # Longer than Ray waits for a worker to start, in pauses that uv sits out.
        time.sleep(max(0, min(25, first_seen.setdefault("at", time.time()) + 75 - time.time())))
        return answer(*request)

    earlier, first_seen = list(ray_site.cluster.folder.glob("home/.cache/distjob/entries/*/notes.json")), {}
    index.answer = once_the_driver_has_installed
    outcome = run()
    if trouble == "slow":
        assert outcome.value() == ["1.0", "1.0"]
        assert time.time() - first_seen["at"] > 60
    else:
        assert "cannot be built: The requirements cannot be installed" in outcome.failure(JobFailedError)
