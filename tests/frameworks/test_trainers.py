"""Scripts written for Trainer, Accelerate, Lightning and FSDP2 train as one job, with no line for this package."""

import re
import runpy
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from airflow_provider_distjob.exceptions import JobFailedError
from tests.support.dag_runs import run_through_airflow
from tests.support.scripts import ADD_UP_RANKS
from tests.support.sites import assert_nothing_left, script

EXAMPLES = Path(__file__).parents[2] / "dags_examples"
TWO_BY_TWO = {"num_nodes": 2, "processes_per_node": 2}
# Every script takes 12 steps and saves after each 4. This runs in each rank as its sitecustomize. It prints a digest
# and the norm of the weights after each step, and in the first try it kills rank 3 before step 6.
OBSERVER = """
import hashlib, os, pathlib, signal

if "RANK" in os.environ:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    killed = pathlib.Path(os.environ["DISTJOB_CHECKPOINT_DIR"], "killed")
    attempt, steps = 1 + killed.exists(), []

    def observe(optimizer, *_):
        weights = [one for group in optimizer.param_groups for one in group["params"]]
        if not any(group["lr"] for group in optimizer.param_groups):
            return  # A distributed checkpoint takes such a step to create the optimizer's state.
        if (attempt, len(steps), os.environ["RANK"]) == (1, 5, "3"):
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        whole = [getattr(one, "full_tensor", one.detach)().detach().numpy() for one in weights]
        steps.append(hashlib.sha256(b"".join(one.tobytes() for one in whole)).hexdigest()[:12])
        print(f"\\ntry {attempt} weights {steps[-1]} {sum(abs(one).sum(dtype='float64') for one in whole)}")

    register_optimizer_step_post_hook(observe)
"""


@pytest.fixture
def code(tmp_path):
    shutil.copytree(EXAMPLES / "trainers", tmp_path / "src")
    (tmp_path / "src/observer").mkdir()
    (tmp_path / "src/observer/sitecustomize.py").write_text(OBSERVER)
    return tmp_path / "src"


def assert_trained_as_one_and_resumed(site, outcome, task_id):
    def weights(attempt, rank):
        return re.findall(
            rf"^try {attempt} weights (\w+) (.*)$", "\n".join(outcome.printed(f"rank {rank}")), re.MULTILINE
        )

    assert (outcome.states[task_id, -1], outcome.tries[task_id, -1]) == ("success", 2), outcome.errors
    first = str(outcome.errors[0])
    assert re.search(r"rank 3 \(worker-1.*\) failed first, (killed by SIGKILL|exit code 137)", first)
    assert [weights(2, rank) for rank in range(1, 4)] == 3 * [weights(2, 0)]
    # The retry takes steps 5 to 12. Its first one comes out as step 5 did in the first try, but for rounding.
    fourth, fifth, resumed = (float(norm) for _, norm in (*weights(1, 0)[3:5], weights(2, 0)[0]))
    assert (len(set(weights(2, 0))), resumed) == (8, pytest.approx(fifth, abs=abs(fifth - fourth) / 100))
    assert outcome.xcom("job_summary", task_id)["warnings"] == []
    assert_nothing_left(site)


@pytest.mark.extended
def test_the_trainer_example_trains_as_one_job_and_resumes(site, database, python_of, code, model_cache):
    dag = runpy.run_path(str(EXAMPLES / "finetune_transformers.py"))["dag"]
    dag.relative_fileloc, (task,) = "finetune_transformers.py", dag.tasks
    task.job, task.checkpoint_root, task.retry_delay = site.described(), site.checkpoint_root, timedelta(0)
    task.code, task.envs = str(code), {"PYTHONPATH": "observer", **model_cache}
    outcome = run_through_airflow(dag, conn_id=site.conn_id, python=python_of("trainers"))
    assert_trained_as_one_and_resumed(site, outcome, "finetune")
    summary = outcome.xcom("job_summary", "finetune")
    assert (summary["step"], summary["metrics"].keys() >= {"loss", "learning_rate", "train_loss"}) == (12, True)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "accelerate launch train_accelerate.py", id="accelerate", marks=pytest.mark.ci_sites("kubernetes")
        ),
        pytest.param(
            "python train_lightning.py --num_nodes $NNODES --devices $NPROC_PER_NODE",
            id="lightning",
            marks=pytest.mark.ci_sites("local"),
        ),
        pytest.param(
            "python -m torch.distributed.run train_fsdp.py", id="fsdp", marks=pytest.mark.ci_sites("kubernetes")
        ),
    ],
)
def test_a_script_trains_as_one_job_and_resumes(site, run, python_of, code, command):
    site.task(
        command=f'{command} "$DISTJOB_CHECKPOINT_DIR"',
        code=str(code),
        python=python_of("trainers"),
        envs={"PYTHONPATH": "observer"},
        retries=1,
        **TWO_BY_TWO,
    )
    assert_trained_as_one_and_resumed(site, outcome := run(), "job")
    if "lightning" in command:
        # Resuming from a checkpoint, it has a point for the first step that it takes and one for each epoch.
        points = outcome.xcom("job_progress")["metrics"]["loss"]["points"]
        summary = outcome.xcom("job_summary")
        assert {step for step, _ in points} >= {5, 8, 12}
        assert (summary["step"], summary["metrics"]) == (12, {"loss": points[-1][1]})


TINY_TRAINER = """
    import torch, transformers

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    rows = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 16
    options = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 6, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("out", max_steps=6, use_cpu=True, **options)
    trainer = transformers.Trainer(Line(2, 1), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    print("\\nlosses", [[one["step"], one["loss"]] for one in trainer.state.log_history if "loss" in one])
"""


def test_a_trainers_curves_reach_the_task_as_it_has_logged_them(local_site, run, python_of):
    local_site.task(command=script(TINY_TRAINER), python=python_of("trainers"))
    outcome = run()
    summary, points = outcome.xcom("job_summary"), outcome.xcom("job_progress")["metrics"]["loss"]["points"]
    assert (len(points), f"losses {[[int(step), loss] for step, loss in points]}" in outcome.printed("rank 0")) == (
        3,
        True,
    )
    assert (summary["step"], summary["metrics"]["loss"], "eval_loss" in summary["metrics"]) == (6, points[-1][1], True)


@pytest.mark.extended
def test_a_trainer_on_cpus_that_is_not_told_so_is_warned_of(local_site, run, python_of, code, model_cache):
    command = "python train_transformers.py --output_dir $DISTJOB_CHECKPOINT_DIR/$RANK --max_steps 1 --save_strategy no"
    command = f"mkdir $DISTJOB_CHECKPOINT_DIR/$RANK; {command}"
    local_site.task(command=command, code=str(code), python=python_of("trainers"), envs=model_cache, num_nodes=2)
    outcome = run()
    assert not outcome.errors
    (warning,) = outcome.xcom("job_summary")["warnings"]
    assert ("use_cpu=True" in warning, outcome.logged("never formed")) == (True, [warning])


@pytest.mark.extended
def test_lightning_says_what_to_set_when_its_devices_do_not_match_the_job(local_site, run, python_of, code):
    command = "python train_lightning.py $DISTJOB_CHECKPOINT_DIR"
    local_site.task(command=command, code=str(code), python=python_of("trainers"), processes_per_node=2)
    assert "You set `devices=1` and `num_nodes=1` in Lightning" in run().failure(JobFailedError)


ONE_MACHINE = "distributed_type: MULTI_GPU\nnum_machines: 1\nnum_processes: 8\ncompute_environment: LOCAL_MACHINE\n"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("environment", "command"),
    [
        ("trainers", "accelerate launch --config_file one_machine.yaml add_up.py"),
        ("trainers", 'launcher="python -m accelerate.commands.launch --cpu"; $launcher add_up.py'),
        ("trainers", "PYTHONPATH=. accelerate launch add_up.py"),
        ("deepspeed", "deepspeed add_up.py"),
        ("deepspeed", "launcher=deepspeed; $launcher add_up.py kill 3"),
        (
            "trainers",
            "uv run --no-project --offline --no-cache --python python python -m torch.distributed.run add_up.py",
        ),
    ],
    ids=[
        "accelerate config",
        "accelerate hidden",
        "accelerate with its own path",
        "deepspeed",
        "deepspeed hidden",
        "uv",
    ],
)
def test_a_launcher_finds_its_peers_with_no_flags(site, run, python_of, code, environment, command):
    (code / "add_up.py").write_text(ADD_UP_RANKS)
    (code / "one_machine.yaml").write_text(ONE_MACHINE)
    command = command.replace("uv run", f"{shutil.which('uv')} run")
    envs = {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": "/tmp/torch-extensions"}
    site.task(command=command, code=str(code), python=python_of(environment), envs=envs, **TWO_BY_TWO)
    outcome = run()
    assert sorted(outcome.logged(r"\] I am")) == [f"[rank {rank}] I am {rank}" for rank in range(4)]
    if "kill" in command:
        assert re.search(r"rank 3 \(worker-1.*\) failed first, killed by SIGKILL", outcome.failure(JobFailedError))
    else:
        assert outcome.value() == [4, 6]
    assert_nothing_left(site)


@pytest.mark.extended
def test_accelerate_with_one_process_on_each_node(site, run, python_of, code):
    (code / "add_up.py").write_text(ADD_UP_RANKS)
    command = 'echo "node $RANK"; accelerate launch add_up.py'
    site.task(command=command, code=str(code), python=python_of("trainers"), num_nodes=2)
    outcome = run()
    assert (outcome.value(), outcome.xcom("job_summary")["warnings"]) == ([2, 1], [])
    assert sorted(outcome.logged(r"\] node")) == ["[rank 0] node 0", "[rank 1] node 1"]


@pytest.mark.extended
def test_an_accelerate_that_reads_its_rank_runs_in_every_rank(site, run, python_of):
    command = 'accelerate launch --no_python echo "shard $RANK"'
    site.task(command=command, python=python_of("trainers"), processes_per_node=2)
    assert sorted(run().logged(r"\] shard")) == ["[rank 0] shard 0", "[rank 1] shard 1"]


@pytest.mark.extended
def test_a_launcher_that_is_cut_off_from_the_job_is_warned_of(site, run, python_of):
    command = "PYTHONPATH=. python -m accelerate.commands.launch --no_python true"
    site.task(command=command, python=python_of("trainers"), processes_per_node=2)
    (warning,) = run().xcom("job_summary")["warnings"]
    assert "ran accelerate without the job's PYTHONPATH" in warning


KILLED_AFTER_A_SAVE = """
import os, pathlib, runpy, sys, time
from torch.optim.optimizer import register_optimizer_step_post_hook

resumed, steps = any(pathlib.Path(os.environ["DISTJOB_CHECKPOINT_DIR"]).iterdir()), []

def observe(*_):
    steps.append(1)
    print(f"\\nstep {len(steps)}, resumed {resumed}")
    if len(steps) == 10 and not resumed:
        time.sleep(10)  # For the upload of the checkpoint of step 8.
        os.kill(os.getpid(), 9)

register_optimizer_step_post_hook(observe)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "train_transformers.py --use_cpu --max_steps 24 --save_steps 8 --save_total_limit 1 --output_dir",
            id="transformers",
            marks=pytest.mark.ci_sites("local"),
        ),
        pytest.param("train_lightning.py --num_nodes 2 --devices 1", id="lightning", marks=pytest.mark.extended),
    ],
)
def test_a_trainer_that_never_calls_us_resumes_from_an_object_store(
    connected_site, run, python_of, code, model_cache, s3, index, command
):
    index.publish_installed("obstore", "certifi", "typing_extensions")
    (code / "killed.py").write_text(KILLED_AFTER_A_SAVE)
    # The folder is never quiet for this long, and a killed rank's is not uploaded, so only a commit can save it.
    envs = {**model_cache, **index.envs, "DISTJOB_CHECKPOINT_QUIET_SECONDS": 1000}
    connected_site.task(
        command=f'python killed.py {command} "$DISTJOB_CHECKPOINT_DIR"',
        code=str(code),
        python=python_of("trainers"),
        envs=envs,
        checkpoint_root=s3.url,
        num_nodes=2,
        retries=1,
    )
    outcome = run()
    outcome.value()
    for rank in range(2):
        assert len([line for line in outcome.printed(f"rank {rank}") if line.endswith("resumed True")]) == 24 - 8
    assert outcome.xcom("job_summary")["warnings"] == []
