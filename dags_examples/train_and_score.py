"""Trains a digit classifier on two nodes, then scores the held-out images on a pool of Ray actors.

    airflow dags test train_and_score

With no connection both run on this machine. On a cluster, `checkpoint_root` must be storage that both can reach.
"""

from airflow.sdk import Param, dag, task

from airflow_provider_distjob import runtime
from airflow_provider_distjob.operators import RayActorPoolOperator

TRAINING_IMAGES = 1400


def digits():
    from sklearn import datasets, utils

    images, labels = utils.shuffle(*datasets.load_digits(return_X_y=True), random_state=0)
    return images / 16, labels


class Scorer:
    """Built once in each actor, so the model is loaded once."""

    def __init__(self, weights):
        import numpy

        self.weights = numpy.load(weights)

    def __call__(self, images):
        return (images @ self.weights).argmax(axis=1)


@dag(
    params={
        "nodes": Param(2, type="integer", minimum=1, title="Nodes"),
        "epochs": Param(200, type="integer", minimum=1, title="Epochs"),
        "conn_id": Param(None, type=["null", "string"], title="Ray connection", description="Empty is this machine."),
    },
    render_template_as_native_obj=True,
    tags=["distjob"],
)
def train_and_score():
    @task.distributed_job(framework="pytorch", num_nodes="params:nodes", conn_id="{{ params.conn_id }}")
    def train(params):
        import numpy
        import torch

        torch.distributed.init_process_group("gloo")
        share = slice(runtime.rank(), TRAINING_IMAGES, runtime.world_size())
        images, labels = (torch.tensor(part[share]) for part in digits())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 10, bias=False).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        for _ in range(params["epochs"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        weights = runtime.checkpoint_dir() / "weights.npy"
        if runtime.is_master():
            numpy.save(weights, model.module.weight.detach().T.numpy())
        return {"weights": weights}

    @task
    def held_out_images():
        return digits()[0][TRAINING_IMAGES:].tolist()

    @task
    def accuracy(predictions):
        return float((digits()[1][TRAINING_IMAGES:] == predictions).mean())

    score = RayActorPoolOperator(
        task_id="score",
        actor=Scorer,
        actor_kwargs=train(),
        items=held_out_images(),
        batch_size=32,
        conn_id="{{ params.conn_id }}",
    )
    accuracy(score.output)


train_and_score()
