"""Reads a pool's items and collects its results, in memory or in JSON Lines files."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor

MAX_RESULTS_BYTES = 48 * 1024 * 1024


class Items:
    """A pool's input: a list, or the path of a JSON Lines file that is read lazily."""

    def __init__(self, source: list[Any] | str) -> None:
        self._source = source
        self.count, size, digest = 0, 0, hashlib.sha256()
        # Reading everything once also finds a bad line before any work is done.
        items = self.after(0)
        while chunk := list(itertools.islice(items, 64)):
            text = json.dumps(chunk).encode()
            digest.update(text)
            self.count, size = self.count + len(chunk), size + len(text)
        self.fingerprint = digest.hexdigest()
        self.bytes_each = size // max(1, self.count)

    def after(self, done: int) -> Iterator[Any]:
        items = self._source if isinstance(self._source, list) else _read_json_lines(self._source)
        return itertools.islice(items, done, None)


def _read_json_lines(path: str) -> Iterator[Any]:
    with open(path, "rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with open(path, encoding=encoding) as file:
        try:
            for number, line in enumerate(file, 1):  # noqa: B007
                if line.strip():
                    yield json.loads(line)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"items: {path} is not valid {encoding} ({error.reason}). Save the file as UTF-8."
            ) from None
        except ValueError as error:
            raise ValueError(f"items: line {number} of {path} is not JSON: {error}") from None


def _json_bytes(values: list[Any]) -> int:
    return len(json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))


def _check_size(size: int) -> None:
    if size > MAX_RESULTS_BYTES:
        raise ValueError("The results are past the limit of 48 MB for an XCom. Set output_path.")


class Results:
    """Accepts results in any order, and stores them in the order of their items."""

    def __init__(self) -> None:
        self.count = 0
        """The number of results stored so far. Results that arrive after a gap wait in ``_pending``."""
        self._pending: dict[int, list[Any]] = {}
        self._stored: list[Any] = []
        self._size = 0

    def add(self, start: int, values: list[Any]) -> None:
        self._pending[start] = values
        while (ready := self._pending.pop(self.count, None)) is not None:
            self._store(ready)
            self.count += len(ready)

    def finish(self) -> Any:
        _check_size(_json_bytes(self._stored))
        return self._stored

    def _store(self, values: list[Any]) -> None:
        self._stored += values
        # Serializing every result would slow fast items down, so the size is estimated until it passes the limit.
        sample = values[:: max(1, len(values) // 64)]
        self._size += _json_bytes(sample) * len(values) // len(sample)
        if self._size > 1.1 * MAX_RESULTS_BYTES:
            self._size = _json_bytes(self._stored)
            _check_size(self._size)


class ResultsFile(Results):
    """Writes to a partial file, renamed at the end. Only a retry of the same task and work resumes that file."""

    def __init__(self, path: str, work: str) -> None:
        super().__init__()
        key = hashlib.sha256(f"{os.environ.get(environment.CHECKPOINT_DIR)} {work}".encode()).hexdigest()[:12]
        self._path, self._partial = Path(path), Path(f"{path}.{key}.partial")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._partial.open("a+b")
        self._file.seek(0)
        complete_bytes = 0
        for line in self._file:
            if line.endswith(b"\n"):
                self.count, complete_bytes = self.count + 1, complete_bytes + len(line)
        self._file.truncate(complete_bytes)

    def finish(self) -> Any:
        with self._file:
            os.fsync(self._file.fileno())
        self._partial.replace(self._path)
        return {"output_path": str(self._path.absolute()), "count": self.count}

    def _store(self, values: list[Any]) -> None:
        self._file.write("".join(f"{json.dumps(value)}\n" for value in job_redactor()(values)).encode())
        self._file.flush()
