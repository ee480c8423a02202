"""Where a pool's items come from, and where its results go."""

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
    """A list, or a JSON Lines file that is read as it is needed."""

    def __init__(self, given: list[Any] | str) -> None:
        self._given = given
        self.count, size, digest = 0, 0, hashlib.sha256()
        # This also finds a bad line before any work is done.
        for part in _parts(self.after(0)):
            text = json.dumps(part).encode()
            digest.update(text)
            self.count, size = self.count + len(part), size + len(text)
        self.fingerprint = digest.hexdigest()
        self.bytes_each = size // max(1, self.count)

    def after(self, done: int) -> Iterator[Any]:
        return itertools.islice(self._given if isinstance(self._given, list) else self._read(self._given), done, None)

    @staticmethod
    def _read(path: str) -> Iterator[Any]:
        with open(path, "rb") as start:
            encoding = "utf-16" if start.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with open(path, encoding=encoding) as file:
            for number, line in enumerate(file, 1):
                try:
                    yield from [json.loads(line)] if line.strip() else ()
                except ValueError as error:
                    raise ValueError(f"items: line {number} of {path} is not JSON: {error}") from None


def _json_bytes(values: list[Any]) -> int:
    return len(json.dumps(values, ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))


def _check_size(size: int) -> None:
    if size > MAX_RESULTS_BYTES:
        raise ValueError("The results are past the limit of 48 MB for an XCom. Set output_path.")


def _parts(items: Iterator[Any]) -> Iterator[list[Any]]:
    while part := list(itertools.islice(items, 64)):
        yield part


class Results:
    """Takes results in any order, and keeps them in that of their items."""

    def __init__(self) -> None:
        self.count = 0
        """Of those that have all before them."""
        self._early: dict[int, list[Any]] = {}
        self._kept: list[Any] = []
        self._size = 0

    def add(self, start: int, values: list[Any]) -> None:
        self._early[start] = values
        while (ready := self._early.pop(self.count, None)) is not None:
            self._keep(ready)
            self.count += len(ready)

    def finish(self) -> Any:
        _check_size(_json_bytes(self._kept))
        return self._kept

    def _keep(self, values: list[Any]) -> None:
        self._kept += values
        # Measuring every result would cost more than quick items do, so a sample says when to look closely.
        sample = values[:: max(1, len(values) // 64)]
        self._size += _json_bytes(sample) * len(values) // len(sample)
        if self._size > 1.1 * MAX_RESULTS_BYTES:
            self._size = _json_bytes(self._kept)
            _check_size(self._size)


class ResultsFile(Results):
    """It has another name until it is whole. That name is the same only for the same task and the same work."""

    def __init__(self, path: str, work: str) -> None:
        super().__init__()
        key = hashlib.sha256(f"{os.environ.get(environment.CHECKPOINT_DIR)} {work}".encode()).hexdigest()[:12]
        self._path, self._draft = Path(path), Path(f"{path}.{key}.partial")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._draft.open("a+b")
        self._file.seek(0)
        whole = 0
        for line in self._file:
            if line.endswith(b"\n"):
                self.count, whole = self.count + 1, whole + len(line)
        self._file.truncate(whole)

    def finish(self) -> Any:
        with self._file:
            os.fsync(self._file.fileno())
        self._draft.replace(self._path)
        return {"output_path": str(self._path.absolute()), "count": self.count}

    def _keep(self, values: list[Any]) -> None:
        self._file.write("".join(f"{json.dumps(value)}\n" for value in job_redactor()(values)).encode())
        self._file.flush()
