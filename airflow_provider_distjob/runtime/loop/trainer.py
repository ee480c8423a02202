"""Takes a rank from step to step and from round to round.

A step is committed wherever its gradient sum arrives whole. After a loss, that may be so on only some of the ranks that
are left. So each round begins with an agreement, in which the rank that is furthest on gives its state to the others.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from airflow_provider_distjob.runtime.loop import checks, transfer
from airflow_provider_distjob.runtime.loop.checkpoint_file import CheckpointFile
from airflow_provider_distjob.runtime.loop.data import Batches, Step
from airflow_provider_distjob.runtime.loop.gradients import GradientSum
from airflow_provider_distjob.runtime.loop.group import CollectiveError, Group, RoundEndedError
from airflow_provider_distjob.runtime.loop.joining import rounds_of_this_rank
from airflow_provider_distjob.runtime.loop.state import TrainingState
from airflow_provider_distjob.runtime.protocol import messages
from airflow_provider_distjob.runtime.ranks import api, shutdown

_INTERRUPTIONS = (RoundEndedError, CollectiveError)


class LoopSettings(NamedTuple):
    global_batch: int
    micro_batch: int | None
    max_grad_norm: float | None
    seed: int
    checkpoint_interval: float


class _Standing(enum.IntEnum):
    """How good a rank's state is."""

    UNTRAINED = 0
    CHECKPOINT = 1
    SAT_OUT = 2
    """It has no share of any step, so it misses whatever the user's code does in them, as to the learning rate."""
    EXACT = 3


class Trainer:
    def __init__(self, state: TrainingState, settings: LoopSettings) -> None:
        self.state = state
        self.settings = settings
        self.wants_end = False
        self._rounds = rounds_of_this_rank(state.device)
        self._checkpoint = CheckpointFile(settings.checkpoint_interval)
        self._group: Group | None = None
        self._gradients: GradientSum | None = None
        self._standing = _Standing.UNTRAINED
        self._exact_ranks = 0
        self._calls = 0
        self._taken_over: dict[str, Any] | None = None
        """A state that is loaded again at its own call, since the user's code before that call may change it."""
        self._is_from_checkpoint = False
        self._dataset_length = 0
        self._scheduler_steps: int | None = None
        self._step: Step | None = None
        self._part: int | None = None
        """The micro-batch whose loss is due."""
        self._loss_sum: Any = 0.0
        self._interruption: tuple[Exception, dict[str, Any]] | None = None
        self._pauses = self._has_ended = False
        shutdown.check_at_exit(self._why_unfinished)
        # A rank that joins a running job first gets its data ready, so that the others do not wait for that.
        while not self._rounds.joins_running_job and not self._group:
            try:
                self._join()
            except _INTERRUPTIONS as error:
                self._leave(error)

    @property
    def is_catching_up(self) -> bool:
        return self.state.position.call > self._calls

    def batches(self, data: Batches, epochs: int | None, steps: int | None) -> Iterator[Any]:
        self._calls, self.wants_end, self._dataset_length = self._calls + 1, False, len(data.dataset)
        with self._rounds.catching_stop(), contextlib.ExitStack() as at_end:
            at_end.callback(api.finish_steps)
            if self._interruption or self._pauses:  # The user's code broke out of the last call.
                self._leave(self._interruption and self._interruption[0])
            while True:
                try:
                    self._enter_call(epochs, steps)
                    group = self._group or self._join()
                    if self.is_catching_up:
                        return
                    self._enter_call(epochs, steps)
                    yield from self._train(data, group)
                    if not self._pauses:
                        self._finish_call(group)
                        return
                    self._leave(None)
                except _INTERRUPTIONS as error:
                    self._leave(error)

    def step(self, loss: Any) -> bool:
        if self._step is None or self._part is None or self._group is None:
            raise RuntimeError("step() was called with no batch. Call it once for each batch that batches() gives.")
        checks.check_loss(loss)
        step, part, self._part = self._step, self._part, None
        weighted, is_last = loss * (len(step.parts[part]) / step.samples), part == len(step.parts) - 1
        self._loss_sum = self._loss_sum + weighted.detach().reshape(())
        try:
            gradients = self._gradients if part and self._gradients else self._gradients_for(step, self._group)
            gradients.add(self.state.scaler.scale(weighted) if self.state.scaler else weighted, is_last=is_last)
            if is_last:
                self._commit(step, gradients)
            else:
                self._rounds.check()
        except _INTERRUPTIONS as error:
            self._interruption = error, self.state.snapshot()
            return False
        return is_last

    def _why_unfinished(self) -> str:
        if not (self._calls and self.is_catching_up):
            return ""
        return (
            f"This rank ended after {self._calls} call(s) to batches(), and the job has made "
            f"{self.state.position.call}. While loop.is_catching_up, skip all that decides whether to go on, such as "
            "early stopping."
        )

    def _enter_call(self, epochs: int | None, steps: int | None) -> None:
        if self.is_catching_up or self._standing < _Standing.SAT_OUT:
            return
        if self._taken_over:
            self._load(self._taken_over)
            self._rounds.share(self._group)
        earlier = self.state.position
        if earlier.call == self._calls and (earlier.epochs, earlier.steps) != (epochs, steps) and api.is_master():
            warning = (
                f"batches() was called with epochs={epochs} and steps={steps}, and the call that it resumes had "
                f"epochs={earlier.epochs} and steps={earlier.steps}. Both count from step {earlier.first_step}."
            )
            messages.say(warning)
            api.send("warning", text=warning)
        self.state.position = earlier.in_call(self._calls, epochs, steps)

    def _join(self) -> Group:
        self._group = group = self._rounds.join(self._save)
        is_trained = self._agree(group)
        if group.rank == 0:
            self._checkpoint.delete_drafts()
        # The other ranks are past the code that this one has yet to run, and so past any collective call in it.
        self._rounds.share(None if is_trained and self.is_catching_up else group)
        self._rounds.note_ready()
        return group

    def _leave(self, error: Exception | None) -> None:
        group, self._group, self._pauses, self._interruption = self._group, None, False, None
        self._rounds.leave(group, error, self._save)

    def _agree(self, group: Group) -> bool:
        """Give every rank the best state that any of them has. Returns whether that was in memory."""
        position = self.state.position
        own = [self._standing, position.step, position.call, position.is_stopped]
        if self._standing is _Standing.UNTRAINED and (written_at := self._checkpoint.written_at()):
            own = [_Standing.CHECKPOINT, written_at, 0, 0]
        table = torch.zeros(group.size, len(own), dtype=torch.int64, device=group.device)
        table[group.rank] = torch.tensor(own)
        group.start_sum(table)
        group.wait()
        offers = table.tolist()
        best = max(offers)
        source, is_trained = offers.index(best), best[0] >= _Standing.SAT_OUT
        behind = [rank for rank, offer in enumerate(offers) if rank != source and (offer != best or not is_trained)]
        saved = None
        if group.rank == source:
            saved = self._checkpoint.read(self.state.device) if best[0] == _Standing.CHECKPOINT else None
            if behind:
                transfer.send(saved or self._taken_over or self.state.to_dict(), group)
        elif behind:
            received = transfer.receive(group, source, keep=group.rank in behind)
            saved = received if group.rank in behind else None
        if saved:
            self._is_from_checkpoint = best[0] == _Standing.CHECKPOINT
            self._load(saved)
        self._standing, self._exact_ranks = _Standing.EXACT, group.size
        return bool(is_trained)

    def _load(self, saved: dict[str, Any]) -> None:
        with self._checkpoint.explaining_errors() if self._is_from_checkpoint else contextlib.nullcontext():
            self.state.load(saved, self._calls)
        self._taken_over, self._scheduler_steps = saved if self.is_catching_up else None, None

    def _train(self, data: Batches, group: Group) -> Iterator[Any]:
        steps, parts = data.load(self.state.position, group.rank, group.size)
        self._gradients = None
        try:
            for step in steps:
                self._rounds.check()
                if min(step.samples, group.size) > self._exact_ranks:
                    self._agree(group)
                self._step, self._loss_sum = step, 0.0
                for self._part in range(len(step.parts)):
                    yield next(parts)
                    self._after_part()
                if not step.parts:
                    self._commit(step, self._gradients_for(step, group))
                api.step_monitor().note_step(step.after.step, by_trainer=True)
                if self._pauses or self._has_ended:
                    return
                if self._checkpoint.is_due() and group.rank == 0:
                    self._save()
        finally:
            self._step = self._part = self._scheduler_steps = None
            parts.close()
            if self._gradients:
                self._gradients.close()

    def _gradients_for(self, step: Step, group: Group) -> GradientSum:
        """The user's code may have frozen or thawed layers in this step, which a rank with no share has not seen."""
        if step.samples < group.size:
            group.start_broadcast(flags := torch.tensor(self.state.trained, dtype=torch.uint8, device=group.device), 0)
            group.wait()
            self.state.set_trained(flags.tolist())
        trained = [one for one in self.state.parameters if one.requires_grad]
        if self._gradients is None or list(map(id, trained)) != list(map(id, self._gradients.parameters)):
            if self._gradients:
                self._gradients.close()
            self._gradients = GradientSum(trained, group)
        return self._gradients

    def _after_part(self) -> None:
        if self._part is not None:
            raise RuntimeError("step() was not called for the last batch. To ignore a batch, give a loss times zero.")
        if self._interruption:
            # The user's code has gone on as if the step had been taken.
            error, snapshot = self._interruption
            self.state.restore(snapshot)
            raise error

    def _commit(self, step: Step, gradients: GradientSum) -> None:
        own = sum(map(len, step.parts))
        seed = self.settings.seed % 2**31
        figures = [1, self._dataset_length, seed, own, float(self._loss_sum), self._rounds.wants_pause, self.wants_end]
        ranks, lengths, seeds, samples, loss, pauses, ends = gradients.finish(figures)
        if self._group and ranks != self._group.size:
            raise CollectiveError("the sum of the gradients was cut short")
        if (lengths, samples) != (ranks * self._dataset_length, step.samples):
            raise ValueError(
                f"The dataset has {self._dataset_length} samples on this rank, and the ranks differ in that or in "
                "global_batch. Give every rank the whole dataset: the loop splits it."
            )
        if seeds != ranks * seed:
            raise ValueError(f"seed is {self.settings.seed} on this rank, and not on all. Give every rank the same.")
        self._rounds.await_lease()
        after = step.after._replace(loss=loss, is_stopped=bool(ends))
        self._pauses, self._has_ended = bool(pauses), after.has_ended
        self._exact_ranks = min(self._exact_ranks, step.samples)
        if not step.parts:
            if self._group and self._group.rank < min(self.settings.global_batch, self._dataset_length):
                # The user's code did not run here in this step, so the update could be wrong. This rank gets rank 0's
                # state before its next share. If the others are lost first, it does the step again from an exact state.
                return
            self._standing = _Standing.SAT_OUT
        self._update()
        self.state.position = after

    def _update(self) -> None:
        state, scaler = self.state, self.state.scaler
        if scaler:
            scaler.scale(torch.zeros(1, device=state.device))  # It must have scaled something, also with no share.
            scaler.unscale_(state.optimizer)
        if self.settings.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(state.parameters, self.settings.max_grad_norm)
        if scaler:
            scaler.step(state.optimizer)
            scaler.update()
        else:
            state.optimizer.step()
        # With no gradients left, a call to optimizer.step() that the user has forgotten to remove does nothing.
        state.optimizer.zero_grad(set_to_none=True)
        if state.scheduler is not None:
            if self._scheduler_steps not in (None, getattr(state.scheduler, "last_epoch", None)):
                raise RuntimeError("The loop steps its scheduler, and so does your code. Remove scheduler.step().")
            state.scheduler.step()
            self._scheduler_steps = getattr(state.scheduler, "last_epoch", None)
        # An autocast block around the whole loop would otherwise keep using its copies of the old weights.
        torch.clear_autocast_cache()

    def _finish_call(self, group: Group) -> None:
        """No rank goes on until rank 0 has saved. If that is lost first, another takes its place for the result."""
        if group.rank == 0 and self._checkpoint.is_affordable():
            self._save()
        self._agree(group)

    def _save(self) -> None:
        if self._standing >= _Standing.SAT_OUT and not self._taken_over:
            self._checkpoint.save(self.state, self._rounds.may_write)
