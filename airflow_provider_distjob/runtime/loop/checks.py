"""Refuses what the loop cannot train exactly, before it starts."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import operator
from collections.abc import Mapping
from typing import Any

import torch

_NOT_FOR_THE_LOADER = ("batch_size", "sampler", "batch_sampler", "generator")
# By the name of a class or of one of its bases, so that none of their libraries has to be imported.
_SHARDED = (
    "FullyShardedDataParallel",
    "FSDPModule",
    "DTensor",
    "ShardedTensor",
    "DeepSpeedEngine",
    "ZeroRedundancyOptimizer",
)
_REMEDIES = {
    **dict.fromkeys(_SHARDED, "every rank must hold the whole model and optimizer. Train it without the loop"),
    **dict.fromkeys(
        ("DistributedDataParallel", "DataParallel"), "it averages the gradients itself. Give the plain model"
    ),
    "SyncBatchNorm": "its forward pass waits for ranks that may be lost. Use BatchNorm, GroupNorm or LayerNorm",
    "LBFGS": "that optimizer evaluates the loss itself. Use one that takes a step without a closure",
    "SparseAdam": "it averages dense gradients. Use Adam, and embeddings with sparse=False",
}


def count(name: str, value: Any, least: int = 1) -> int:
    with contextlib.suppress(TypeError, ValueError):
        number = int(value) if isinstance(value, str) else operator.index(value)
        if number >= least and not isinstance(value, bool):
            return number
    raise ValueError(f"{name} is {value!r}. Give a whole number from {least} up.")


def positive(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if (number := value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)) > 0:
            return number
    raise ValueError(f"{name} is {value!r}. Give a number above 0.")


def check_training(model: Any, optimizer: Any, scheduler: Any, scaler: Any, state: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Give a torch.nn.Module; a ModuleDict can hold several.")
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}. Give one torch.optim.Optimizer.")
    for part in (*model.modules(), *model.parameters(), optimizer):
        for name in (kind.__name__ for kind in type(part).__mro__ if kind.__name__ in _REMEDIES):
            raise ValueError(f"ElasticLoop cannot train with {name}, since {_REMEDIES[name]}.")
        if isinstance(part, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and part.sparse:
            raise ValueError("ElasticLoop cannot train an embedding with sparse gradients. Set sparse=False.")
        if isinstance(part, torch.nn.parameter.UninitializedParameter):
            raise ValueError("The model has lazy parameters. Run one batch through it before you make the loop.")
    if not isinstance(state, Mapping):
        raise TypeError(f"state is a {type(state).__name__}. Give a dict, as in state={{'average': average}}.")
    others = {f"state[{name!r}]": value for name, value in state.items()}
    others.update({name: one for name, one in (("scheduler", scheduler), ("scaler", scaler)) if one is not None})
    for name, value in others.items():
        if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            raise TypeError(f"{name} is a {type(value).__name__}. Give it state_dict() and load_state_dict() methods.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise ValueError(
            "scheduler is a ReduceLROnPlateau, which needs a metric. Put it in state, and step it yourself."
        )
    _check_parameters(model, optimizer, state)


def _check_parameters(model: Any, optimizer: Any, state: Mapping[str, Any]) -> None:
    trained = [one for group in optimizer.param_groups for one in group["params"]]
    modules = [model, *(one for one in state.values() if isinstance(one, torch.nn.Module))]
    known = {id(one) for module in modules for one in module.parameters()}
    if any(id(one) not in known for one in trained):
        raise ValueError(
            "The optimizer has parameters that are not the model's, so a new node would not get them. "
            "Put their module in state, or make the optimizer after the model is on its device."
        )
    if len(devices := sorted({str(one.device) for one in trained})) > 1:
        raise ValueError(f"The model is split over {' and '.join(devices)}. ElasticLoop needs it on one device.")


def check_data(dataset: Any, loader_options: Mapping[str, Any], least: int) -> None:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise TypeError("dataset is a DataLoader. Give its dataset, with keywords such as num_workers and collate_fn.")
    has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not has_index:
        raise TypeError(
            f"dataset is a {type(dataset).__name__}. ElasticLoop cannot split an IterableDataset or a stream anew "
            "when the nodes change. Give a dataset with __len__ and __getitem__."
        )
    if len(dataset) < least:
        raise ValueError(f"dataset has {len(dataset)} samples, and a step needs at least {least}.")
    for name in (name for name in _NOT_FOR_THE_LOADER if name in loader_options):
        raise TypeError(f"batches() takes no {name}. The loop chooses the samples: set global_batch and seed on it.")
    for name in loader_options.keys() - inspect.signature(torch.utils.data.DataLoader).parameters.keys():
        raise TypeError(f"batches() takes no {name}. It takes epochs, steps, and the keywords of a DataLoader.")
    if loader_options.get("in_order") is False:
        raise ValueError("in_order is False, but a step needs its own samples. Remove it.")


def check_loss(loss: Any) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        shown = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise ValueError(f"loss is {shown}. Give the batch's mean loss, as a tensor of one number.")
    if not loss.requires_grad:
        raise ValueError("loss has no gradient. Do not detach it, or compute it under torch.no_grad().")
