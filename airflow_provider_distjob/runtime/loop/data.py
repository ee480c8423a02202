"""Which samples each step has, and which of them a rank takes. A step's samples never depend on the ranks."""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from airflow_provider_distjob.runtime.loop.state import Position


class Step(NamedTuple):
    samples: int
    """How many samples the step has, over all ranks."""
    parts: list[list[int]]
    """This rank's share, as the indexes of each micro-batch."""
    after: Position


@dataclasses.dataclass(frozen=True)
class Batches:
    dataset: Any
    global_batch: int
    micro_batch: int | None
    seed: int
    shuffle: bool
    drop_last: bool
    loader_options: Mapping[str, Any]

    def load(self, start: Position, rank: int, world_size: int) -> tuple[Iterator[Step], Generator[Any]]:
        """The steps up to the end of the call, and the data of their parts. Closing that ends the loader's workers."""
        steps, ahead = itertools.tee(self._steps(start, rank, world_size))
        # With a generator of its own, the loader leaves the model's random numbers alone.
        generator = self._generator(f"workers {start.step} {rank}")
        parts = (part for step in ahead for part in step.parts)
        loader = torch.utils.data.DataLoader(
            self.dataset, batch_sampler=parts, generator=generator, **self.loader_options
        )
        return steps, (part for part in loader)

    def _steps(self, position: Position, rank: int, world_size: int) -> Iterator[Step]:
        length, least = len(self.dataset), self.global_batch if self.drop_last else 1
        order, order_epoch = torch.arange(0), -1
        while not position.has_ended:
            if length - position.offset < least:
                position = position._replace(epoch=position.epoch + 1, offset=0)  # The last call had a longer dataset.
            if order_epoch != position.epoch:
                generator, order_epoch = self._generator(f"epoch {position.epoch}"), position.epoch
                order = (
                    torch.randperm(length, generator=generator, device="cpu")
                    if self.shuffle
                    else torch.arange(length, device="cpu")
                )
            batch = order[position.offset : position.offset + self.global_batch]
            position = position._replace(step=position.step + 1, offset=position.offset + len(batch))
            if length - position.offset < least:
                position = position._replace(epoch=position.epoch + 1, offset=0)
            # The first ranks get the remainder, so rank 0 has a share of every step.
            share, size = batch.tensor_split(world_size)[rank].tolist(), self.micro_batch or self.global_batch
            yield Step(len(batch), [share[at : at + size] for at in range(0, len(share), size)], position)

    def _generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(random.Random(f"{self.seed} {purpose}").getrandbits(63))
