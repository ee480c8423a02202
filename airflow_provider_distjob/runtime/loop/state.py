"""All that a rank needs in order to go on training: the model, the optimizer, other objects, and the position."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

VERSION = 1


class Position(NamedTuple):
    step: int = 0
    epoch: int = 0
    offset: int = 0
    """How many samples of the epoch have been used."""
    call: int = 0
    """Counts the calls to ``batches``. A new process repeats the earlier ones, and they give it nothing."""
    first_step: int = 0
    first_epoch: int = 0
    """Where that call began."""
    steps: int | None = None
    epochs: int | None = None
    """What that call asked for."""
    is_stopped: bool = False
    loss: float | None = None

    @property
    def has_ended(self) -> bool:
        has_all_steps = self.steps is not None and self.step >= self.first_step + self.steps
        has_all_epochs = self.epochs is not None and self.epoch >= self.first_epoch + self.epochs
        return self.is_stopped or has_all_steps or has_all_epochs

    def in_call(self, call: int, epochs: int | None, steps: int | None) -> Position:
        if call == self.call:
            return self._replace(steps=steps, epochs=epochs)
        return Position(*self[:3], call, self.step, self.epoch, steps, epochs, loss=self.loss)


@dataclasses.dataclass
class TrainingState:
    model: Any
    optimizer: Any
    scheduler: Any
    scaler: Any
    others: Mapping[str, Any]
    position: Position = dataclasses.field(default_factory=Position)

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [one for group in self.optimizer.param_groups for one in group["params"]]

    @property
    def trained(self) -> list[bool]:
        return [one.requires_grad for one in self.parameters]

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def to_dict(self) -> dict[str, Any]:
        """This is also the format of the checkpoint."""
        core = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "trained": self.trained}
        return {"version": VERSION, "position": self.position._asdict(), **core, **self._accessories()}

    def load(self, saved: Mapping[str, Any], call: int) -> None:
        """Before the saved call, the user's code has yet to make its changes, such as a new group of parameters."""
        if saved["version"] > VERSION:
            raise ValueError(
                f"its format has version {saved['version']}, and this release reads up to {VERSION}. "
                "Upgrade airflow-provider-distjob"
            )
        self.model.load_state_dict(saved["model"])
        self.position = Position(**saved["position"])
        if self.position.call <= call:
            self.optimizer.load_state_dict(saved["optimizer"])
            self._load_accessories(saved)
            self.set_trained(saved["trained"])

    def set_trained(self, flags: Sequence[bool]) -> None:
        for parameter, is_trained in zip(self.parameters, flags):
            parameter.requires_grad_(bool(is_trained))

    def snapshot(self) -> dict[str, Any]:
        """A copy of what the user's own code changes from step to step, such as the learning rate."""
        groups = [{key: one[key] for key in one if key != "params"} for one in self.optimizer.param_groups]
        return copy.deepcopy({"groups": groups, **self._accessories()})

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        for group, settings in zip(self.optimizer.param_groups, snapshot["groups"]):
            group.update(settings)
        self._load_accessories(snapshot)

    def _accessories(self) -> dict[str, Any]:
        named = {name: one.state_dict() for name, one in self._scheduler_and_scaler().items()}
        return {**named, "state": {name: one.state_dict() for name, one in self.others.items()}}

    def _load_accessories(self, saved: Mapping[str, Any]) -> None:
        for objects, values in (self._scheduler_and_scaler(), saved), (self.others, saved["state"]):
            for name, one in objects.items():
                if name not in values:
                    raise ValueError(f"it has no state for {name!r}")
                one.load_state_dict(values[name])

    def _scheduler_and_scaler(self) -> dict[str, Any]:
        return {name: one for name, one in (("scheduler", self.scheduler), ("scaler", self.scaler)) if one is not None}
