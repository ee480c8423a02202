"""Elastic jobs that lose nodes. No task watches while the faults happen, unless a test is about what the task shows."""

import contextlib
import os
import random
import re
import signal
import time

import psutil
import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobFailedError, JobPreemptedError
from tests.support.loop_job import IMPATIENT, NODE_TIMEOUT, LoopJob, assert_undisturbed
from tests.support.resizing import Elastic, resize, the_only_job
from tests.support.sites import assert_nothing_left, beside_the_job, script
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.ci_sites("local")]


@pytest.fixture(params=["local", "kubernetes", "ray"])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def processes(entries):
    return [entry["process"] for entry in entries]


def timeline(outcome):
    return [f"{kind}: {text}" for _, kind, text in outcome.xcom("job_progress")["timeline"]]


@pytest.mark.ci_sites("kubernetes")
def test_a_loop_outlives_its_first_node_and_a_resize_in_the_same_processes(site):
    job = LoopJob(site, workers=2).submit()
    first, second = job.trains_on(2)
    site.kill_node(job.ref, first)
    assert processes(job.trains_on(1)) == [second["process"]]
    _, replacement = job.trains_on(2)
    assert resize(job.ref, "up", by=1) == {"before": 2, "after": 3}
    assert processes(job.trains_on(3))[:2] == processes([second, replacement])
    # Only the node that came last has the number 0 now, and that is the one which a resize keeps.
    assert resize(job.ref, "down", workers=1) == {"before": 3, "after": 1}
    assert processes(job.trains_on(1)) == [replacement["process"]]
    assert_undisturbed(job.finish())
    assert not job.has_read_a_checkpoint()
    assert_nothing_left(site)


def test_the_task_shows_who_left_and_takes_the_result_from_the_new_rank_0(site, run):
    job = LoopJob(site, workers=2)
    site.task(job=job.options, num_nodes=2, deferrable=True)

    def kill_rank_0():
        job.order(job.trains_on(2)[0], "rank SIGKILL")
        job.trains_on(1)
        job.trains_on(2)
        job.tell_to_finish()

    acting = beside_the_job(site, kill_rank_0)
    outcome = run()
    acting.result()
    assert_undisturbed(outcome.value())
    events = [text for text in timeline(outcome) if text.startswith(("node left", "regrouped"))]
    assert [text.partition("; training paused for ")[0] for text in events] == [
        "node left: worker-0: a rank was killed by SIGKILL",
        "regrouped: from 2 to 1 workers",
        "regrouped: from 1 to 2 workers",
    ]
    assert outcome.logged(r"\[rank 0\] finished as rank 0 on node 1")
    assert outcome.logged(r"Node left: worker-0")
    summary = outcome.xcom("job_summary")
    assert (summary["node_losses"], summary["preemptions"], summary["warnings"]) == (1, 0, [])
    pauses = [float(text.partition("training paused for ")[2].removesuffix(" s")) for text in events[1:]]
    assert (summary["time"]["paused"] > 0, summary["time"]["paused"]) == (True, pytest.approx(sum(pauses), abs=0.11))


def test_two_of_three_nodes_are_lost_at_once_and_below_min_workers_the_job_saves_and_waits(local_site):
    job = LoopJob(local_site, workers=3, min_workers=2, envs={"LOADERS": "1"}).submit()
    *doomed, survivor = job.trains_on(3)
    # The worst moment: only the doomed ranks have run the user's code for the last step.
    job.hold_after_a_short_step(doomed[0])
    for entry in doomed:
        local_site.kill_node(job.ref, entry)
    eventually(lambda: list(local_site.root.rglob("elastic-loop.pt")), "the survivor saves")
    assert processes(job.trains_on(3, without=processes(doomed)))[0] == survivor["process"]
    assert_undisturbed(job.finish())
    assert 1 not in {entry["world_size"] for entry in job.ledger()}
    assert [log.name for log in local_site.root.rglob("worker-*.log") if b"Traceback" in log.read_bytes()] == []
    assert not job.has_read_a_checkpoint()


@pytest.mark.extended
@pytest.mark.parametrize(("workers", "whom"), [(3, "node"), (2, "node"), (2, "rank")])
def test_a_frozen_first_node_is_left_out_and_commits_nothing_afterwards(local_site, workers, whom):
    job = LoopJob(local_site, workers=workers, envs={"INTERVAL": "0.1", **IMPATIENT}).submit()
    frozen, *others = job.trains_on(workers)
    job.order(frozen, f"{whom} SIGSTOP")
    frozen_at = time.time()
    went_on = job.trains_on(workers - 1)
    assert processes(went_on) == processes(others)
    assert went_on[0]["time"] - frozen_at > NODE_TIMEOUT - 1
    for process in local_site.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    job.trains_on(workers, without=[frozen["process"]])
    assert_undisturbed(job.finish())
    its_updates = [one for one in job.ledger() if one["process"] == frozen["process"] and one["updated"]]
    assert its_updates[-1]["time"] < went_on[0]["time"]
    logs = "".join(log.read_text() for log in local_site.root.rglob("worker-*.log"))
    assert max(map(float, re.findall(r"training paused for ([\d.]+) s", logs))) > NODE_TIMEOUT - 1


def test_a_node_that_is_given_notice_leaves_between_two_steps(site):
    job = LoopJob(site, workers=2).submit()
    first, second = job.trains_on(2)
    site.give_notice(job.ref, first)
    assert processes(job.trains_on(1)) == [second["process"]]
    assert_undisturbed(job.finish())
    # It commits the last step that it begins, and the other node does none twice.
    ledger = job.ledger()
    begun = [entry for entry in ledger if entry["process"] == first["process"]]
    assert begun[-1]["updated"]
    assert not {one["step"] for one in begun} & {one["step"] for one in ledger if one["world_size"] == 1}


def test_an_exception_fails_the_job_with_blame(site):
    job = LoopJob(site, workers=2).submit()
    job.order(job.trains_on(2)[1], "raise")
    with pytest.raises(JobFailedError, match=r"rank 1 \(worker-1.*failed first.*\n  ValueError: loss is NaN"):
        site.hook.wait(job.ref)
    assert len(set(processes(job.ledger()))) == 2
    assert_nothing_left(site)


def test_a_first_node_that_fails_the_job_is_not_taken_for_stopped(site):
    """It waits for the others to end, and one of them is slow to, so by then the job is being stopped."""
    command = 'case $RANK in 0) sleep 2; exit 3;; 1) sleep 600;; 2) trap "sleep 3; exit" TERM; sleep 600 & wait;; esac'
    ref = site.hook.submit(site.described(command=command, worker_count=3, max_workers=4))
    with pytest.raises(JobFailedError, match="exit code 3"):
        site.hook.wait(ref)
    assert [one.exit_code for one in site.hook.status(ref).replicas if not one.stopped] == [3]


@pytest.mark.extended
def test_one_loss_more_than_max_preemptions_ends_the_job(site, run):
    job = LoopJob(site, workers=2)
    site.task(job=job.options, num_nodes=2, max_preemptions=1)

    def crash_twice():
        job.order(first := job.trains_on(2)[1], "rank SIGSEGV")
        job.order(job.trains_on(2, without=[first["process"]])[1], "rank SIGSEGV")

    acting = beside_the_job(site, crash_twice)
    message = run().failure(JobPreemptedError)
    acting.result()
    assert "it lost worker-1: a rank was killed by SIGSEGV. That is one loss more than max_preemptions" in message
    assert_nothing_left(site)


@pytest.mark.extended
def test_after_a_total_loss_the_job_resumes_from_its_checkpoint(site, run):
    job = LoopJob(site, workers=2, envs={"INTERVAL": "0.1"})
    site.task(job=job.options, num_nodes=2)

    def kill_all():
        job.trains_on(2)
        time.sleep(1)
        doomed = job.trains_on(2)
        site.kill_node(the_only_job(site), *doomed)
        job.trains_on(2, without=processes(doomed))
        job.tell_to_finish()

    acting = beside_the_job(site, kill_all)
    outcome = run()
    acting.result()
    assert_undisturbed(outcome.value())
    assert outcome.logged(r"Resuming after step [1-9]")


@pytest.mark.extended
def test_a_rank_0_that_is_lost_after_the_last_step_does_not_take_the_result_with_it(local_site):
    job = LoopJob(local_site, workers=2).submit()
    job.trains_on(2)
    (job.board / "die-at-the-end").touch()
    result = job.finish()
    assert_undisturbed(result)
    assert len(set(processes(job.ledger()))) == 2
    assert result["steps"] == job.ledger()[-1]["step"]


@pytest.mark.extended
def test_a_job_that_stays_below_min_workers_is_given_up(local_site, run, monkeypatch):
    job = Elastic(local_site, min_workers=2, **local_site.little_room(monkeypatch))
    local_site.task(job=job.options, num_nodes=2, queue_timeout=3, max_preemptions=1)

    def lose_a_node_for_good():
        eventually(job.starts, "its ranks run")
        ref = the_only_job(local_site)
        # A job that is waiting for GPUs takes those of the lost node.
        rival = local_site.hook.submit(local_site.described(command="sleep 600", gpu_count=3, processes_per_node=1))
        supervisor = local_site.process(local_site.saved_status(ref.submission)["pid"])
        for _ in range(20):
            node = local_site.saved_status(ref.submission)["replicas"][1].get("pid")
            if node is None or supervisor.status() == "zombie":
                break
            os.kill(node, signal.SIGTERM)
            time.sleep(1.5)
        eventually(lambda: local_site.saved_status(ref.submission)["state"] == "preempted", "it gives up")
        local_site.hook.cancel(rival)
        job.tell_to_finish()

    acting = beside_the_job(local_site, lose_a_node_for_good)
    outcome = run()
    acting.result()
    assert (outcome.value(), outcome.xcom("job_summary")["preemptions"]) == (2, 1)
    assert "waiting: for worker-1, up to 3 s, with min_workers of 2" in timeline(outcome)


def test_a_job_without_the_loop_restarts_its_ranks_when_its_first_node_is_lost(site):
    job = Elastic(site, workers=2).submit()
    eventually(job.starts, "its ranks run")
    site.kill_node(job.ref, {"node": "0"})
    eventually(lambda: len(job.starts()) > 1 and job.starts()[-1] == 2, "it runs on two again", timeout=120)
    assert job.finish() == 2
    assert site.hook.find(job.ref.name).generation == 0
    assert_nothing_left(site)


@pytest.mark.timeout(900)
@pytest.mark.extended
def test_kills_at_random_moments_change_nothing(local_site, request):
    """Some fall into the regroup that the one before has caused, and some on a node that is joining."""
    rng = random.Random(request.config.getoption("--seed"))
    job = LoopJob(local_site, workers=2, processes_per_node=2, envs={"INTERVAL": "1"})
    job.ref = local_site.hook.submit(local_site.described(worker_count=2, **job.options), max_preemptions=1000)
    job.trains_on(4)
    for _ in range(request.config.getoption("--faults") or 4):
        ranks = [one for one in local_site.processes() if one.status() != "zombie" and "-c" in one.cmdline()[:2]]
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            rank = rng.choice(ranks)
            rng.choice([rank, rank.parent()]).send_signal(rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
        time.sleep(rng.choice([0.01, 0.05, 0.2, 3, 6, 8]))
    job.trains_on(4)
    assert_undisturbed(job.finish())


@pytest.mark.extended
def test_a_new_rank_0_goes_on_saving_to_an_object_store_and_a_retry_resumes(site, s3, run, request):
    job = LoopJob(site, workers=2, envs={"INTERVAL": "0.5"})
    volumes = site.job
    request.addfinalizer((stack := contextlib.ExitStack()).close)
    stack.enter_context(site.reaching_loopback())
    site.job = {**volumes, **site.job}
    site.task(job=job.options, num_nodes=2, checkpoint_root=s3.url, retries=1)

    def lose_rank_0_and_then_fail():
        first, second = job.trains_on(2)
        # Nodes on one machine share an uploader, which either of them may have started.
        for process in site.agent(ref := the_only_job(site), second).children():
            if any(word.endswith("storage.server") for word in process.cmdline()):
                process.kill()
        site.kill_node(ref, first)
        step = job.trains_on(2, without=[first["process"]])[0]["step"]
        time.sleep(3)
        job.order(second, "raise")
        eventually(job.has_read_a_checkpoint, "the next try resumes", timeout=120)
        job.tell_to_finish()
        return step

    acting = beside_the_job(site, lose_rank_0_and_then_fail)
    outcome = run()
    assert_undisturbed(outcome.value())
    (resumed,) = outcome.logged(r"Resuming after step")
    assert int(re.search(r"step (\d+)", resumed)[1]) > acting.result()
    assert list(s3.newest()) == ["elastic-loop.pt"]


@pytest.mark.extended
def test_a_frozen_pod_is_replaced(kubernetes_site):
    job = LoopJob(kubernetes_site, workers=2, envs=IMPATIENT).submit()
    first, second = job.trains_on(2)
    agent = kubernetes_site.agent(job.ref, second)
    for process in (agent, *agent.children(recursive=True)):
        process.suspend()
    job.trains_on(1)
    assert processes(job.trains_on(2))[0] == first["process"]
    assert_undisturbed(job.finish())


@pytest.mark.extended
@pytest.mark.parametrize("is_drained", [False, True], ids=["killed", "drained"])
def test_a_loop_outlives_a_ray_node_and_grows_back_on_the_next(ray_site, is_drained):
    for _ in range(2):
        ray_site.add_node(num_cpus=1, labels={"pool": "spot"})
    job = LoopJob(ray_site, workers=2, node_selectors={"pool": "spot"}).submit()
    first, second = job.trains_on(2)
    node_id = ray_site.ray_node_of(first["pid"])
    (ray_site.cluster.drain_node if is_drained else ray_site.lose_node)(node_id)
    assert processes(job.trains_on(1)) == [second["process"]]
    if is_drained:
        assert [one for one in job.ledger() if one["process"] == first["process"]][-1]["updated"]
        ray_site.lose_node(node_id)
    ray_site.add_node(num_cpus=1, labels={"pool": "spot"})
    assert processes(job.trains_on(2))[0] == second["process"]
    assert_undisturbed(job.finish())


@pytest.mark.extended
def test_a_checkpoint_that_cannot_be_restored_fails_an_elastic_job(local_site, s3, run):
    def damage():
        eventually(s3.checkpoints, "the first try saves")
        s3.client.put(next(key for key in s3.objects() if key.endswith("/model")), b"other")
        (board / "damaged").touch()

    board, _ = local_site.shared_folder()
    command = (
        f'echo weights > "$DISTJOB_CHECKPOINT_DIR/model"; until [ -e {board}/damaged ]; do sleep 0.1; done; exit 1'
    )
    envs = {"DISTJOB_CHECKPOINT_QUIET_SECONDS": "0.5"}
    local_site.task(command=command, envs=envs, max_workers=2, retries=1, checkpoint_root=s3.url)
    beside_the_job(local_site, damage)
    assert "The checkpoint folder cannot be restored" in str(run().errors[-1])


EVALUATES_TOGETHER = """
import os, pathlib, signal, torch
from airflow_provider_distjob import runtime

torch.manual_seed(0)
board, device = pathlib.Path(os.environ["BOARD"]), os.environ["DEVICE"]
os.environ["NCCL_HOSTID"] = str(os.getpid())
model = torch.nn.Linear(1, 1).to(device, torch.float64)
loop = runtime.ElasticLoop(model, torch.optim.SGD(model.parameters(), 0.1), global_batch=4)
for epoch in range(3):
    for batch in loop.batches(torch.linspace(0, 1, 10, dtype=torch.float64).unsqueeze(1), epochs=1):
        loop.step(model(batch.to(device)).square().mean())
    if epoch == 1 and runtime.rank() == 1 and not (board / "frozen").exists():
        (board / "frozen").touch()
        for pid in (os.getppid(), os.getpid()):
            os.kill(pid, signal.SIGSTOP)
    torch.distributed.all_reduce(ranks := torch.ones(1, device=device))
    assert loop.is_catching_up or ranks == runtime.world_size()
runtime.set_result([loop.steps_done, model.weight.item()])
"""


@pytest.mark.extended
def test_a_node_that_freezes_during_the_users_own_collective_call_changes_nothing(local_site):
    def result(workers):
        return LoopJob(local_site, workers, IMPATIENT, command=script(EVALUATES_TOGETHER)).submit().finish()

    assert result(3) == pytest.approx(result(1), abs=1e-9)


def test_the_errors_and_the_result_of_ranks_that_were_restarted_do_not_count(local_site, run):
    @task.distributed_job(**local_site.arguments(num_nodes=2, min_workers=1))
    def job():
        if (mark := runtime.checkpoint_dir() / f"started-{runtime.rank()}").exists():
            return
        mark.touch()
        runtime.set_result("too early")
        while len(list(mark.parent.glob("started-*"))) < 2:
            time.sleep(0.05)
        if runtime.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ConnectionError("a peer has left")

    job()
    outcome = run()
    assert (outcome.value(), outcome.xcom("job_summary")["warnings"]) == (None, [])
    assert "node left: worker-1: a rank was killed by SIGKILL" in timeline(outcome)


@pytest.mark.extended
def test_a_resumed_rank_that_stops_early_before_it_has_caught_up_is_no_success(local_site, run):
    @task.distributed_job(**local_site.arguments(retries=1))
    def job():
        import torch

        model = torch.nn.Linear(1, 1)
        loop = runtime.ElasticLoop(model, torch.optim.SGD(model.parameters()), global_batch=2)
        for _ in range(2):
            for batch in loop.batches(torch.ones(2, 1)):
                loop.step(model(batch).mean())
            if loop.is_catching_up:
                return
        raise OSError("so that it is retried")

    job()
    assert "ended after 1 call(s) to batches(), and the job has made 2" in str(run().errors[-1])
