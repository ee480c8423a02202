"""How often to look at a job, on a backend that tells of no change by itself."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Polling:
    """A short job is looked at often, a long one less, and each of very many less still. One serves a process."""

    shortest: float
    longest: float
    share_of_age: float
    looks_a_second: float = math.inf
    """At all of the jobs together."""
    _watched: int = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watched += 1
        try:
            yield
        finally:
            self._watched -= 1

    def pause(self, began: float) -> float:
        """``began`` is on the monotonic clock."""
        by_age = min(self.longest, (time.monotonic() - began) * self.share_of_age)
        return max(self.shortest, by_age, self._watched / self.looks_a_second)
