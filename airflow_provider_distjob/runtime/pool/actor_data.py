"""Where an actor's items come from and where its results go, and the form that they have in between."""

from __future__ import annotations

import itertools
import math
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.dataset import Dataset, DatasetReader
from airflow_provider_distjob.runtime.data.filesystems import Disk
from airflow_provider_distjob.runtime.data.input_format import Rows
from airflow_provider_distjob.runtime.data.pieces import Piece, PieceFolder
from airflow_provider_distjob.runtime.packages import on_demand
from airflow_provider_distjob.runtime.pool.driver_disk import DriverDisk
from airflow_provider_distjob.runtime.pool.settings import PoolSettings
from airflow_provider_distjob.runtime.protocol.jsonable import to_jsonable

if TYPE_CHECKING:
    from airflow_provider_distjob.runtime.data.output import Output
    from airflow_provider_distjob.runtime.pool.items import Items

_PLAIN = frozenset({int, str, bool, type(None)})


class PackedPlan(NamedTuple):
    packages: list[str]
    """What the plan needs, even to be unpickled."""
    content: bytes

    def unpacked(self) -> DataPlan:
        on_demand.provide(self.packages)
        plan: DataPlan = pickle.loads(self.content)
        return plan


class DataPlan(NamedTuple):
    batch_format: str
    dataset: Dataset | None
    input_schema: Any
    pieces: PieceFolder | None
    probe: str
    writes_tables: bool
    driver_node: str

    @classmethod
    def of(cls, settings: PoolSettings, items: Items, output: Output | None) -> DataPlan:
        writes_tables = bool(output and output.target.format != names.JSON_LINES)
        pieces, probe = (output.pieces, output.probe) if output else (None, "")
        node = ray.get_runtime_context().get_node_id()
        return cls(settings.batch_format, items.dataset, items.schema, pieces, probe, writes_tables, node)

    def packed(self) -> PackedPlan:
        return PackedPlan(on_demand.provided(), pickle.dumps(self))


class ActorData:
    def __init__(self, plan: DataPlan) -> None:
        self._plan = plan
        self.pieces, dataset = plan.pieces, plan.dataset
        if self.pieces and isinstance(self.pieces.filesystem, Disk) and not Disk().stat(plan.probe):
            self.pieces.filesystem = DriverDisk(plan.driver_node)
        if dataset and isinstance(dataset.filesystem, Disk) and not _has_same_files(dataset):
            dataset.filesystem = DriverDisk(plan.driver_node)
        self._reader = dataset and DatasetReader(dataset)
        self.take_result: Callable[[Any], Any] = _as_json
        self.present: Callable[[Rows], Any] = lambda batch: batch
        if plan.writes_tables or plan.batch_format != "rows":
            from airflow_provider_distjob.runtime.data import batches

            self.take_result = batches.plain if plan.writes_tables else _as_json
            self.present = {"numpy": batches.as_numpy, "pandas": batches.as_pandas}.get(plan.batch_format, self.present)

    def read(self, start: int, stop: int) -> tuple[Rows, int]:
        """The rows, and roughly the bytes that each takes."""
        assert self._reader
        rows = self._reader.read(start, stop)
        if isinstance(rows, list):
            return rows, self._reader.dataset.bytes_each(start)
        return rows.to_pylist() if self._plan.batch_format == "rows" else rows, rows.nbytes // len(rows)

    def received(self, items: list[Any]) -> Rows:
        if self._plan.batch_format == "rows":
            return items
        import pyarrow

        return pyarrow.Table.from_pylist(items, self._plan.input_schema)

    def take_batch(self, result: Any, count: int) -> list[Any]:
        """A result for each item, or one Arrow table that has them all."""
        plan = self._plan
        is_columns = plan.batch_format != "rows" or (plan.writes_tables and hasattr(result, "shape"))
        if is_columns and not isinstance(result, (list, tuple)):
            import pyarrow

            from airflow_provider_distjob.runtime.data import batches, tables

            columns = batches.columns_of(result, plan.input_schema)
            for length in {*map(len, columns.values())} or {0}:
                _check_count(count, length)
            if plan.writes_tables:
                return [pyarrow.table(columns)]
            is_table = isinstance(result, Mapping) or hasattr(type(result), "columns")
            result = (pyarrow.table(columns) if is_table else columns[tables.RESULT_COLUMN]).to_pylist()
        values = self.take_result(result)
        _check_count(count, len(values) if isinstance(values, (list, tuple)) else f"a {type(values).__name__}")
        return list(values)

    def save(self, start: int, count: int, results: list[Any]) -> Piece:
        assert self.pieces
        if not self._plan.writes_tables:
            return self.pieces.save_json(start, results)
        import pyarrow

        from airflow_provider_distjob.runtime.data import tables

        where, parts = f"In the results of items {start} to {start + count - 1},", []
        for are_tables, group in itertools.groupby(results, lambda result: isinstance(result, pyarrow.Table)):
            if are_tables:
                parts += [(table, len(table)) for table in group]
            else:
                rows = list(group)
                parts.append((tables.table_from_rows(rows, self._plan.input_schema, where), len(rows)))
        return self.pieces.save_table(start, count, tables.joined(parts, where))


def _has_same_files(dataset: Dataset) -> bool:
    try:
        return all(Disk().stat(file.path) == file for file in (dataset.files[0], dataset.files[-1]))
    except OSError:
        return False


def _check_count(items: int, results: int | str) -> None:
    if results != items:
        got = results if isinstance(results, str) else f"{results} result(s)"
        raise ValueError(
            f"A batch of {items} item(s) gave {got}. Return a list with one result for each, or as many rows. "
            "A pool cannot drop or add rows, so mark those to drop in a column."
        )


def _as_json(value: Any, depth: int = 0) -> Any:
    """A fast path for small, plain results, for which it is several times as fast as ``to_jsonable``."""
    kind = type(value)
    if kind in _PLAIN or (kind is float and math.isfinite(value)):
        return value
    if kind in (list, tuple) and depth < 4:
        return [_as_json(part, depth + 1) for part in value]
    if kind is dict and depth < 4 and all(type(key) is str for key in value):
        return {key: _as_json(part, depth + 1) for key, part in value.items()}
    return to_jsonable(value, "its result")
