"""What a format does to be read by a pool: the driver scans each file once, and any actor can then read any block."""

from __future__ import annotations

import abc
import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError

Rows = Any
"""A list of items, or an Arrow table."""


class Block(NamedTuple):
    """Rows that can be read without those before them."""

    rows: int
    position: int
    """The number of a row group, or an offset in bytes."""
    size: int


class ScannedFile(NamedTuple):
    name: str
    """As the user would write it."""
    blocks: list[Block]
    digest: str
    """A hash of its content, if the scan has read all of it."""
    layout: Any
    """What the format needs to know to read a block."""
    columns: Any
    """What the format has learnt of the columns. Only the driver needs this."""


class ReadOptions(NamedTuple):
    columns: Sequence[str] | None
    column_types: Mapping[str, str]
    needs_arrow: bool


class InputFormat(abc.ABC):
    schema: Any = None
    """The Arrow schema of the rows, unless they are read as Python's values."""

    def __init__(self, options: ReadOptions, *, has_many_files: bool) -> None:
        self._chosen, self._given_types, self._needs_arrow = options
        self._has_many_files = has_many_files

    @abc.abstractmethod
    def scan(self, stream: IO[bytes], name: str, relative_path: str) -> ScannedFile: ...

    @abc.abstractmethod
    def settle_schema(self, files: Sequence[ScannedFile]) -> None:
        """Decide on the columns and their types. Raises ``InvalidJobError`` if the files disagree."""

    @abc.abstractmethod
    def read(self, stream: IO[bytes], file: ScannedFile, blocks: Sequence[Block]) -> Iterator[Rows]: ...

    def _common_columns(self, files: Sequence[ScannedFile]) -> list[str]:
        """The names of the columns to read, which every file must have."""
        wanted = list(self._chosen or files[0].columns)
        for file in files:
            if self._chosen:
                require_columns(wanted, file.columns, file.name)
            elif only_in_one := sorted({*wanted} ^ {*file.columns}):
                holder = file if only_in_one[0] in file.columns else files[0]
                raise disagreement(files[0], file, f"only {holder.name} has the column {only_in_one[0]!r}")
        return wanted


def require_columns(wanted: Sequence[str], present: Collection[str], where: str, field: str = "columns") -> None:
    if (name := next((name for name in wanted if name not in present), None)) is not None:
        by_lower_case = {one.lower(): one for one in present}
        close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
        known = (
            f"Did you mean {by_lower_case[close[0]]!r}?"
            if close
            else f"It has {', '.join(list(present)[:30]) or 'none'}."
        )
        raise InvalidJobError(f"{field} names {name!r}, but {where} has no such column. {known}")


def disagreement(first: ScannedFile, other: ScannedFile, difference: str) -> InvalidJobError:
    return InvalidJobError(
        f"items: the schemas of {first.name} and {other.name} disagree: {difference}. "
        "Make them agree, or set columns to those that do."
    )
