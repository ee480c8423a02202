"""The loop's checkpoint: one file in ``checkpoint_dir()``, which rank 0 replaces in one step."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from airflow_provider_distjob.runtime.loop.state import TrainingState
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.messages import say
from airflow_provider_distjob.runtime.ranks import api, commits, identity

_SLOW_SECONDS = 1
_TRAINING_PER_SAVE = 20
_LOOPS = itertools.count(1)


class CheckpointFile:
    def __init__(self, interval: float) -> None:
        number = next(_LOOPS) if identity.job_variable(environment.NONCE) else 1
        name = "elastic-loop.pt" if number == 1 else f"elastic-loop-{number}.pt"
        # Outside a job nothing would resume from it.
        self._path = api.checkpoint_dir() / name if identity.job_variable(environment.CHECKPOINT_DIR) else None
        self._interval = interval
        self._interval_began = time.monotonic()
        self._saved: tuple[int, int] | None = None
        self._save_seconds = 0.0
        commits.expect_commits_from_loop()

    def written_at(self) -> int:
        """0 if this machine has no checkpoint."""
        with contextlib.suppress(FileNotFoundError):
            return self._path.stat().st_mtime_ns if self._path else 0
        return 0

    def is_due(self) -> bool:
        """Every rank keeps the time, so that one which becomes rank 0 does not begin with a save."""
        if is_due := time.monotonic() - self._interval_began >= self._interval:
            self._interval_began = time.monotonic()
        return is_due

    def is_affordable(self) -> bool:
        """Whether a save that nobody has asked for would take only a small share of the time."""
        since = time.monotonic() - self._interval_began
        return self._save_seconds < _SLOW_SECONDS or since > _TRAINING_PER_SAVE * self._save_seconds

    def read(self, device: torch.device) -> dict[str, Any]:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" or device.type == "cpu" else storage.to(device=device)

        with self.explaining_errors():
            saved: dict[str, Any] = torch.load(str(self._path), map_location=place, weights_only=False)
            self._saved = saved["position"]["step"], saved["position"]["call"]
        say(f"Resuming after step {self._saved[0]}, from {self._path}.")
        return saved

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problem = f"ElasticLoop cannot resume from {self._path}: {str(error).rstrip('.')}."
            raise RuntimeError(f"{problem} To start anew, delete that file.") from error

    def save(self, state: TrainingState, may_write: Callable[[], bool]) -> None:
        began, mark = time.monotonic(), (state.position.step, state.position.call)
        if not self._path or mark == self._saved or not may_write():
            return
        draft = self._path.with_name(f".{self._path.name}.{os.urandom(4).hex()}")
        try:
            _write(state, draft)
            if not may_write():
                return
            # A rank may be frozen right here. Its successor then deletes the draft, so that this fails.
            draft.replace(self._path)
        except (OSError, RuntimeError) as error:
            if may_write():
                warning = f"ElasticLoop could not save {self._path}, and trained on: {str(error).splitlines()[0]}"
                say(warning)
                api.send("warning", text=warning)
            return
        finally:
            draft.unlink(missing_ok=True)
        commits.commit_for_all_ranks()
        self._saved, self._interval_began = mark, time.monotonic()
        self._save_seconds = self._interval_began - began

    def delete_drafts(self) -> None:
        for draft in self._path.parent.glob(f".{self._path.name}.*") if self._path else ():
            draft.unlink(missing_ok=True)


def _write(state: TrainingState, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(state.to_dict(), file)
        file.flush()
        os.fsync(file.fileno())
