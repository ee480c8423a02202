"""Sums a step's gradients over all ranks, a bucket at a time, while the backward pass is still running."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from airflow_provider_distjob.runtime.loop.group import Group

# As in DistributedDataParallel. The first bucket is small, so that the network starts early.
_FIRST_BUCKET_BYTES = 1024 * 1024
_BUCKET_BYTES = 25 * 1024 * 1024


@dataclasses.dataclass(eq=False)
class _Bucket:
    values: torch.Tensor
    parameters: list[torch.Tensor]
    awaited: int = 0


class GradientSum:
    """Its buffers belong to one group, since a call that was given up may still write to them."""

    def __init__(self, parameters: Sequence[torch.Tensor], group: Group) -> None:
        self.parameters = list(parameters)
        self._group = group
        self._buckets = [_Bucket(one[0].new_empty(sum(map(torch.numel, one))), one) for one in _split(parameters)]
        self._places: dict[torch.Tensor, tuple[_Bucket, torch.Tensor]] = {}
        for bucket in self._buckets:
            pieces = bucket.values.split([one.numel() for one in bucket.parameters])
            self._places.update(
                {one: (bucket, _laid_out_as(one, piece)) for one, piece in zip(bucket.parameters, pieces)}
            )
        self._hooks = [one.register_post_accumulate_grad_hook(self._take) for one in self.parameters]
        self._filled: set[torch.Tensor] = set()
        self._final: set[torch.Tensor] = set()
        self._sent = 0
        self._is_collecting = self._is_last = False

    def close(self) -> None:
        for parameter, hook in zip(self.parameters, self._hooks):
            parameter.grad = None
            hook.remove()

    def add(self, loss: torch.Tensor, *, is_last: bool) -> None:
        """Add the gradient of a loss. With the step's last one, each bucket is sent as soon as it is whole."""
        for parameter in self.parameters:
            parameter.grad = None
        for bucket in self._buckets:
            bucket.awaited = len(bucket.parameters)
        self._is_collecting, self._is_last = True, is_last
        try:
            with torch.autocast(self._group.device.type, enabled=False):
                loss.backward()
        finally:
            self._is_collecting = False

    def finish(self, figures: Sequence[float]) -> list[float]:
        """Wait for the sums, and make them the parameters' gradients. Returns the sums of ``figures`` too."""
        while self._sent < len(self._buckets):
            self._send_next()
        used = [one in self._filled for one in self.parameters]
        device = self._group.device if self._group.device.type == "cuda" else "cpu"
        self._group.start_sum(totals := torch.tensor([*figures, *used], dtype=torch.float64, device=device))
        self._group.wait()
        sums: list[float] = totals.tolist()
        # An optimizer skips a parameter that has no gradient, and decays one whose gradient is zero.
        for parameter, is_used in zip(self.parameters, sums[len(figures) :]):
            parameter.grad = self._places[parameter][1] if is_used else None
        self._filled, self._final, self._sent = set(), set(), 0
        return sums[: len(figures)]

    def _take(self, parameter: torch.Tensor) -> None:
        if not self._is_collecting or parameter.grad is None:
            return
        if parameter in self._final:
            raise RuntimeError(
                "A parameter got two gradients in one backward pass, which ElasticLoop cannot sum over the ranks. "
                "Call torch.utils.checkpoint with use_reentrant=False."
            )
        bucket, place = self._places[parameter]
        with torch.no_grad():
            if parameter in self._filled:
                place.add_(parameter.grad)
            else:
                place.copy_(parameter.grad)
        parameter.grad = None
        self._filled.add(parameter)
        if self._is_last:
            self._final.add(parameter)
            bucket.awaited -= 1
            # All ranks must send the buckets in the same order.
            while self._sent < len(self._buckets) and not self._buckets[self._sent].awaited:
                self._send_next()

    def _send_next(self) -> None:
        bucket, self._sent = self._buckets[self._sent], self._sent + 1
        for parameter in bucket.parameters:
            if parameter not in self._filled:
                self._places[parameter][1].zero_()
        self._group.start_sum(torch.view_as_real(bucket.values) if bucket.values.is_complex() else bucket.values)


def _split(parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Buckets of one type each, from the last layer to the first, which is roughly the order of a backward pass."""
    buckets: list[list[torch.Tensor]] = []
    growing: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        bucket, size = growing.pop(parameter.dtype, ([], 0))
        bucket.append(parameter)
        size += parameter.numel() * parameter.element_size()
        if size >= (_BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES):
            buckets.append(bucket)
        else:
            growing[parameter.dtype] = bucket, size
    return buckets + [bucket for bucket, _ in growing.values()]


def _laid_out_as(parameter: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    """Fused optimizers need a gradient to have its parameter's strides, such as those of channels-last."""
    return piece.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
