"""Trains a digit classifier on 2 workers, then on 4, then on 2 again, and skips no step.

Run it with `airflow dags test resize_training`. On a cluster, the job also needs an image and a `checkpoint_root`.
"""

import signal
import sys
import threading
import time

from airflow.sdk import Param, dag, task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor

GLOBAL_BATCH = 96


def train(steps, step_seconds):
    import torch
    from sklearn import datasets
    from torch import nn

    torch.manual_seed(0)
    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels)).tensor_split([360])
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)

    # The function starts anew at each size, so everything that it needs is in the checkpoint.
    checkpoint, sizes = runtime.checkpoint_dir() / "model.pt", []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["network"])
        optimizer.load_state_dict(saved["optimizer"])
        sizes = saved["sizes"]
        print(f"resuming after step {len(sizes)}, on {runtime.world_size()} workers")

    # A resize counts as done once the ranks have met here.
    torch.distributed.init_process_group("gloo")
    # A resize or a preemption sends SIGTERM. Finish and save the current step first, so that no work is repeated.
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    model = nn.parallel.DistributedDataParallel(network)
    for step in range(len(sizes) + 1, steps + 1):
        # A step's batch depends on its number alone, so the size of the job does not change what is learnt.
        batch = training[torch.randperm(len(training), generator=torch.Generator().manual_seed(step))[:GLOBAL_BATCH]]
        own = batch[runtime.rank() :: runtime.world_size()]
        loss = nn.functional.cross_entropy(model(images[own]), labels[own], reduction="sum")
        optimizer.zero_grad()
        (loss * runtime.world_size() / GLOBAL_BATCH).backward()
        optimizer.step()
        sizes.append(runtime.world_size())
        if runtime.is_master():
            draft = checkpoint.with_suffix(".draft")
            torch.save({"network": network.state_dict(), "optimizer": optimizer.state_dict(), "sizes": sizes}, draft)
            draft.replace(checkpoint)
            runtime.report(step=step, loss=loss / len(own), workers=runtime.world_size())
        time.sleep(step_seconds)
        if stop_requested.is_set():
            sys.exit(128 + signal.SIGTERM)  # Exit code 0 would say that training is complete.

    scores = network(images[held_out])
    return {
        "accuracy": (scores.argmax(dim=1) == labels[held_out]).float().mean(),
        "loss": nn.functional.cross_entropy(scores, labels[held_out]),
        "workers_by_step": sizes,
    }


@dag(
    params={
        "conn_id": Param(None, type=["null", "string"], description="Where it runs. Empty is this machine."),
        "image": Param(None, type=["null", "string"], description="For a cluster: with torch and scikit-learn."),
        "steps": Param(300, type="integer", minimum=1),
        "step_seconds": Param(0.15, type="number", minimum=0, description="Makes the small model last to be resized."),
    },
    render_template_as_native_obj=True,
    tags=["distjob"],
)
def resize_training():
    # `airflow dags test` runs one task at a time, so this one only submits. Under a scheduler it may as well wait.
    job = task.distributed_job(
        framework="pytorch",
        conn_id="{{ params.conn_id }}",
        image="{{ params.image }}",
        num_nodes=2,
        min_workers=2,
        max_workers=4,
        wait_for_completion=False,
    )(train)("{{ params.steps }}", "{{ params.step_seconds }}")

    @task
    def keep_the_size():
        time.sleep(3)

    (
        ElasticScaleOperator(task_id="grow", job=job, workers=4)
        >> keep_the_size()
        >> ElasticScaleOperator(task_id="shrink", job=job, by=-2)
        >> DistributedJobSensor(task_id="finish", job=job)
    )


resize_training()
