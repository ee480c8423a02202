"""Trains a digit classifier on 2 workers, then on 4, then on 2 again, and restarts no process for that.

Run it with `airflow dags test resize_training`. On a cluster, the job also needs an image.
"""

import time

from airflow.sdk import Param, dag, task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.operators import ElasticScaleOperator
from airflow_provider_distjob.sensors import DistributedJobSensor


def train(steps, step_seconds):
    import torch
    from sklearn import datasets
    from torch import nn
    from torch.utils.data import TensorDataset

    torch.manual_seed(0)
    digits = datasets.load_digits()
    images, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    held_out, training = torch.randperm(len(labels)).tensor_split([360])
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)

    # The size of the job decides only how each step's 96 samples are shared, so it does not change what is learnt.
    loop, sizes = runtime.ElasticLoop(network, optimizer, global_batch=96), []
    for inputs, targets in loop.batches(TensorDataset(images[training], labels[training]), steps=steps):
        if loop.step(nn.functional.cross_entropy(network(inputs), targets)) and runtime.is_master():
            sizes.append(runtime.world_size())
            runtime.report(step=loop.steps_done, loss=loop.loss, workers=runtime.world_size())
        time.sleep(step_seconds)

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
