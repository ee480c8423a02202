"""A pool's input as its driver sees it: a list, or files."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import json_lines, names
from airflow_provider_distjob.runtime.data.dataset import Dataset, DatasetReader
from airflow_provider_distjob.runtime.data.filesystems import Disk, locate
from airflow_provider_distjob.runtime.data.input_format import ReadOptions, Rows, require_columns
from airflow_provider_distjob.runtime.data.listing import find_files
from airflow_provider_distjob.runtime.data.output import Source
from airflow_provider_distjob.runtime.packages.on_demand import provide
from airflow_provider_distjob.runtime.pool.settings import PoolSettings

_HASHED_TOGETHER = 1024


class Items:
    def __init__(self, settings: PoolSettings, access: Mapping[str, Any], output_path: str | None) -> None:
        """Everything is checked here, so that bad input is found before any work is done."""
        self.dataset: Dataset | None = None
        self.schema: Any = None
        self.count = self.bytes_each = 0
        if isinstance(settings.items, list):
            self._take_list(settings.items, settings)
            self.source = Source(names.JSON_LINES, True, self.count, self.schema)
            return
        filesystem, path = locate(settings.items, access)
        listing = find_files(filesystem, path, settings.items_format, output_path)
        is_plain = listing.format == names.JSON_LINES and listing.folder is None and isinstance(filesystem, Disk)
        is_replaced = output_path and listing.folder is None and filesystem.is_within(path, output_path)
        if is_replaced and not (is_plain and path == output_path):
            raise InvalidJobError(f"output_path is {output_path!r}, which would replace items. Use another path.")
        if settings.column_types and listing.format != names.CSV:
            raise InvalidJobError(
                f"column_types is for CSV, but items is {listing.format}, which has types. Remove it."
            )
        if listing.left_out:
            print(
                f"{len(listing.left_out)} file(s) are left out, as they are not {listing.format}: {listing.left_out[0]}"
            )
        provide([] if listing.format == names.JSON_LINES else ["pyarrow"])
        options = ReadOptions(settings.columns, settings.column_types, settings.has_column_batches)
        self.dataset = dataset = Dataset(filesystem, listing, options)
        self.count, self.fingerprint, self.schema = dataset.count, dataset.fingerprint, dataset.format.schema
        self.source = Source(listing.format, is_plain, self.count, self.schema)
        self._reader = DatasetReader(dataset)
        print(f"{self.count:,} item(s) in {len(listing.files):,} {listing.format} file(s).")

    def read(self, start: int, stop: int) -> Rows:
        return self._reader.read(start, stop) if self.dataset else self._list[start:stop]

    def item(self, index: int) -> Any:
        rows = self.read(index, index + 1)
        return (rows if isinstance(rows, list) else rows.to_pylist())[0]

    def _take_list(self, items: list[Any], settings: PoolSettings) -> None:
        if settings.columns or settings.has_column_batches:
            json_lines.require_rows(items, "the list")
        if settings.columns and items:
            require_columns(settings.columns, {key: None for row in items for key in row}, "the list of items")
        self._list, self.count = json_lines.with_columns(items, settings.columns), len(items)
        if settings.has_column_batches:
            from airflow_provider_distjob.runtime.data.tables import table_from_rows

            self.schema = table_from_rows(self._list, None, "items:").schema
        digest, size = hashlib.sha256(), 0
        for start in range(0, self.count, _HASHED_TOGETHER):
            digest.update(text := json.dumps(self._list[start : start + _HASHED_TOGETHER]).encode())
            size += len(text)
        self.fingerprint, self.bytes_each = digest.hexdigest(), size // max(1, self.count)
