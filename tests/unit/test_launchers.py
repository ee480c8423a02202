"""Which commands run once on a node, as far as that can be told before they run."""

import pytest

from airflow_provider_distjob.frameworks import mpi, pytorch
from airflow_provider_distjob.frameworks.commands import commands_of
from airflow_provider_distjob.frameworks.layout import Address, Layout, RolePlan, RoleReplica
from airflow_provider_distjob.runtime.agent.launcher_search import launchers_in


def role_of(command):
    return RolePlan("worker", 2, 2, ["sh", "-c", command] if isinstance(command, str) else command)


def second_node(command):
    role = role_of(command)
    layout = Layout([role], "python", "/lib", {"worker": [Address("a", 1), Address("b", 2)]})
    replica = RoleReplica(role, 1)
    return len(pytorch.FRAMEWORK.processes(replica, layout)), list(pytorch.FRAMEWORK.ranks(replica, [role]))


@pytest.mark.parametrize(
    "command",
    [
        ["/opt/bin/torchrun", "a.py", "--nproc-per-node", "8"],
        ["timeout", "1h", "torchrun", "a.py"],
        ["bash", "-euo", "pipefail", "-c", "torchrun a.py"],
        "accelerate launch a.py",
        "accelerate launch --cpu a.py --num_processes 1",
        "accelerate launch --num_processes 4 --config_file fsdp.yaml a.py",
        "accelerate-launch a.py",
        "python -m accelerate.commands.launch a.py",
        "deepspeed a.py --num_gpus 8",
        "uv run torchrun a.py",
        "time -p torchrun a.py",
        "uv run --frozen --with deepspeed -- deepspeed a.py",
        "timeout -k 30 --signal TERM 1h nice -n 5 torchrun a.py",
        "conda run --no-capture-output -n lab accelerate launch a.py",
        "env -u PROXY A=1 stdbuf -oL numactl --cpunodebind 0 torchrun a.py",
        "python -u -m torch.distributed.run a.py",
        "python3.12 -X faulthandler -W ignore -m torch.distributed.launch a.py",
        "$PYTHON -m torch.distributed.run a.py",
        "(cd src; exec torchrun a.py) 2>&1 | tee log",
        "bash -lc 'source env.sh && torchrun a.py'",
        "if true; then torchrun a.py; fi",
    ],
)
def test_a_launcher_runs_once_per_node(command):
    assert (second_node(command), pytorch.FRAMEWORK.check([role_of(command)])) == ((1, [2, 3]), [])


@pytest.mark.parametrize(
    "command",
    [
        ["python", "torchrun.py"],
        "echo torchrun; python a.py",
        "pip install deepspeed accelerate && python a.py",
        "uv pip install deepspeed; uv run --with deepspeed python a.py",
        "conda run -n deepspeed python a.py",
        "timeout 1h python a.py --launcher torchrun",
        "python a.py -m torch.distributed.run",
        "accelerate env; deepspeed --help; python a.py",
        "accelerate launch --num_processes 1 a.py",
        "deepspeed --version; conda run -p /envs/deepspeed python a.py",
        "uv run --project deepspeed --directory torchrun python a.py",
        'python a.py; if [ -n "$EVALUATE" ]; then accelerate launch evaluate.py; fi',
        "CUDA_VISIBLE_DEVICES=$LOCAL_RANK accelerate launch a.py",
        "deepspeed --num_gpus 1 --master_port $((29500 + RANK)) a.py",
        "packages=(deepspeed accelerate); python a.py",
        "cat <<'END' >notes\ntorchrun a.py\nEND\npython a.py",
    ],
)
def test_other_commands_run_once_per_rank(command):
    assert second_node(command) == (2, [2, 3])


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("A=1 torchrun \\\n --nproc_per_node 3 a.py", [3, 4, 5]),
        ("set -e # it's strict\ncd src&&torchrun --nproc-per-node=1 a.py | tee log", [1]),
        ("deepspeed --num_gpus=3 a.py", [3, 4, 5]),
        ("python -m torch.distributed.run --rdzv-backend=c10d a.py", []),
        ("deepspeed --include localhost:0,1 a.py", []),
        ("accelerate launch --num_processes $WORLD_SIZE a.py", []),
    ],
)
def test_a_launchers_flags_decide_the_ranks_of_a_node(command, ranks):
    assert second_node(command) == (1, ranks)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("uv run torchrun --standalone a.py", "torchrun's --standalone keeps the 2 nodes from finding each other"),
        ("accelerate launch --machine_rank 0 a.py", "accelerate's --machine_rank keeps the 2 nodes"),
        ("accelerate launch --num_machines 1 a.py", "--num_machines=1 differs from the job's 2 node(s)"),
        ("accelerate launch --num_processes 2 a.py", "--num_processes=2 counts the processes of all nodes"),
        ("deepspeed --num_nodes 3 a.py", "deepspeed's --num_nodes=3 differs"),
    ],
)
def test_flags_that_contradict_the_job_are_refused(command, complaint):
    (problem,) = pytorch.FRAMEWORK.check([role_of(command)])
    assert complaint in problem


def test_an_mpi_launcher_is_found_behind_a_wrapper_too():
    commands = ["timeout 1h mpirun python a.py", "uv run horovodrun -np 2 python a.py", "timeout 1h python mpirun.py"]
    assert [mpi._runs_a_launcher(["sh", "-c", one]) for one in commands] == [True, True, False]


@pytest.mark.parametrize(
    ("script", "is_certain"),
    [
        ("set -e\r\npython prepare.py\r\ntorchrun a.py\r\n", True),
        ('exec >>log 2>&1\n[ -f data ] || { echo "no data"; exit 1; }\ncd src && exec torchrun a.py', True),
        ("usage() { echo hi; }\nfor name in a b; do echo $name; done\naccelerate launch a.py", True),
        ("cd src\n./inner", True),
        (". src/inner", True),
        ("torchrun --standalone --nproc_per_node 2 a.py", True),
        ("torchrun --standalone --nproc_per_node 1 a.py --seed $RANK", False),
        ('if [ -n "$MANY" ]; then\n  torchrun a.py\nelse\n  python a.py\nfi', False),
        ('[ -n "$RANK" ] && exec python a.py\ntorchrun a.py', False),
        ('[ -n "$MANY" ] && torchrun a.py', False),
        ("many() {\n  torchrun a.py\n}\npython a.py", False),
        ("torchrun --nnodes=1 --nproc_per_node=1 --master_port=$((29500 + RANK)) a.py", False),
        ("torchrun --nproc_per_node=$GPUS a.py", True),
        ("accelerate launch --config_file one.yaml a.py --shard $RANK", False),
        ("accelerate launch --machine_rank $RANK a.py --log $RANK.txt", True),
        ('[ -n "$MANY" ] && src/inner', False),
        ("bash train.sh", False),
        ("./program.py", False),
    ],
)
def test_a_script_is_started_once_only_if_it_is_sure_to_launch(script, is_certain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/inner").write_text("#!/usr/bin/env bash\ntorchrun a.py\n")
    (tmp_path / "program.py").write_text('#!/usr/bin/env python\n"""\n"""\ntorchrun = 1\n')
    (tmp_path / "train.sh").write_text(script)
    launchers = launchers_in(commands_of(["sh", "-c", "timeout 1h bash train.sh"]))
    assert any(one.is_sure_to_start(2) for one in launchers) is is_certain
