"""A list of places, with each backend as the one that has no room."""

import contextlib
import json
import re
import time
from pathlib import Path

import pytest
from airflow.sdk import task

from airflow_provider_distjob.exceptions import JobCancelledError, JobFailedError, JobTimeoutError
from airflow_provider_distjob.hooks import DistJobHook
from airflow_provider_distjob.lifecycle import actions
from airflow_provider_distjob.operators import DistributedTrainingOperator, ElasticScaleOperator, RayActorPoolOperator
from airflow_provider_distjob.sensors import DistributedJobSensor
from tests.support.api_proxy import ApiProxy
from tests.support.azure.service import Fault
from tests.support.cluster import evict, item
from tests.support.crashing import crash_once
from tests.support.dag_runs import logged_so_far
from tests.support.places import entry, places_of, taken_away, unreachable, with_no_room
from tests.support.resizing import Elastic
from tests.support.sites import assert_nothing_left, beside_the_job
from tests.support.waiting import eventually

WHERE = 'echo "ran as $DISTJOB_JOB_ID for $WHERE"'


@pytest.fixture
def fallback(other_local_site):
    return other_local_site


def job(conn_id, **arguments):
    defaults = {"command": WHERE, "failover_after": 3, "grace_period": 5}
    return DistributedTrainingOperator(task_id="job", conn_id=conn_id, **{**defaults, **arguments})


@pytest.mark.slow
def test_a_job_that_finds_no_room_is_withdrawn_and_runs_at_the_next_place(site, fallback, deferrable, monkeypatch, run):
    with with_no_room(site, monkeypatch) as full:
        job([full, entry(fallback, envs={"WHERE": "the second"})], envs={"WHERE": "any"}, deferrable=deferrable)
        outcome = run()
    outcome.value()
    ref, summary = outcome.xcom("job_ref"), outcome.xcom("job_summary")
    assert outcome.printed("rank 0") == [f"ran as {ref['name']}-r1 for the second"]
    assert (ref["conn_id"], summary["conn_id"], summary["preemptions"]) == (fallback.conn_id, fallback.conn_id, 0)
    first, second = summary["places"]
    assert (first["conn_id"], first["job"], second["job"]) == (site.conn_id, ref["name"], f"{ref['name']}-r1")
    assert first["waited_seconds"] >= 2
    assert "did not start within failover_after" in first["reason"]
    assert outcome.logged(rf"waited at {site.conn_id} for .* and moves on to {fallback.conn_id}")
    assert [visit["conn_id"] for visit in outcome.xcom("job_progress")["places"]] == [site.conn_id, fallback.conn_id]
    assert not any(outcome.xcom(key) for key in ("_link_ray", "_link_azureml"))
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_job_that_cannot_be_placed_on_the_cluster_runs_on_ray(kubernetes_site, ray_site, deferrable, run):
    places = [entry(kubernetes_site, node_selectors={"pool": "none"}), entry(ray_site, num_nodes=2)]

    @task.distributed_job(conn_id=places, failover_after=20, num_nodes=3, deferrable=deferrable)
    def job():
        import torch

        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.tensor(1))
        return total

    job()
    outcome = run()
    assert outcome.value() == 2
    assert outcome.xcom("job_summary")["backend"] == "ray"
    assert "node affinity/selector" in outcome.xcom("job_summary")["places"][0]["reason"]
    assert outcome.xcom("_link_ray").endswith("-r1")
    eventually(lambda: not kubernetes_site.everything(), "nothing is left on the cluster")


@pytest.mark.parametrize("min_workers", [None, pytest.param(2, marks=pytest.mark.extended)], ids=["fixed", "elastic"])
def test_an_evicted_job_goes_on_from_its_step_at_the_next_place(kubernetes_site, fallback, s3, min_workers, run):
    from tests.support.loop_job import LoopJob, assert_undisturbed

    on_cluster, here = LoopJob(kubernetes_site), LoopJob(fallback)
    with kubernetes_site.reaching_loopback(), contextlib.ExitStack() as stack:
        first = entry(kubernetes_site, datas={"shared": "/mnt/shared"}, envs=on_cluster.options["envs"])
        places = [first, entry(fallback, envs=here.options["envs"], num_nodes=1, min_workers=1)]
        sizes = {"num_nodes": 2, "min_workers": min_workers, "max_workers": min_workers and 3}
        job(
            places, command=here.options["command"], checkpoint_root=s3.url, failover_after=20, grace_period=20, **sizes
        )

        def evict_and_finish():
            on_cluster.trains_on(2)
            stack.enter_context(taken_away(kubernetes_site))
            evict(kubernetes_site, *kubernetes_site.live_jobs())
            here.trains_on(1)
            (here.board / "finish").touch()

        evicting = beside_the_job(fallback, evict_and_finish)
        outcome = run()
        evicting.result()
    assert_undisturbed(outcome.value())
    last_on_cluster = max(one["step"] for one in on_cluster.ledger() if one["updated"])
    assert here.ledger()[0]["step"] == last_on_cluster + 1
    summary = outcome.xcom("job_summary")
    assert (summary["preemptions"], outcome.tries["job", -1]) == (1, 1)
    assert places_of(outcome) == [kubernetes_site.conn_id, kubernetes_site.conn_id, fallback.conn_id]


@pytest.mark.parametrize("loss", [pytest.param("evicted", marks=pytest.mark.extended), "suspended"])
def test_a_job_whose_checkpoint_cannot_follow_stays(kubernetes_site, fallback, loss, run):
    site, saved = kubernetes_site, "$DISTJOB_CHECKPOINT_DIR/step"
    command = f"[ -e {saved} ] && exec echo resumed; touch {saved}; echo saved; sleep 600"
    job([entry(site), entry(fallback, envs={"WHERE": "here"})], command=command, failover_after=12)

    def suspend(name, is_suspended):
        site.kubectl(
            "patch",
            "job",
            site.get("jobs")[0]["metadata"]["name"],
            "-p",
            json.dumps({"spec": {"suspend": is_suspended}}),
        )

    def take_its_room_for_a_while():
        (name,) = eventually(site.live_jobs, "the job starts")
        eventually(lambda: site.all_have_printed(name, "saved"), "it has saved")
        with taken_away(site):
            evict(site, name) if loss == "evicted" else suspend(name, True)
            eventually(lambda: logged_so_far("stays at"), "the log says that it stays", timeout=90)
            time.sleep(15 if loss == "evicted" else 0)
        if loss == "suspended":
            suspend(name, False)

    beside = beside_the_job(site, take_its_room_for_a_while)
    outcome = run()
    beside.result()
    outcome.value()
    assert outcome.printed("rank 0")[-1] == "resumed"
    assert outcome.logged(f"stays at {site.conn_id}, because its checkpoint cannot follow it to {fallback.conn_id}")
    assert fallback.conn_id not in places_of(outcome)


@pytest.mark.parametrize("hard", [{"count/jobs.batch": "0"}, {"pods": "1"}], ids=["refused", "seen beforehand"])
def test_a_cluster_without_quota_is_passed_over_at_once(kubernetes_site, fallback, hard, run):
    kubernetes_site.apply(item("v1", "ResourceQuota", "small", spec={"hard": hard}))
    eventually(lambda: kubernetes_site.get("resourcequotas")[0]["status"], "the quota is counted")
    kubernetes_site.may_see_capacity()
    job([entry(kubernetes_site, num_nodes=3), fallback.conn_id], failover_after=600)
    outcome = run()
    outcome.value()
    first, _ = outcome.xcom("job_summary")["places"]
    assert first["job"] is None
    assert re.search("quota.*small", first["reason"])
    assert not kubernetes_site.everything()


@pytest.mark.parametrize("has_good_place", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_place_that_will_never_start_the_job_is_left_at_once(kubernetes_site, fallback, has_good_place, run):
    site = kubernetes_site
    site.apply(item("v1", "ResourceQuota", "small", spec={"hard": {"requests.cpu": "1"}}))
    eventually(lambda: site.get("resourcequotas")[0]["status"], "the quota is counted")
    job([entry(site), fallback.conn_id if has_good_place else entry(site)], failover_after=600, deferrable=True)
    outcome = run()
    first, _ = outcome.xcom("job_summary")["places"]
    assert re.match("it can never start there: .*must specify requests.cpu", first["reason"])
    if has_good_place:
        outcome.value()
    else:
        assert re.search(r"must specify(?s:.*)conn_id\[1\] .*: it ended there", outcome.failure(JobFailedError))


def test_azure_without_quota_is_passed_over_at_once(azure_site, fallback, run):
    azure_site.service.lacks_quota = True
    job([entry(azure_site), fallback.conn_id], failover_after=600)
    outcome = run()
    outcome.value()
    assert "quota" in outcome.xcom("job_summary")["places"][0]["reason"]
    assert not azure_site.service.runs


@pytest.mark.extended
@pytest.mark.parametrize("has_store", [False, True])
def test_a_job_that_azure_has_queued_again_moves_only_with_its_checkpoint(azure_site, fallback, s3, has_store, run):
    service, command = azure_site.service, '[ "$WHERE" ] || [ -e $MARK ] || { touch $MARK; sleep 600; }'
    envs = {"MARK": f"{azure_site.shared_folder()[1]}/mark"}
    places = [entry(azure_site), entry(fallback, envs={"WHERE": "here"})]
    job(places, command=command, envs=envs, checkpoint_root=s3.url if has_store else None, deferrable=True)

    def reclaim():
        eventually(Path(envs["MARK"]).exists, "the job runs", timeout=120)
        service.hold, azure_site.only_run.preempted = "Queued", True
        eventually(lambda: logged_so_far("stays at|moves on"), "the task decides")
        service.hold = None

    beside = beside_the_job(azure_site, reclaim)
    outcome = run()
    beside.result()
    assert outcome.xcom("job_summary")["conn_id"] == (fallback if has_store else azure_site).conn_id


@pytest.mark.extended
def test_a_submit_to_azure_whose_answer_is_lost_starts_no_second_job(azure_site, fallback, run):
    azure_site.service.faults.append(Fault("PUT .*/jobs/", "drop"))
    job([entry(azure_site), fallback.conn_id], failover_after=600)
    assert places_of(run()) == [azure_site.conn_id]


@pytest.mark.extended
def test_a_submit_whose_answer_is_lost_is_settled_before_any_move(kubernetes_site, fallback, monkeypatch, run):
    site = kubernetes_site
    with contextlib.closing(ApiProxy(site)) as proxy:
        dark_until = []

        def lose_reply(request):
            if is_first_create := request.method == "POST" and request.path.endswith("/jobs") and not dark_until:
                dark_until.append(time.monotonic() + 12)
            return is_first_create

        proxy.lose_reply = lose_reply
        proxy.answer = lambda _: "cut" if dark_until and time.monotonic() < dark_until[0] else None
        monkeypatch.setenv(f"AIRFLOW_CONN_{site.conn_id.upper()}", json.dumps(site.connection_through(proxy.url)))
        job([entry(site, node_selectors={"pool": "none"}), fallback.conn_id], failover_after=2)
        outcome = run()
    outcome.value()
    assert outcome.xcom("job_summary")["places"][0]["waited_seconds"] > 12
    assert len(outcome.printed("rank 0")) == 1
    eventually(lambda: not site.everything(), "nothing is left on the cluster")


def square(number):
    return number * number


@pytest.mark.extended
def test_a_pool_leaves_a_ray_cluster_that_has_no_room_for_its_actors(ray_site, run):
    places = [entry(ray_site, cpus=1000, failover_after=15), entry(ray_site, failover_after=600)]
    RayActorPoolOperator(task_id="job", actor=square, items=[1, 2, 3], max_workers=1, conn_id=places)
    outcome = run()
    assert outcome.value() == [1, 4, 9]
    assert outcome.xcom("job_ref")["generation"] == 1


def test_a_place_that_cannot_be_reached_is_passed_over(fallback, monkeypatch, run):
    job([unreachable(monkeypatch), fallback.conn_id], failover_after=1)
    outcome = run()
    outcome.value()
    assert outcome.xcom("job_ref")["generation"] == 0
    assert outcome.logged("nowhere is passed over: it cannot be reached")
    assert places_of(outcome) == ["nowhere", fallback.conn_id]


@pytest.mark.slow
def test_with_no_place_that_answers_the_task_goes_round_until_its_queue_timeout(monkeypatch, deferrable, run):
    job(
        [unreachable(monkeypatch), unreachable(monkeypatch, "other")],
        failover_after=0.5,
        queue_timeout=6,
        deferrable=deferrable,
    )
    outcome = run()
    message = outcome.failure(JobTimeoutError)
    assert re.search(
        r"queue_timeout of 6 s before any place took it.\n.*\(nowhere\): it cannot.*\n.*\(other\): it", message
    )
    assert len(outcome.logged("other is passed over")) > 1
    assert places_of(outcome) == ["nowhere", "other"]


@pytest.mark.slow
def test_queue_timeout_counts_the_wait_at_all_places(local_site, monkeypatch, run):
    with with_no_room(local_site, monkeypatch) as full:
        # No single wait is that long, so a count that began anew at each place would never end the task.
        job([full, full], failover_after=1, queue_timeout=6)
        outcome = run()
    assert "queue_timeout of 6 s" in outcome.failure(JobTimeoutError)
    assert_nothing_left(local_site)


@pytest.mark.slow
def test_after_the_last_place_the_job_goes_back_to_the_first(local_site, monkeypatch, run):
    def make_room():
        eventually(lambda: logged_so_far("Submitted .*-r2 "), "the job has left both places", timeout=120)
        (local_site.root / "let-go").touch()

    with with_no_room(local_site, monkeypatch) as full:
        job([full, full], failover_after=1)
        beside_the_job(local_site, make_room)
        outcome = run()
    outcome.value()
    assert [visit["entry"] for visit in outcome.xcom("job_summary")["places"]][:3] == [0, 1, 0]


@pytest.mark.slow
def test_a_job_keeps_its_place_in_the_queue_while_no_other_place_answers(local_site, monkeypatch, run):
    with contextlib.ExitStack() as stack:
        job([stack.enter_context(with_no_room(local_site, monkeypatch)), unreachable(monkeypatch)], failover_after=1)

        def make_room():
            eventually(lambda: len(logged_so_far("goes on waiting")) > 1, "the task has looked elsewhere twice")
            (local_site.root / "let-go").touch()

        beside_the_job(local_site, make_room)
        outcome = run()
    outcome.value()
    assert outcome.xcom("job_ref")["generation"] == 0


def test_failing_code_moves_no_job_and_its_retry_stays_with_the_checkpoint(local_site, fallback, monkeypatch, run):
    job([unreachable(monkeypatch), local_site.conn_id, fallback.conn_id], command="exit 3", retries=1, failover_after=1)
    outcome = run()
    assert "exit code 3" in outcome.failure(JobFailedError)
    assert len(list(local_site.root.glob("jobs/*"))) == 2
    assert places_of(outcome) == [local_site.conn_id]
    assert not list(fallback.root.glob("jobs/*"))


@pytest.mark.slow
@pytest.mark.parametrize("after", [False, True], ids=["before the stop", "after the stop"])
def test_a_retry_finishes_a_move_that_a_crash_has_interrupted(local_site, fallback, after, monkeypatch, run):
    crash_once(monkeypatch, actions, "stop_and_wait", after=after)
    with with_no_room(local_site, monkeypatch) as full:
        job([full, fallback.conn_id], retries=1, failover_after=1)
        outcome = run()
    outcome.value()
    assert (outcome.tries["job", -1], outcome.xcom("job_ref")["generation"]) == (2, 1)
    assert places_of(outcome) == [local_site.conn_id, fallback.conn_id]


@pytest.mark.slow
def test_a_job_that_has_ended_just_before_it_is_withdrawn_does_not_run_again(local_site, fallback, monkeypatch, run):
    stop_and_wait = actions.stop_and_wait

    async def too_late(backend, ref, *rest):
        (local_site.root / "let-go").touch()
        eventually(lambda: local_site.saved_status(ref.submission)["state"] == "succeeded", "the job runs and ends")
        return await stop_and_wait(backend, ref, *rest)

    monkeypatch.setattr(actions, "stop_and_wait", too_late)
    with with_no_room(local_site, monkeypatch) as full:
        job([full, fallback.conn_id], failover_after=1)
        outcome = run()
    outcome.value()
    assert len(outcome.printed("rank 0")) == 1
    assert places_of(outcome) == [local_site.conn_id]


@pytest.mark.slow
def test_an_earlier_reference_and_the_name_lead_to_the_job(local_site, fallback, monkeypatch, run):
    elastic = Elastic(fallback)

    def first_ref():
        (path,) = (one for one in local_site.root.glob("jobs/job-*/ref.json"))
        return json.loads(path.read_text())["ref"]

    def finish():
        eventually(lambda: elastic.starts() == [2], "the job runs")
        (elastic.board / "finish").touch()

    with with_no_room(local_site, monkeypatch) as full:
        arguments = {name: elastic.options[name] for name in ("command", "envs")}
        earlier = task(first_ref)()
        job([full, entry(fallback, num_nodes=2, max_workers=3)], failover_after=1, **arguments) >> earlier
        DistributedJobSensor(task_id="by_ref", job=earlier, deferrable=True)
        earlier >> DistributedJobSensor(task_id="by_name", job="job", conn_id=[full, fallback.conn_id])
        ElasticScaleOperator(task_id="scale", job=earlier, by=1)
        beside_the_job(fallback, finish)
        outcome = run()
    assert outcome.value() == outcome.value("by_ref") == outcome.value("by_name") == 2
    assert "-r1 has ended (succeeded), so there is nothing to resize" in str(outcome.errors[-1])
    assert DistJobHook().wait(first_ref()) == 2


@pytest.mark.slow
def test_a_cancel_through_an_earlier_reference_ends_the_task(local_site, fallback, monkeypatch, run):
    def cancel():
        eventually(fallback.live_jobs, "the job has moved")
        (path,) = local_site.root.glob("jobs/job-*/ref.json")
        return DistJobHook().cancel(json.loads(path.read_text())["ref"])

    with with_no_room(local_site, monkeypatch) as full:
        job([full, fallback.conn_id], failover_after=1, command="sleep 600")
        cancelling = beside_the_job(fallback, cancel)
        outcome = run()
    assert cancelling.result().state == "cancelled"
    assert "-r1 was cancelled outside Airflow" in outcome.failure(JobCancelledError)


def test_a_retry_stays_with_the_checkpoint_when_one_connection_has_become_a_list(local_site, fallback, run):
    places = f"{{{{ {local_site.conn_id!r} if ti.try_number == 1 else {[fallback.conn_id, local_site.conn_id]} }}}}"
    job(places, command='cd "$DISTJOB_CHECKPOINT_DIR"; [ -e saved ] || { touch saved; exit 1; }', retries=1)
    outcome = run()
    outcome.value()
    assert places_of(outcome) == [local_site.conn_id]
