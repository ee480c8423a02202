"""Collects the results that a pool returns to its task."""

from __future__ import annotations

import json
from typing import Any

MAX_RESULTS_BYTES = 48 * 1024 * 1024


class Results:
    """Accepts results in any order, and gives them in the order of their items."""

    def __init__(self) -> None:
        self._by_start: dict[int, list[Any]] = {}
        self._size = 0

    def add(self, start: int, values: list[Any]) -> None:
        self._by_start[start] = values
        # Serializing every result would slow fast items down, so the size is estimated until it passes the limit.
        sample = values[:: max(1, len(values) // 64)]
        self._size += _json_bytes(sample) * len(values) // len(sample)
        if self._size > 1.1 * MAX_RESULTS_BYTES:
            self.in_order()

    def in_order(self) -> list[Any]:
        values = [value for start in sorted(self._by_start) for value in self._by_start[start]]
        self._size = _json_bytes(values)
        if self._size > MAX_RESULTS_BYTES:
            raise ValueError("The results are past the limit of 48 MB for an XCom. Set output_path.")
        return values


def _json_bytes(values: list[Any]) -> int:
    return len(json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))
