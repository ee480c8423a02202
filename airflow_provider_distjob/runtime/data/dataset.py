"""A pool's input files as one numbered sequence of rows."""

from __future__ import annotations

import bisect
import collections
import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.filesystems import FileInfo, FileSystem, in_parallel
from airflow_provider_distjob.runtime.data.input_format import InputFormat, ReadOptions, Rows, ScannedFile
from airflow_provider_distjob.runtime.data.json_lines import JsonLinesInput
from airflow_provider_distjob.runtime.data.listing import Listing


class Dataset:
    """The driver makes it, which checks every file, and each actor gets a copy."""

    def __init__(self, filesystem: FileSystem, listing: Listing, options: ReadOptions) -> None:
        self.filesystem = filesystem
        self.files = listing.files
        self.format = _format_class(listing.format)(options, has_many_files=len(self.files) > 1)
        relative_paths = {one: "" if listing.folder is None else one.path[len(listing.folder) :] for one in self.files}

        def scan(file: FileInfo) -> ScannedFile:
            with filesystem.open(file) as stream:
                return self.format.scan(stream, filesystem.shown(file.path), relative_paths[file])

        scans = in_parallel(scan, self.files)
        self.format.settle_schema(scans)
        self._scans = [
            one._replace(columns=None, blocks=[block for block in one.blocks if block.rows]) for one in scans
        ]
        self._blocks = [(file, block) for file, one in enumerate(self._scans) for block in range(len(one.blocks))]
        rows = (block.rows for one in self._scans for block in one.blocks)
        *self.block_starts, self.count = itertools.accumulate(rows, initial=0)
        versions = [[relative_paths[file], one.digest or file.version] for file, one in zip(self.files, scans)]
        self.fingerprint = hashlib.sha256(json.dumps(versions).encode()).hexdigest()

    def block_of(self, row: int) -> int:
        return bisect.bisect_right(self.block_starts, row) - 1

    def rows_from(self, block: int) -> Iterator[Rows]:
        """The rows from that block to the end, a few at a time."""
        first_file, skipped = self._blocks[block]
        for file, scan in itertools.islice(zip(self.files, self._scans), first_file, None):
            if blocks := scan.blocks[skipped:]:
                with self.filesystem.open(file) as stream:
                    yield from self.format.read(stream, scan, blocks)
            skipped = 0

    def bytes_each(self, row: int) -> int:
        """The average size in its file of the rows near that one."""
        file, number = self._blocks[self.block_of(row)]
        block = self._scans[file].blocks[number]
        return int(block.size // block.rows)

    def place_of(self, row: int) -> str:
        block = self.block_of(row)
        file, earlier_blocks = self._blocks[block]
        return f"row {row - self.block_starts[block - earlier_blocks] + 1:,} of {self._scans[file].name}"

    def check_unchanged(self) -> None:
        for file, now in zip(self.files, in_parallel(self.filesystem.stat, [one.path for one in self.files])):
            if not now or now.version != file.version:
                raise self.filesystem.changed(file)


class DatasetReader:
    """Reads ranges of rows. A range that starts in the last one, or right after it, costs no second read."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._upcoming: Iterator[Rows] | None = None
        self._held: collections.deque[Rows] = collections.deque()
        self._start = self._stop = 0

    def read(self, start: int, stop: int) -> Rows:
        block = self.dataset.block_of(start)
        if not self._upcoming or start < self._start or self.dataset.block_starts[block] > self._stop:
            self._upcoming, self._held = self.dataset.rows_from(block), collections.deque()
            self._start = self._stop = self.dataset.block_starts[block]
        while True:
            while self._held and self._start + len(self._held[0]) <= start:
                self._start += len(self._held.popleft())
            if self._stop >= stop:
                break
            self._held.append(next(self._upcoming))
            self._stop += len(self._held[-1])
        return _joined(self._held)[start - self._start : stop - self._start]


def _joined(pieces: Sequence[Rows]) -> Rows:
    if isinstance(pieces[0], list):
        return list(itertools.chain.from_iterable(pieces))
    import pyarrow

    return pyarrow.concat_tables(pieces)


def _format_class(name: str) -> type[InputFormat]:
    if name == names.PARQUET:
        from airflow_provider_distjob.runtime.data.parquet_input import ParquetInput

        return ParquetInput
    if name == names.CSV:
        from airflow_provider_distjob.runtime.data.csv_input import CsvInput

        return CsvInput
    return JsonLinesInput
