"""Trains a digit classifier with DistributedDataParallel, and resumes from its checkpoint after a failure.

Run it with `make demo`. To see it resume, trigger it with `fail_at_epoch` set: the first try then fails there.
"""

from datetime import timedelta

from airflow.sdk import Param, dag, task

from airflow_provider_distjob import runtime

BATCH_SIZE = 32


def load_digits():
    """Give the training set, and the held-out images with their labels."""
    import torch
    from sklearn import datasets, model_selection

    images, labels = datasets.load_digits(return_X_y=True)
    parts = model_selection.train_test_split(images / 16, labels, test_size=0.2, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = map(torch.tensor, parts)
    return torch.utils.data.TensorDataset(train_x.float(), train_y), test_x.float(), test_y


@dag(
    params={
        "nodes": Param(2, type="integer", minimum=1, title="Nodes"),
        "epochs": Param(10, type="integer", minimum=1, title="Epochs"),
        "conn_id": Param(None, type=["null", "string"], title="Connection", description="Empty is this machine."),
        "image": Param(None, type=["null", "string"], title="Image", description="For a cluster: with scikit-learn."),
        "fail_at_epoch": Param(None, type=["null", "integer"], minimum=2, title="Fail once, at epoch"),
    },
    # Keeps a param that is not set as None.
    render_template_as_native_obj=True,
    tags=["distjob"],
)
def train_digits():
    @task.distributed_job(
        framework="pytorch",
        num_nodes="params:nodes",
        conn_id="{{ params.conn_id }}",
        image="{{ params.image }}",
        retries=1,
        retry_delay=timedelta(seconds=1),
        stall_timeout=600,
    )
    def train(params):
        import torch
        from torch import nn
        from torch.utils.data import DataLoader, DistributedSampler

        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        train_set, test_x, test_y = load_digits()
        sampler = DistributedSampler(train_set)
        network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        optimizer = torch.optim.Adam(network.parameters(), lr=0.01)

        checkpoint = runtime.checkpoint_dir() / "model.pt"
        epochs_done = 0
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            network.load_state_dict(saved["network"])
            optimizer.load_state_dict(saved["optimizer"])
            epochs_done = saved["epoch"]
            print(f"resuming after epoch {epochs_done}")

        model = nn.parallel.DistributedDataParallel(network)
        for epoch in range(epochs_done + 1, params["epochs"] + 1):
            sampler.set_epoch(epoch)
            for images, labels in DataLoader(train_set, BATCH_SIZE, sampler=sampler):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
            if epoch == params["fail_at_epoch"] and not epochs_done and runtime.rank() == runtime.world_size() - 1:
                raise RuntimeError(f"failing at epoch {epoch}, as asked")
            print(f"epoch {epoch}: loss {loss.item():.4f}")
            runtime.report(step=epoch, loss=loss)

            if runtime.is_master():
                # Write, then rename: a job that is stopped halfway leaves the last good checkpoint.
                draft = checkpoint.with_suffix(".draft")
                torch.save(
                    {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, draft
                )
                draft.replace(checkpoint)

        accuracy = (network(test_x).argmax(dim=1) == test_y).float().mean()
        if runtime.is_master():
            print(f"held-out accuracy: {accuracy:.3f}")
        return {"accuracy": accuracy, "weights": checkpoint}

    train()


train_digits()
