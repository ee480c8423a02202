"""What a scale task keeps in the task state store, so that a retry does not resize again but a clear does."""

from typing import ClassVar, Self

from airflow_provider_distjob.lifecycle.submission.record import ClearMark
from airflow_provider_distjob.spec.base import Stored

SCALE_RECORD_KEY = "distjob_cluster"


class ScaleRecord(Stored):
    described_as: ClassVar[str] = "scale task's state"

    max_tries: int
    clear_mark: ClearMark | None = None
    hidden_clears: int = 0
    """The number of clears that left ``max_tries`` unchanged."""
    before: tuple[int, int] | None = None
    """A cluster's minimum and maximum as the first try found them. A retry finds them already changed."""

    @classmethod
    def for_try(cls, saved: Self | None, max_tries: int, clear_mark: ClearMark | None) -> Self:
        if saved is None or saved.max_tries != max_tries:
            return cls(max_tries=max_tries, clear_mark=clear_mark)
        if clear_mark and saved.clear_mark and clear_mark.shows_a_clear_since(saved.clear_mark):
            return cls(max_tries=max_tries, clear_mark=clear_mark, hidden_clears=saved.hidden_clears + 1)
        return saved.model_copy(update={"clear_mark": clear_mark})

    @property
    def request_id(self) -> str:
        """An id that is the same for every retry, and changes with each clear."""
        return f"{self.max_tries} {self.hidden_clears}" if self.hidden_clears else str(self.max_tries)
