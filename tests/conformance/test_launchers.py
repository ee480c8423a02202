"""PyTorch's ranks and launchers. Accelerate's and DeepSpeed's are in tests/frameworks."""

import json
import re

import pytest

from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.scripts import ADD_UP_RANKS
from tests.support.sites import assert_nothing_left, script

pytestmark = [pytest.mark.ci_sites("local"), pytest.mark.slow]

WRAPPED = "echo before; timeout 1h python -u -m torch.distributed.run train.py; echo after"
FOUND_LATE = ("sh kubeflow.sh", "python launch.py")
FILES = {
    "train.py": ADD_UP_RANKS,
    "train.sh": 'echo before\ntorchrun train.py "$@"\necho after\n',
    "launch.py": "import subprocess, sys\n"
    "subprocess.run(['torchrun', 'train.py', *sys.argv[1:]], check=True)\n"
    "print('after')\n",
    "standalone.sh": "torchrun --standalone --nproc-per-node 2 train.py\n",
    # As written for Kubeflow, where RANK numbers the nodes.
    "kubeflow.sh": 'run="torchrun --node_rank=$RANK --master_addr=localhost"\n$run train.py\necho after\n',
}


@pytest.fixture
def train(site, run, tmp_path):
    (tmp_path / "src").mkdir()
    for name, text in FILES.items():
        (tmp_path / "src" / name).write_text(text)

    def on_two_nodes_of_two(command):
        site.task(command=command, code="src", num_nodes=2, processes_per_node=2)
        return run()

    return on_two_nodes_of_two


@pytest.mark.parametrize(
    ("command", "before", "after"),
    [
        pytest.param(WRAPPED, 2, 2, id="wrapped", marks=pytest.mark.extended),
        pytest.param("sh train.sh", 2, 2, id="script", marks=pytest.mark.extended),
        pytest.param("sh kubeflow.sh", 0, 2, id="variable", marks=pytest.mark.extended),
        pytest.param("sh standalone.sh", 0, 0, id="standalone", marks=pytest.mark.extended),
        pytest.param("PYTHONPATH=. torchrun train.py", 0, 0, id="own path", marks=pytest.mark.extended),
        pytest.param("python launch.py", 0, 2, id="subprocess"),
    ],
)
def test_a_launcher_runs_once_per_node_wherever_it_stands(site, train, command, before, after):
    outcome = train(command)
    assert outcome.value() == [4, 6]
    assert sorted(outcome.logged(r"\] I am")) == [f"[rank {rank}] I am {rank}" for rank in range(4)]
    assert (len(outcome.logged(r"\] before$")), len(outcome.logged(r"\] after$"))) == (before, after)
    assert len(outcome.logged("has run once per rank")) == (2 if command in FOUND_LATE else 0)
    assert outcome.xcom("job_summary")["warnings"] == []
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_hidden_launcher_with_its_own_count_is_started_once_per_node(site, run):
    command = """echo before; launch="torchrun --nproc-per-node=2 --no-python"; $launch printenv RANK"""
    site.task(command=command, num_nodes=2, processes_per_node=1)
    outcome = run()
    assert (len(outcome.logged(r"\] before$")), outcome.logged("has run once per rank")) == (2, [])
    assert sorted(line[-1] for line in outcome.logged(r"\] \d$")) == list("0123")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("command", "rank", "cause"),
    [
        ("timeout 1h torchrun train.py kill 3", 3, "killed by SIGKILL"),
        ("python launch.py kill 2", 2, "killed by SIGKILL"),
        ("python launch.py raise 0", 0, "\n  ValueError: bad batch\n"),
        ("sh -e train.sh raise 1", 1, "\n  ValueError: bad batch\n"),
    ],
)
def test_under_a_launcher_blame_names_the_rank(site, train, command, rank, cause):
    message = train(command).failure(JobFailedError)
    assert (f"failed: rank {rank} (worker-{rank // 2}" in message, cause in message) == (True, True), message
    assert_nothing_left(site)


@pytest.mark.extended
def test_a_rank_may_run_a_torchrun_of_its_own(site, run):
    command = """launch="torchrun --standalone --nproc-per-node=1 --no-python"; $launch echo "seed $RANK" """
    site.task(command=command, num_nodes=2, processes_per_node=2)
    assert sorted(run().logged(r"\] seed")) == [f"[rank {rank}] seed {rank}" for rank in range(4)]


@pytest.mark.extended
def test_a_failure_that_torchrun_recovers_from_is_forgotten(site, run):
    source = """
        import os
        assert (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) != ("1", "0"), "first round"
    """
    site.task(command=["torchrun", "--max-restarts=1", "--no-python", *script(source)], processes_per_node=2)
    outcome = run()
    assert outcome.logged(r"^\[rank 1\] AssertionError: first round")
    assert (outcome.errors, outcome.xcom("job_summary")["warnings"]) == ([], [])


def test_ranks_get_all_that_torchrun_gives(site, run):
    show = "import json, os; print('env', json.dumps({k: v for k, v in os.environ.items() if len(v) < 200}))"
    # Without these, what torchrun gives is its own doing.
    bare = ["env", "-u", "OMP_NUM_THREADS", "-u", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "-u", "GROUP_WORLD_SIZE"]
    site.task("direct", command=script(show), num_nodes=2, processes_per_node=2)
    site.task("torchrun", command=[*bare, "torchrun", "--no-python", *script(show)], num_nodes=2, processes_per_node=2)
    found = [json.loads(line.partition("] env ")[2]) for line in run().logged(r"\] env ")]
    direct, torchrun = (
        {env["RANK"]: env for env in found if env["DISTJOB_JOB_ID"].startswith(name)} for name in ("direct", "torchrun")
    )
    assert direct.keys() == torchrun.keys() == set("0123")
    compared = re.compile(r"TORCH|ROLE_|GROUP_|LOCAL_|OMP_|RANK$|WORLD_SIZE$")
    for rank, expected in torchrun.items():
        ours, theirs = ({k: v for k, v in env.items() if compared.match(k)} for env in (direct[rank], expected))
        # There is no agent's store, and the signals are the ones that torchrun itself handles.
        assert theirs.keys() - ours.keys() == {"TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE"}
        different = {name for name, value in ours.items() if value != theirs.get(name)}
        assert different == {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
        assert ours["TORCHELASTIC_RUN_ID"] == direct[rank]["DISTJOB_JOB_ID"]


@pytest.mark.parametrize("log_ranks", [None, pytest.param([], marks=pytest.mark.extended)], ids=["shown", "not shown"])
def test_ranks_that_never_form_a_group_are_warned_of(site, run, log_ranks):
    site.task(command=script("import torch"), num_nodes=2, log_ranks=log_ranks, deferrable=True)
    site.task("no_torch", command=script("pass"), num_nodes=2, log_ranks=log_ranks)
    outcome = run()
    (warning,) = outcome.xcom("job_summary")["warnings"]
    assert "2 ranks imported torch but never formed a process group" in warning
    assert outcome.logged("never formed") == [warning]
