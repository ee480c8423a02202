"""The public side of the loop. Every Python in a job imports this module, so it imports torch only when it is used."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


class ElasticLoop:
    """Data-parallel PyTorch training that goes on, in the same processes, while nodes join and leave.

    Give it the plain model, on its device, and not one that is wrapped in ``DistributedDataParallel``.

    :param global_batch: the number of samples in a step, over all ranks.
    :param micro_batch: the most samples that ``batches`` gives at once. A larger share is given in parts.
    :param scheduler: a learning rate scheduler, which is stepped after each update.
    :param state: other objects with ``state_dict`` and ``load_state_dict``, by name. They go wherever the model goes.
    :param max_grad_norm: clips the norm of the whole step's gradient.
    :param scaler: a ``GradScaler``, for training in float16.
    :param seed: decides the order of the data.
    :param checkpoint_interval: the seconds between saves to ``checkpoint_dir()``, or a ``timedelta``.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        scheduler: Any = None,
        state: Mapping[str, Any] | None = None,
        max_grad_norm: float | None = None,
        scaler: Any = None,
        seed: int = 0,
        checkpoint_interval: Any = 600,
    ) -> None:
        from airflow_provider_distjob.runtime.loop import checks
        from airflow_provider_distjob.runtime.loop.state import TrainingState
        from airflow_provider_distjob.runtime.loop.trainer import LoopSettings, Trainer

        settings = LoopSettings(
            checks.count("global_batch", global_batch),
            None if micro_batch is None else checks.count("micro_batch", micro_batch),
            None if max_grad_norm is None else checks.positive("max_grad_norm", max_grad_norm),
            checks.count("seed", seed, least=0),
            checks.positive("checkpoint_interval", checkpoint_interval),
        )
        checks.check_training(model, optimizer, scheduler, scaler, state or {})
        self._trainer = Trainer(TrainingState(model, optimizer, scheduler, scaler, state or {}), settings)

    @property
    def steps_done(self) -> int:
        """The number of updates that the model has had, including those before a checkpoint or on other nodes."""
        return self._trainer.state.position.step

    @property
    def epochs_done(self) -> int:
        return self._trainer.state.position.epoch

    @property
    def loss(self) -> float | None:
        """The mean loss of the last step, over the samples of all ranks."""
        return self._trainer.state.position.loss

    @property
    def is_catching_up(self) -> bool:
        """True after a call to ``batches`` that gave nothing, since the job had finished it before this rank came."""
        return self._trainer.is_catching_up

    def batches(
        self,
        dataset: Any,
        epochs: int | None = None,
        steps: int | None = None,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        **loader_options: Any,
    ) -> Iterator[Any]:
        """This rank's share of each step's batch, for that many more epochs or steps, or else for one epoch.

        Other keywords, such as ``num_workers`` and ``collate_fn``, go to the ``DataLoader``.
        """
        from airflow_provider_distjob.runtime.loop import checks
        from airflow_provider_distjob.runtime.loop.data import Batches

        epochs = None if epochs is None else checks.count("epochs", epochs, least=0)
        steps = None if steps is None else checks.count("steps", steps, least=0)
        settings = self._trainer.settings
        checks.check_data(dataset, loader_options, settings.global_batch if drop_last else 1)
        data = Batches(
            dataset, settings.global_batch, settings.micro_batch, settings.seed, shuffle, drop_last, loader_options
        )
        return self._trainer.batches(data, 1 if epochs is None and steps is None else epochs, steps)

    def step(self, loss: Any) -> bool:
        """Take the mean loss over what ``batches`` just gave. Returns True if the model has been updated.

        It returns False after a micro-batch that is not the step's last, and when the step has to be done again.
        """
        return self._trainer.step(loss)

    def stop(self) -> None:
        """End the current call to ``batches`` on all ranks, after their next update. One rank is enough to ask."""
        self._trainer.wants_end = True
