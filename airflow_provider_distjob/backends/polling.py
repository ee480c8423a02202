"""How often to poll for something that does not announce its changes."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Polling:
    """Polls less often as a wait gets older, and as more jobs are watched. One instance is shared by a process."""

    shortest: float
    longest: float
    share_of_age: float
    polls_per_second: float = math.inf
    """The limit on polls per second for all watched jobs together."""
    _watched: int = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._watched += 1
        try:
            yield
        finally:
            self._watched -= 1

    def pause(self, began: float) -> float:
        """The seconds until the next poll. ``began`` is when the wait began, on the monotonic clock."""
        by_age = min(self.longest, (time.monotonic() - began) * self.share_of_age)
        return max(self.shortest, by_age, self._watched / self.polls_per_second)
