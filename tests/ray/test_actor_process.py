"""An actor's process, from its start to its end, on an existing cluster and on a private Ray."""

import atexit
import logging
import logging.handlers
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import psutil
import pytest

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobCancelledError, JobFailedError
from airflow_provider_distjob.operators import RayActorPoolOperator
from tests.support.resizing import resize, the_only_job
from tests.support.sites import assert_nothing_left, beside_the_job
from tests.support.waiting import eventually

pytestmark = pytest.mark.ray
log = logging.getLogger(__name__)
SECRET = "a-planted-secret"
EXIT_STEPS = ["__del__", "atexit", "child", "file", "finalizer", "global", "logging", "thread"]


@pytest.fixture(params=["ray", pytest.param("local", marks=pytest.mark.extended)])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def pool(site, **arguments):
    here = {"conn_id": site.conn_id, "checkpoint_root": site.checkpoint_root, "num_workers": 1}
    return RayActorPoolOperator(task_id="job", **{**here, **arguments})


def in_a_child(number):
    return number, os.environ["COST"], signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def look_around():
    import argparse
    import asyncio

    import extra
    import shipped

    async def loop_type():
        return type(asyncio.get_running_loop()).__name__

    print("the secret is", os.environ["TOKEN"])
    log.info("logged at INFO")
    logging.getLogger("a.library").info("not logged")
    subprocess.run("echo from a child > /dev/stderr", shell=True, check=True)
    runtime.report(seen=1)
    children = []
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as workers:
            children += workers.map(in_a_child, [1])
    caught = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: caught.append(number))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    names = ["COST", "HOME", "RANK", "PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES", "DISTJOB_INDEX"]
    child = "import os, extra; from airflow_provider_distjob import runtime; print(os.environ['COST'], runtime.rank())"
    return {
        "variables": {name: os.environ.get(name) for name in names},
        "secret": os.environ["TOKEN"][::-1],
        "hash": str(hash("text")),
        "files": [shipped.NAME, extra.NAME, Path("data.txt").read_text()],
        "path starts in the working folder": sys.path[0] == os.getcwd(),
        "imports Ray's own scripts": any(os.path.exists(f"{one}/default_worker.py") for one in sys.path),
        "arguments": [len(sys.argv), vars(argparse.ArgumentParser().parse_args())],
        "python": [sys.executable, subprocess.check_output(["python", "-c", child], text=True)],
        "checkpoints": [runtime.checkpoint_dir().is_dir(), "distjob-checkpoints-" in runtime.checkpoint_dir().name],
        "rank": [runtime.rank(), runtime.world_size(), runtime.is_master()],
        "main thread": threading.current_thread() is threading.main_thread(),
        "signals": [caught, sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), str(signal.getsignal(signal.SIGINT))],
        "loop": asyncio.run(loop_type()),
        "children": children,
        "streams": [type(sys.stdout).__name__, sys.stdout.encoding, sys.stdout.isatty(), sys.stdin.read()],
    }


class Closer:
    def __init__(self, file):
        self.file = file

    def __del__(self):
        self.file.write("closed")
        self.file.close()


KEPT = []


class Writer:
    """Leaves one file on the board for each step that Python takes at exit."""

    def __init__(self, board):
        folder = Path(board, str(os.getpid()))
        folder.mkdir()
        self.board, self.folder = Path(board), folder
        self.closer = Closer((folder / "__del__").open("w"))
        self.cycle, self.file = self, (folder / "file").open("w")
        self.file.write("buffered")
        KEPT.append(Closer((folder / "global").open("w")))
        atexit.register((folder / "atexit").write_text, "ran")
        weakref.finalize(sys, (folder / "finalizer").write_text, "ran")
        buffered = logging.getLogger("buffered")
        buffered.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler(folder / "logging")))
        buffered.warning("held")
        main = threading.main_thread()
        threading.Thread(target=lambda: (main.join(), (folder / "thread").write_text("ran"))).start()
        child = subprocess.Popen(["sh", "-c", f"cat > {folder}/child"], stdin=subprocess.PIPE)
        atexit.register(child.communicate, b"still alive")
        left_behind = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (self.board / f"{left_behind.pid}.pid").touch()
        atexit.register(lambda: print(*range(3000), "the last words", sep="\n", end=""))

    def __call__(self, item):
        if item == "look":
            return look_around()
        if item == "raises":
            while not (self.board / "waiting").exists():
                time.sleep(0.05)
            raise ValueError("bad item")
        if item == "waits":
            (self.board / "waiting").touch()
            while not (self.board / "finish").exists():
                time.sleep(0.05)
        return item


def exit_steps(board):
    """For each actor, the steps that it has taken."""
    folders = [folder for folder in board.iterdir() if folder.is_dir()]
    return [sorted(path.name for path in folder.iterdir() if path.read_text()) for folder in folders]


@pytest.mark.extended
def test_an_actor_sees_what_a_function_job_sees_and_exits_as_python_does(site, run, tmp_path, monkeypatch):
    board, _ = site.shared_folder()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/shipped.py").write_text("NAME = 1")
    (tmp_path / "code/data.txt").write_text("2")
    elsewhere, _ = site.shared_folder()
    (elsewhere / "extra.py").write_text("NAME = 3")
    monkeypatch.setenv("AIRFLOW_VAR_TOKEN", SECRET)
    envs = {"COST": "$HOME ${X}", "PYTHONHASHSEED": "7", "PYTHONPATH": str(elsewhere)}
    given = {"code": str(tmp_path / "code"), "envs": envs, "secret_envs": {"TOKEN": "variable:token"}}
    given["python"] = str(Path(sys.executable).with_name("python3"))
    site.task("function", python_callable=look_around, **given)
    pool(site, actor=Writer, actor_kwargs={"board": board}, items=["look"], **given)
    outcome = run()

    assert outcome.value() == [outcome.value("function")]
    assert outcome.xcom("job_summary")["metrics"]["seen"] == 1
    printed = [line.partition(") ")[2] for line in outcome.logged(r"\] \(Writer pid=\d+\) ")]
    assert printed == ["the secret is ***", "logged at INFO", "from a child", *map(str, range(3000)), "the last words"]
    assert not outcome.logged("not logged|was killed|died|:task_name:|:actor_name:")
    assert SECRET not in outcome.stored
    assert exit_steps(board) == [EXIT_STEPS]
    (left_behind,) = board.glob("*.pid")
    eventually(lambda: not psutil.pid_exists(int(left_behind.stem)), "the process that it left behind ends")
    assert_nothing_left(site)


@pytest.mark.extended
def test_the_actors_of_a_failed_pool_exit_in_order_whether_idle_or_busy(site, run):
    board, _ = site.shared_folder()
    arguments = {"num_workers": 2, "min_workers": 2, "cpus": 0.5, "max_item_retries": 0}
    pool(site, actor=Writer, actor_kwargs={"board": board}, items=["waits", "raises"], **arguments)
    outcome = run()
    assert "Item 1 ('raises') failed 1 time(s): ValueError: bad item" in outcome.failure(JobFailedError)
    assert exit_steps(board) == [EXIT_STEPS] * 2
    assert len(outcome.logged(r"\) the last words")) == 2


@pytest.mark.extended
def test_an_actor_that_passes_the_item_timeout_exits_in_order(site, run):
    board, _ = site.shared_folder()
    arguments = {"item_timeout": 2, "on_error": "collect", "max_item_retries": 0}
    pool(site, actor=Writer, actor_kwargs={"board": board}, items=[0, "waits", 2], **arguments)
    assert run().value() == [0, {"error": "it passed the item_timeout of 2 s", "index": 1}, 2]
    assert exit_steps(board) == [EXIT_STEPS] * 2


@pytest.mark.extended
def test_the_actor_of_a_cancelled_pool_exits_in_order(site, run):
    board, _ = site.shared_folder()
    pool(site, actor=Writer, actor_kwargs={"board": board}, items=["waits"])

    def cancel():
        eventually((board / "waiting").exists, "the actor is busy")
        site.hook.cancel(the_only_job(site))

    cancelled = beside_the_job(site, cancel)
    outcome = run()
    cancelled.result()
    outcome.failure(JobCancelledError)
    assert exit_steps(board) == [EXIT_STEPS]
    assert outcome.logged(r"\) the last words")
    assert_nothing_left(site)


@pytest.mark.extended
def test_an_actor_that_is_scaled_away_or_gets_sigterm_exits_in_order(site, run):
    board, _ = site.shared_folder()
    pool(site, actor=Writer, actor_kwargs={"board": board}, items=["waits"], cpus=0.5)

    def grow_and_shrink():
        eventually((board / "waiting").exists, "the first actor is busy")
        first, ref = set(board.iterdir()), the_only_job(site)
        resize(ref, "up", workers=3)
        idle = next(folder for folder in set(board.iterdir()) - first if folder.is_dir())
        psutil.Process(int(idle.name)).terminate()
        eventually(lambda: exit_steps(board).count(EXIT_STEPS) == 1, "the idle actor exits")
        resize(ref, "down", workers=1)
        after_resizing = exit_steps(board).count(EXIT_STEPS)
        (board / "finish").touch()
        return after_resizing

    resized = beside_the_job(site, grow_and_shrink)
    assert run().value() == ["waits"]
    assert resized.result() == 2
    assert exit_steps(board) == [EXIT_STEPS] * 3


class Stuck:
    def __init__(self):
        import asyncio

        self.loop = asyncio.get_event_loop()
        threading.Thread(target=time.sleep, args=[600]).start()

    async def __call__(self, item):
        import asyncio

        return os.getpid(), asyncio.get_running_loop() is self.loop


@pytest.mark.extended
def test_an_actor_that_does_not_exit_is_killed_with_a_warning(site, run):
    pool(site, actor=Stuck, items=[1], envs={"DISTJOB_EXIT_TIMEOUT": "4"})
    outcome = run()
    ((pid, has_one_loop),) = outcome.value()
    assert has_one_loop
    assert outcome.logged(f"The actor Stuck pid={pid} was killed.* had not exited after 4 s")
    assert ["what it had yet to write is lost" in one for one in outcome.xcom("job_summary")["warnings"]] == [True]
    eventually(lambda: not psutil.pid_exists(pid), "its process ends")


def deaf(item):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(item)
    return item


@pytest.mark.extended
def test_an_overdue_actor_that_ignores_sigterm_is_killed_and_replaced(site, run):
    pool(site, actor=deaf, items=[600, 0], item_timeout=2, on_error="collect", max_item_retries=0)
    outcome = run()
    assert outcome.value() == [{"error": "it passed the item_timeout of 2 s", "index": 0}, 0]
    assert outcome.logged("was killed.* had not exited after 10 s")


def die(how):
    import ctypes

    print("about to", how, end="")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "be killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raise SystemExit":
        sys.exit(3)
    os._exit(3)


@pytest.mark.extended
def test_each_death_is_collected_with_rays_reason(site, run):
    items = ["exit", "be killed", "segfault", "raise SystemExit"]
    pool(site, actor=die, items=items, on_error="collect", max_item_retries=0)
    outcome = run()
    *deaths, system_exit = (result["error"] for result in outcome.value())
    assert all(one.startswith("its actor died: ") and "Worker exit type: SYSTEM_ERROR" in one for one in deaths), deaths
    assert system_exit == "SystemExit: 3"
    assert all(outcome.logged(f"about to {how}") for how in items)


class Crashes:
    def __init__(self, is_early):
        if is_early:
            die("segfault")

    def __call__(self, item):
        die("segfault")


@pytest.mark.extended
@pytest.mark.parametrize("is_early", [False, True], ids=["in a call", "in the constructor"])
def test_the_error_of_a_crash_has_rays_reason_and_the_actors_stack(site, run, is_early):
    pool(site, actor=Crashes, actor_kwargs={"is_early": is_early}, items=[1], max_item_retries=0)
    message = run().failure(JobFailedError)
    assert "Worker exit type: SYSTEM_ERROR" in message.splitlines()[1]
    assert "Fatal Python error: Segmentation fault" in message
    assert " in die" in message
