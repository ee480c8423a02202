"""What only a job on this machine has: a supervisor, process groups, ports, GPUs and a folder."""

import contextlib
import json
import os
import signal
import stat
import sys
import time

import psutil
import pytest

from airflow_provider_distjob.backends.local.capacity import this_machine
from airflow_provider_distjob.backends.local.root_folder import RootFolder
from airflow_provider_distjob.exceptions import JobFailedError, JobTimeoutError
from airflow_provider_distjob.runtime.agent import process_tree
from airflow_provider_distjob.runtime.supervisor import leases
from airflow_provider_distjob.spec import JobState
from tests.support.dag_runs import logged_so_far
from tests.support.resizing import Elastic, resize
from tests.support.sites import assert_nothing_left, in_background, script, when_running
from tests.support.waiting import eventually

TRAINING = """
import time, torch.distributed as dist
from airflow_provider_distjob import runtime
dist.init_process_group("gloo")
dist.barrier()
(runtime.checkpoint_dir() / str(runtime.rank())).touch()
time.sleep(600)
"""


def submit(site, command, **options):
    ref = site.hook.submit(site.described(command=command, **options))
    eventually(lambda: site.hook.status(ref).state is not JobState.QUEUED, "the job is placed")
    return ref


def leased_ports(site):
    ports = set()
    for process in site.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            ports |= {connection.laddr.port for connection in process.net_connections("udp")}
    return ports


def listeners(site):
    sockets = [connection for process in site.processes() for connection in process.net_connections()]
    return [connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize("launcher", ["python", pytest.param("torchrun", marks=pytest.mark.extended)])
def test_a_job_listens_on_loopback_only_and_frees_its_ports(local_site, tmp_path, launcher):
    (tmp_path / "train.py").write_text(TRAINING)
    ref = submit(local_site, [launcher, str(tmp_path / "train.py")], worker_count=2)
    eventually(lambda: len(list((local_site.root / "checkpoints" / ref.name).iterdir())) == 2, "both ranks have met")

    addresses = listeners(local_site)
    (port,) = {process.environ().get("MASTER_PORT") for process in local_site.processes()} - {None}
    assert int(port) in {address.port for address in addresses}
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    nodes = [replica["pid"] for replica in local_site.saved_status(ref.name)["replicas"]]
    assert [os.getpgid(node) for node in nodes] == nodes
    assert os.getsid(local_site.saved_status(ref.name)["pid"]) != os.getsid(0)

    local_site.hook.cancel(ref)
    assert local_site.live_jobs() == set()
    eventually(lambda: not local_site.processes(), "the supervisor exits", timeout=30)


ESCAPING = """
    import os, signal, subprocess, sys, time
    stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    subprocess.Popen([sys.executable, "-c", stubborn], start_new_session=True)
    subprocess.run("sleep 600 &", shell=True, start_new_session=True)
    time.sleep(float(sys.argv[1]))
"""


@pytest.mark.parametrize("victims", ["supervisor", "node", "supervisor and nodes"])
def test_when_a_launcher_is_killed_the_whole_tree_ends_and_the_task_says_why(local_site, run, victims):
    def kill(name):
        saved = local_site.saved_status(name)
        nodes = [replica["pid"] for replica in saved["replicas"]]
        doomed = {"supervisor": [saved["pid"]], "node": nodes[1:], "supervisor and nodes": [*nodes, saved["pid"]]}
        processes = [local_site.process(pid) for pid in doomed[victims]]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                process.send_signal(number)

    local_site.task(command=[*script(ESCAPING), "600"], num_nodes=2, grace_period=1)
    when_running(local_site, kill)
    message = run().failure(JobFailedError)
    assert ("(worker-1) failed first, killed by SIGKILL" if victims == "node" else "its supervisor (process") in message
    assert local_site.live_jobs() == set()


def test_a_killed_rank_is_blamed_although_its_agent_learns_of_it_after_the_job_began_to_stop(local_site, run):
    source = """
        import os, signal, subprocess, sys, time
        from airflow_provider_distjob import runtime

        killed = runtime.checkpoint_dir() / "killed"
        if runtime.rank() == 1:
            subprocess.Popen(["sh", "-c", f"sleep 3; kill -CONT {os.getppid()}"])
            os.kill(os.getppid(), signal.SIGSTOP)
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while not killed.exists():
            time.sleep(0.05)
        sys.exit("RuntimeError: Connection closed by peer")
    """
    local_site.task(command=script(source), num_nodes=2)
    assert " failed: rank 1 (worker-1) failed first, killed by SIGKILL" in run().failure(JobFailedError)


def test_ranks_end_with_their_supervisor_although_nobody_looks(local_site):
    ref = submit(local_site, "sleep 600", worker_count=2)
    local_site.process(local_site.saved_status(ref.name)["pid"]).kill()
    assert_nothing_left(local_site)


def test_what_a_successful_rank_leaves_running_is_ended(local_site, run):
    local_site.task(command=[*script(ESCAPING), "1"], grace_period=1)
    assert run().value() is None
    assert_nothing_left(local_site)


@pytest.mark.parametrize("table", ["/proc", "/as-on-macos"])
def test_a_tree_is_found_with_or_without_proc_and_strangers_are_spared(monkeypatch, table):
    monkeypatch.setattr(process_tree, "PROC", table)
    owner = os.urandom(4).hex()

    def start(mark):
        source = "import subprocess, time; subprocess.Popen(['/bin/sleep', '600'], env={}); time.sleep(600)"
        env = {"DISTJOB_OWNER": mark}
        parent = psutil.Popen([sys.executable, "-c", source], env=env, start_new_session=True)
        return [parent, *eventually(parent.children, "the child starts")]

    ours, strangers = start(f"{owner}/worker-1/"), start(f"{owner}/worker-10/")
    try:
        process_tree.ProcessTree(f"{owner}/worker-1/").kill()
        assert ours[0].wait(10) == -signal.SIGKILL
        eventually(lambda: not ours[1].is_running() or ours[1].status() == "zombie", "the child ends", timeout=10)
        assert strangers[0].poll() is None
    finally:
        for process in strangers:
            process.kill()
        strangers[0].wait()


@pytest.mark.parametrize("trap", ["", "trap 'echo cleaning up' TERM; "])
def test_a_trainer_under_a_shell_checkpoints_with_its_helpers_alive(local_site, run, trap):
    source = """
        import signal, subprocess, sys, time
        loader = subprocess.Popen(["sleep", "600"])
        def save(*_):
            time.sleep(1)
            sys.exit(print("loader alive:", loader.poll() is None))
        signal.signal(signal.SIGTERM, save)
        time.sleep(600)
    """
    local_site.task(command=f'{trap}python -c "$SOURCE"; true', envs={"SOURCE": script(source)[-1]}, run_timeout=5)
    assert run().printed("rank 0")[0] == "loader alive: True"


def test_a_file_system_that_fails_for_a_moment_does_not_end_the_job(local_site):
    ref = submit(local_site, "sleep 3")
    unreadable = local_site.root / "jobs" / ref.name / "stop.json"
    unreadable.mkdir()
    assert local_site.hook.wait(ref) is None


def test_after_a_failure_all_nodes_get_their_grace_period_together(local_site, run):
    source = """
        import os, signal, sys, time
        def save(*_):
            print(time.time())
            time.sleep(6)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        time.sleep(4 if os.environ["RANK"] == "0" else 600)
        sys.exit(1)
    """
    local_site.task(command=script(source), num_nodes=2, processes_per_node=2, grace_period=10)
    outcome = run()
    assert "rank 0 (worker-0) failed first" in outcome.failure(JobFailedError)
    told_at = [float(outcome.printed(f"rank {rank}")[0]) for rank in (1, 2, 3)]
    assert max(told_at) < min(told_at) + 6


def test_jobs_side_by_side_get_different_ports(local_site):
    source = "import os, time; from airflow_provider_distjob import runtime; "
    source += "runtime.set_result(os.environ['MASTER_PORT']); time.sleep(2)"
    refs = [submit(local_site, script(source)) for _ in range(4)]
    assert len({local_site.hook.wait(ref) for ref in refs}) == 4


@pytest.mark.parametrize(
    ("gpu_count", "seen"),
    [(None, ["0 0 4,5", "1 0 6,7"]), (1, ["0 0 4", "1 0 5"]), (0, ["0 0", "1 0"]),
     (2, ["0 0 4,5", "1 1 4,5", "2 0 6,7", "3 1 6,7"])],
)  # fmt: skip
def test_gpus_are_split_between_nodes(local_site, run, monkeypatch, gpu_count, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    local_site.task(command='echo "$RANK $LOCAL_RANK ${CUDA_VISIBLE_DEVICES?}"', num_nodes=2, gpu_count=gpu_count)
    outcome = run()
    assert [line for rank in range(4) for line in outcome.printed(f"rank {rank}")] == seen


def test_a_jobs_gpus_are_free_by_the_time_that_it_is_seen_to_have_ended(local_site, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    ref = submit(local_site, "sleep 600", gpu_count=2)
    supervisor = local_site.process(local_site.saved_status(ref.name)["pid"])
    supervisor.terminate()
    # With no pause, so that the supervisor is caught between its verdict and its exit.
    while "finished_at" not in local_site.saved_status(ref.name):
        assert supervisor.is_running() or "finished_at" in local_site.saved_status(ref.name)
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor.suspend()
    assert this_machine(RootFolder(local_site.root)).free.gpus == 2


def test_a_job_queues_for_gpus_that_another_holds(local_site, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    holder = submit(local_site, "sleep 600", gpu_count=1)
    impatient = local_site.task("impatient", command="true", gpu_count=2, queue_timeout=1, deferrable=True)
    impatient >> local_site.task(
        command="true", gpu_count=2, queue_timeout=60, trigger_rule="all_done", deferrable=True
    )

    def release():
        # The impatient job cannot show this line: it may reach its limit before its task first looks at it.
        try:
            eventually(lambda: logged_so_far(r"^job-\w+ is queued: it needs 2"), "the task says what its job waits for")
        finally:
            os.kill(local_site.saved_status(holder.name)["pid"], signal.SIGTERM)

    releasing = in_background(release)
    outcome = run()
    releasing.result()
    message = outcome.failure(JobTimeoutError, "impatient")
    assert "reached its queue_timeout of 1 s and was stopped: it needs 2 of this machine's GPUs" in message
    assert outcome.value() is None


@pytest.mark.extended
def test_time_in_the_queue_does_not_count_as_running(local_site, run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    submit(local_site, "sleep 15", gpu_count=1)
    local_site.task(command="sleep 0.5", gpu_count=1, run_timeout=3, startup_timeout=3, stall_timeout=3)
    outcome = run()
    assert outcome.value() is None
    assert outcome.xcom("job_summary")["queue_seconds"] > 3


def test_an_import_that_hangs_is_a_startup_timeout(local_site, run, tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import os, time\nif 'RANK' in os.environ: time.sleep(600)")
    (tmp_path / "waits_for_it.py").write_text("import slow_to_import\ndef job():\n    return slow_to_import.__name__")
    monkeypatch.syspath_prepend(tmp_path)
    local_site.task(python_callable=__import__("waits_for_it").job, code=".", startup_timeout=2, run_timeout=1)
    assert "reached its startup_timeout of 2 s" in run().failure(JobTimeoutError)


def test_a_job_is_private_and_gets_none_of_airflows_secrets(local_site, run, monkeypatch):
    planted = os.urandom(8).hex()
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", planted)
    local_site.task(command='env | grep -c "^_*AIRFLOW"; echo ${#TOKEN}', secret_envs={"TOKEN": "variable:token"})
    outcome = run()
    assert outcome.printed("rank 0") == ["0", "16"]
    for kind in ("jobs", "work"):
        assert stat.S_IMODE((local_site.root / kind / outcome.xcom("job_ref")["name"]).stat().st_mode) == 0o700
    assert not [path for path in local_site.root.rglob("*") if path.is_file() and planted.encode() in path.read_bytes()]


def test_old_jobs_are_pruned_but_not_what_they_wrote(local_site, tmp_path):
    for name in ("kept_as_shipped.py", "edited.txt"):
        (tmp_path / name).write_text("shipped")
    command = 'echo mine > output.txt; echo more >> edited.txt; touch "$DISTJOB_CHECKPOINT_DIR/model.pt"'
    old, recent = (local_site.hook.submit(local_site.described(command=command), code=tmp_path) for _ in range(2))
    for ref in (old, recent):
        local_site.hook.wait(ref)
    assert_nothing_left(local_site)
    running = submit(local_site, "sleep 600")
    eventually(lambda: local_site.hook.status(running).state is JobState.RUNNING, "it runs")
    long_ago = time.time() - 8 * 24 * 3600
    for folder in (local_site.root / "jobs" / ref.name for ref in (old, running)):
        for path in [folder, *folder.iterdir()]:
            os.utime(path, (long_ago, long_ago))

    new = submit(local_site, "true")
    assert {path.name for path in (local_site.root / "jobs").iterdir()} == {recent.name, running.name, new.name}
    assert {path.name for path in (local_site.root / "work" / old.name).iterdir()} == {"output.txt", "edited.txt"}
    assert (local_site.root / "checkpoints" / old.name / "model.pt").exists()


def test_a_folder_from_a_later_release_is_refused(local_site):
    ref = submit(local_site, "true")
    local_site.hook.wait(ref)
    saved = {**local_site.saved_status(ref.name), "version": 2}
    (local_site.root / "jobs" / ref.name / "status.json").write_text(json.dumps(saved))
    with pytest.raises(Exception, match=r"format version 2.*Upgrade"):
        local_site.hook.status(ref)


@pytest.mark.extended
def test_a_job_may_import_airflow(local_site):
    local_site.hook.wait(local_site.hook.submit(local_site.described(command=["python", "-c", "import airflow.sdk"])))


def test_what_a_shells_trap_starts_may_finish(local_site, tmp_path):
    command = f"trap 'sleep 1 && touch {tmp_path}/saved; exit' TERM; touch {tmp_path}/ready; sleep 600"
    ref = local_site.hook.submit(local_site.described(command=command))
    eventually((tmp_path / "ready").exists, "the trap is set")
    time.sleep(0.3)
    local_site.hook.cancel(ref)
    assert (tmp_path / "saved").exists()


def test_a_node_that_leaves_gives_back_its_port_and_an_ended_job_holds_none(local_site):
    job = Elastic(local_site, workers=1).submit()
    at_first = leased_ports(local_site)
    resize(job.ref, "up", by=1)
    assert (at_most := leased_ports(local_site)) > at_first
    resize(job.ref, "down", by=-1)
    assert leased_ports(local_site) == at_first
    job.finish()
    assert leased_ports(local_site) == set()
    # The job's processes are gone by now, so only the whole machine shows a lease that has outlived them.
    assert not at_most & {connection.laddr.port for connection in psutil.net_connections("udp")}


def test_a_port_that_a_job_has_yet_to_bind_is_given_to_no_job_outside_its_folder(local_site, tmp_path, monkeypatch):
    submit(local_site, f"echo $MASTER_PORT > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/port; sleep 600")
    eventually((tmp_path / "port").exists, "the rank starts")
    port = int((tmp_path / "port").read_text())
    monkeypatch.setattr(leases, "_PORTS", range(port, port + 1))
    with pytest.raises(OSError, match="is free"):
        leases.PortLeases().take()
