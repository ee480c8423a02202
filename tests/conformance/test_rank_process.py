"""A rank keeps its identity whatever its code does, and ends as plain Python ends."""

import os
import subprocess
import sys
import threading
import time

import pytest
from airflow.sdk import task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.sites import assert_nothing_left, script

pytestmark = pytest.mark.ci_sites("local")


def test_a_rank_stays_itself_when_its_variables_change(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2))
    def job():
        mine = int(os.environ["RANK"])
        ask = "from airflow_provider_distjob import runtime as r; r.set_result('child'); print(r.rank())"
        time.sleep(mine)
        os.environ.update(RANK="0", WORLD_SIZE="1")
        child = subprocess.check_output([sys.executable, "-c", ask], text=True)
        os.environ.clear()
        print("is", mine, runtime.rank(), runtime.world_size(), child)
        return mine

    @task.distributed_job(**site.arguments(num_nodes=2))
    def fails():
        if os.environ.pop("RANK") == "1":
            raise ValueError("in rank 1")

    job(), fails()
    site.task(
        "shell", command="unset RANK; python -c \"import os; assert not int(os.environ['NODE_RANK'])\"", num_nodes=2
    )
    outcome = run()
    assert outcome.value() == 0
    assert sorted(outcome.logged(r"\] is ")) == ["[rank 0] is 0 0 2 0", "[rank 1] is 1 1 2 1"]
    assert [" failed: rank 1 (" in str(error) for error in outcome.errors] == [True, True]


def test_a_function_logs_at_info_until_it_sets_a_level(site, run):
    @task.distributed_job(**site.arguments())
    def job():
        import logging

        log = logging.getLogger(__name__)
        logging.getLogger("library").info("said by a library")
        for step, level in enumerate([None, None, "DEBUG", "WARNING"]):
            if step:
                logging.basicConfig(level=level, format="%(message)s", force=True)
            log.debug("said %s at DEBUG", step)
            log.info("said %s at INFO", step)

    job()
    said = ["0 at INFO", "1 at INFO", "2 at DEBUG", "2 at INFO"]
    assert run().logged(r"\] said") == [f"[rank 0] said {text}" for text in said]


def test_ranks_that_a_rank_starts_itself_keep_the_numbers_that_it_gives_them(site, run):
    source = """
        import multiprocessing, os
        from airflow_provider_distjob import runtime

        def work(number):
            os.environ.update(RANK=str(number), WORLD_SIZE="2")
            print("worker", number, runtime.rank(), runtime.is_master(), end="\\n")

        for number in (0, 1):
            process = multiprocessing.get_context("fork").Process(target=work, args=[number])
            process.start()
            process.join()
    """
    site.task(command=script(source))
    assert run().logged(r"\] worker") == ["[rank 0] worker 0 0 True", "[rank 0] worker 1 1 False"]


def test_ranks_that_a_shell_starts_keep_the_numbers_that_it_gives_them(site, run):
    send = "from airflow_provider_distjob import runtime as r; print('is', r.rank()); r.set_result(r.rank())"
    site.task(command=f'for i in 0 1 2; do RANK=$i WORLD_SIZE=3 python -c "{send}"; done')
    outcome = run()
    assert (outcome.value(), outcome.logged(r"\] is ")) == (0, [f"[rank {rank}] is {rank}" for rank in range(3)])


@pytest.mark.parametrize("fails", [False, True], ids=["returns", "raises"])
def test_a_function_ends_with_all_that_python_does_at_exit(site, run, fails):
    @task.distributed_job(**site.arguments())
    def job(fails):
        import atexit
        import ctypes
        import logging.handlers
        import weakref

        class Resource:
            def __del__(self, write=os.write):
                write(1, b"ended: __del__\n")

        def outlast_the_main_thread():
            threading.main_thread().join()
            time.sleep(1)
            os.write(1, b"ended: thread\n")

        sys.modules["__main__"].resource = resource = Resource()
        weakref.finalize(resource, print, "ended: weakref")
        log = logging.getLogger("buffered")
        log.addHandler(logging.handlers.MemoryHandler(100, target=logging.StreamHandler()))
        atexit.register(log.warning, "ended: logging")
        threading.Thread(target=outlast_the_main_thread).start()
        sys.kept_open = open(1, "w", closefd=False)  # noqa: SIM115
        sys.kept_open.write("ended: file\n")
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        libc.fputs(b"ended: C stream\n", ctypes.c_void_p(libc.fdopen(os.dup(1), b"w")))
        assert not fails

    job(fails)
    outcome = run()
    ended = {line.partition("ended: ")[2] for line in outcome.logged(r"^\[rank 0\] ended: ")}
    assert ended == {"__del__", "weakref", "logging", "thread", "file", "C stream"}
    assert (bool(outcome.errors), outcome.xcom("job_summary")["warnings"]) == (fails, [])


@pytest.mark.slow
def test_a_rank_that_hangs_or_crashes_at_exit_keeps_its_result_and_a_busy_one_gets_its_time(site, run):
    def job(how):
        def upload():
            until = time.monotonic() + 7
            while time.monotonic() < until:
                pass
            print("uploaded")

        class Stuck:
            def __del__(self, sleep=time.sleep):
                sleep(600)

        class Crashes:
            def __del__(self, abort=os.abort):
                abort()

        actions = {
            "thread": threading.Thread(target=time.sleep, args=[600]).start,
            "finalizer": lambda: setattr(sys.modules["__main__"], "stuck", Stuck()),
            "crash": lambda: setattr(sys.modules["__main__"], "crashes", Crashes()),
            "busy": threading.Thread(target=upload).start,
        }
        actions[how]()
        return how

    expected = {"thread": "was killed", "finalizer": "was killed", "crash": "crashed with SIGABRT", "busy": None}
    for how in expected:
        task.distributed_job(task_id=how, **site.arguments(envs={"DISTJOB_EXIT_TIMEOUT": "3"}))(job)(how)
    outcome = run()
    for how, text in expected.items():
        warnings = outcome.xcom("job_summary", how)["warnings"]
        assert (outcome.value(how), [text in one for one in warnings]) == (how, [True] if text else [])
    assert outcome.logged(r"\] uploaded")
    assert_nothing_left(site)


def test_a_crash_in_a_thread_that_is_still_saving_fails_the_job(site, run):
    @task.distributed_job(**site.arguments())
    def job():
        threading.Thread(target=lambda: (threading.main_thread().join(), os.abort())).start()

    job()
    assert "killed by SIGABRT" in run().failure(JobFailedError)


def test_a_script_that_prints_an_exception_and_goes_on_is_left_alone(site, run):
    source = """
        import sys, time
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
        time.sleep(2)
        print("went on")
    """
    site.task(command=script(source), envs={"DISTJOB_EXIT_TIMEOUT": "0.2"})
    outcome = run()
    assert outcome.logged(r"\] went on")
    assert (outcome.errors, outcome.xcom("job_summary")["warnings"]) == ([], [])


@pytest.mark.parametrize("rest", ["| tee train.log", "> out 2> err; echo done"], ids=["pipe", "later command"])
def test_an_exception_that_the_shell_hides_is_warned_of(site, run, rest):
    site.task(command=f'cd "$DISTJOB_CHECKPOINT_DIR"; python -c "import apex" 2>/dev/null; python -c "1/0" {rest}')
    outcome = run()
    (warning,) = outcome.xcom("job_summary")["warnings"]
    assert warning.startswith("Rank 0 failed with ZeroDivisionError: division by zero, but its command exited with")
    assert (outcome.errors, outcome.logged("^Rank 0 failed")) == ([], [warning])


def test_a_result_arrives_when_output_is_redirected(site, run):
    send = "from airflow_provider_distjob import runtime; runtime.set_result(7); print(1)"
    site.task(command=f'echo "captured $(python -c "{send}")."')
    outcome = run()
    assert (outcome.value(), outcome.logged(r"\] captured")) == (7, ["[rank 0] captured 1."])


def test_a_result_arrives_when_no_process_has_the_original_output_any_more(site, run):
    send = "from airflow_provider_distjob import runtime; runtime.report(loss=0.5); runtime.set_result(7)"
    site.task(command=f'exec >/dev/null 2>&1; sleep 1; python -c "{send}"')
    outcome = run()
    assert (outcome.value(), outcome.xcom("job_summary")["metrics"]) == (7, {"loss": 0.5})


def test_a_users_own_lost_connection_is_blamed_when_it_comes_first(site, run):
    @task.distributed_job(**site.arguments(num_nodes=2))
    def job():
        import signal

        def complain(*_):
            raise OSError("cannot save")

        signal.signal(signal.SIGTERM, complain)
        time.sleep(3 if runtime.rank() else 600)
        raise ConnectionResetError(104, "Connection reset by peer")

    job()
    head, cause, *rest = run().failure(JobFailedError).splitlines()
    assert (" failed: rank 1 (" in head, cause) == (
        True,
        "  ConnectionResetError: [Errno 104] Connection reset by peer",
    )
    assert "another rank" not in "".join(rest)
