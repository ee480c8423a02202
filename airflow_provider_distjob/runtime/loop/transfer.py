"""Sends the training state from one rank's memory to the others, a tensor at a time and with no copy at the source."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from airflow_provider_distjob.runtime.loop.group import Group


def send(value: Any, group: Group) -> None:
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            if type(item) is not torch.Tensor or item.layout is not torch.strided or item.is_quantized:
                return None
            tensors.append(item)
            return item.dtype, tuple(item.shape), item.device.type == "cpu"

    Pickler(outline := io.BytesIO()).dump(value)
    length = torch.tensor([outline.tell()])
    for tensor in (length, torch.frombuffer(bytearray(outline.getvalue()), dtype=torch.uint8), *tensors):
        _broadcast(tensor.detach().to(group.device).contiguous(), group, group.rank)


def receive(group: Group, source: int, *, keep: bool) -> Any:
    """Every rank takes part in a broadcast. Without ``keep``, each tensor is dropped as soon as it has come."""

    def next_tensor(dtype: torch.dtype, shape: tuple[int, ...], is_on_cpu: bool) -> torch.Tensor:
        _broadcast(tensor := torch.empty(shape, dtype=dtype, device=group.device), group, source)
        return tensor.cpu() if is_on_cpu else tensor

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            tensor = next_tensor(*description)
            return tensor if keep else torch.empty_like(tensor, device="meta")

    length = int(next_tensor(torch.int64, (1,), True))
    outline = bytearray(length)
    torch.frombuffer(outline, dtype=torch.uint8).copy_(next_tensor(torch.uint8, (length,), True))
    return Unpickler(io.BytesIO(outline)).load()


def _broadcast(tensor: torch.Tensor, group: Group, source: int) -> None:
    if tensor.numel():
        group.start_broadcast(tensor.reshape(-1).view(torch.uint8), source)
        group.wait()
