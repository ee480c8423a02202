"""The driver's view of a pool's output: what is done, how it is cut into files, and how those come into view.

Until then everything is in ``.<name>.partial/v1-<task>/<work>/`` beside the output. ``<task>`` is the same for each
retry of a task, and ``<work>`` changes with its input and its arguments.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import names, pieces
from airflow_provider_distjob.runtime.data.filesystems import SUCCESS_FILE, Disk, FileSystem
from airflow_provider_distjob.runtime.data.pieces import OutputPart, Piece, PieceFolder
from airflow_provider_distjob.runtime.protocol import environment

_LAYOUT_VERSION = 1
_USUAL_PARTS = 16
_PART_BYTES = (4 * 2**20, 256 * 2**20)
_ABANDONED_SECONDS = 7 * 24 * 60 * 60
_OWN_FILE = re.compile(rf"part-\d{{5,}}\.({'|'.join(names.FORMATS)})|{SUCCESS_FILE}")


class Source(NamedTuple):
    """What the output takes from the input."""

    format: str = names.JSON_LINES
    is_plain: bool = False
    """True for a list or one JSON Lines file on a disk. Its output can be a file of any name, even its own."""
    count_of_items: int = 0
    schema: Any = None


class Target(NamedTuple):
    filesystem: FileSystem
    path: str
    format: str
    is_folder: bool

    @classmethod
    def of(cls, filesystem: FileSystem, path: str, given_format: str | None, source: Source) -> Target:
        on_disk, named_format = isinstance(filesystem, Disk), names.format_of(path)
        has_extension = bool(re.fullmatch(r"\.[a-z]+", names.extension_of(path)))
        is_folder = path.endswith("/") or (os.path.isdir(path) if on_disk else not path)
        takes_any_name = source.is_plain and on_disk and not given_format
        if not (is_folder or named_format or takes_any_name):
            if has_extension and not given_format:
                raise InvalidJobError(
                    f"output_path is {filesystem.shown(path)!r}, whose extension names no format. End it with "
                    ".parquet, .csv or .jsonl for one file, or with / for a folder of parts."
                )
            is_folder = not has_extension
        # A folder is replaced as a whole, and a link to it must stay a link.
        path = os.path.realpath(path) if on_disk and is_folder else path.rstrip("/")
        return cls(filesystem, path, given_format or named_format or source.format, is_folder)

    @property
    def shown(self) -> str:
        return self.filesystem.shown(self.path)

    def check(self) -> None:
        """Refuse a folder that cannot be replaced, or in which something would be lost."""
        on_disk = isinstance(self.filesystem, Disk)
        if not self.is_folder:
            return
        if not self.path or (on_disk and os.path.ismount(self.path)):
            raise InvalidJobError(
                f"output_path is {self.shown!r}, the root of a bucket or a volume. Name a folder in it."
            )
        if on_disk and os.path.isfile(self.path):
            raise InvalidJobError(f"output_path is the folder {self.shown!r}, but a file has that name. Use another.")
        for file in self.filesystem.files_in(self.path):
            if not _OWN_FILE.fullmatch(file.path[len(self.path) + 1 :]):
                raise InvalidJobError(
                    f"output_path is the folder {self.shown!r}, which would be replaced, but it has other files than "
                    f"a pool's parts, such as {self.filesystem.shown(file.path)}. Name a folder of its own."
                )


class Output:
    def __init__(self, target: Target, source: Source, work: Sequence[Any], *, collects_errors: bool) -> None:
        """``work`` is all that decides the results, but for the actor's code."""
        target.check()
        self.target = target
        self._filesystem = target.filesystem
        self._count = source.count_of_items
        self._input_schema = source.schema
        self._collects_errors = collects_errors
        self._root = names.work_folder_of(target.path)
        self._task_folder = f"{self._root}/v{_LAYOUT_VERSION}-{_digest(os.environ.get(environment.CHECKPOINT_KEY))}"
        self._folder = f"{self._task_folder}/{_digest([*work, target.format, target.is_folder, collects_errors])}"
        self.pieces = PieceFolder(self._filesystem, self._folder)
        self.probe = f"{self._folder}/probe-{os.urandom(8).hex()}"
        """An actor that finds this file has the same disk as the driver."""
        self._done: list[Piece] = []
        self._schemas: dict[str, Any] = {}
        self._merged: Any = None
        self._staged = ""

    def begin(self) -> bool:
        """Take over what earlier tries have done. Returns whether they had done other work, which is deleted."""
        others = self._folders_in(self._task_folder).keys() - {self._folder}
        for folder in others:
            self._filesystem.delete_folder(folder)
        try:
            self._filesystem.write(self.probe, b"")
        except OSError as error:
            raise InvalidJobError(
                f"output_path is {self.target.shown!r}, beside which nothing can be written: {error}."
            ) from None
        for piece in sorted(self.pieces.pieces()):
            self.add(piece)
        return bool(others)

    def add(self, piece: Piece) -> None:
        """This fails as soon as two results cannot be in one table."""
        self._done.append(piece)
        if piece.kind not in (pieces.JSON, pieces.FAILED, *self._schemas):
            from airflow_provider_distjob.runtime.data import table_output, tables

            schema = self.pieces.schema(piece.kind)
            with self.pieces.deleting_if_unusable(piece):
                table_output.check_schema(schema, self.target.format)
                where = f"Between the results of items {piece.start} to {piece.stop - 1} and others,"
                self._merged = tables.merged_schema(filter(None, [self._merged, schema]), where)
            self._schemas[piece.kind] = schema

    def missing(self) -> list[range]:
        return pieces.gaps(pieces.cover(self._done), self._count)

    @property
    def failed(self) -> int:
        return sum(piece.kind == pieces.FAILED for _, piece in pieces.cover(self._done))

    def parts_to_write(self) -> list[OutputPart]:
        covered, target = pieces.cover(self._done), self.target
        assert not pieces.gaps(covered, self._count)
        whole = OutputPart(target.path, target.format, self._folder, covered, *self._schema(covered))
        # A large object cannot be copied in one request, so it is uploaded to its place.
        if not target.is_folder and not isinstance(self._filesystem, Disk):
            return [whole]
        self._staged = f"{self._folder}/parts-{_digest([piece.path for _, piece in covered])}"
        parts = [whole._replace(path=f"{self._staged}/{posixpath.basename(target.path)}")]
        if target.is_folder:
            parts = [
                whole._replace(path=f"{self._staged}/part-{number:05}.{target.format}", pieces=group)
                for number, group in enumerate(_grouped(covered))
            ]
        written = {file.path for file in self._filesystem.files_in(self._staged)}
        return [part for part in parts if part.path not in written]

    def publish(self) -> None:
        if self.target.is_folder:
            self.target.check()
            self._filesystem.replace_folder(self.target.path, self._staged)
        elif self._staged:
            os.replace(f"{self._staged}/{posixpath.basename(self.target.path)}", self.target.path)
        receipt = json.dumps([self._folder, self._published_version(), self.failed]).encode()
        for filesystem, path in self._receipts():
            filesystem.write(path, receipt)

    def published_failures(self) -> int | None:
        """If an earlier try has finished this very output, the number of its items that failed."""
        for filesystem, path in self._receipts():
            with contextlib.suppress(ValueError):
                folder, version, failed = json.loads(filesystem.read_whole(path) if filesystem.stat(path) else "")
                if (folder, version) == (self._folder, self._published_version()):
                    return int(failed)
        return None

    def clean_up(self) -> None:
        """Also delete what other tasks, or this one before a clear, have not touched for a week."""
        self._filesystem.delete_folder(self._folder)
        for folder, modified in self._folders_in(self._root).items():
            if folder == self._task_folder or modified < time.time() - _ABANDONED_SECONDS:
                self._filesystem.delete_folder(folder)
        if isinstance(self._filesystem, Disk):
            for folder in (self._task_folder, self._root):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _receipts(self) -> list[tuple[FileSystem, str]]:
        """The first covers a kill while the pieces are deleted, and the second one between that and the job's end."""
        receipts = [(self._filesystem, f"{self._task_folder}/receipt")]
        if checkpoint_dir := os.environ.get(environment.CHECKPOINT_DIR):
            receipts.append((Disk(), str(Path(checkpoint_dir, ".pool-receipt"))))
        return receipts

    def _published_version(self) -> list[Any] | None:
        path = f"{self.target.path}/{SUCCESS_FILE}" if self.target.is_folder else self.target.path
        file = self._filesystem.stat(path)
        return [file.version, file.modified] if file else None

    def _schema(self, covered: Sequence[tuple[int, Piece]]) -> tuple[Any, tuple[str, ...]]:
        if self.target.format == names.JSON_LINES:
            return None, ()
        from airflow_provider_distjob.runtime.data import table_output, tables

        # In the order of the items, so that the columns are in the order in which they first appear.
        kinds = dict.fromkeys(piece.kind for _, piece in covered if piece.kind != pieces.FAILED)
        schema = tables.merged_schema([self._schemas[kind] for kind in kinds], "In the results,")
        schema = tables.with_gaps_filled(schema, self._input_schema)
        if self._collects_errors:
            return table_output.with_error_columns(schema)
        return schema or tables.without_results(), ()

    def _folders_in(self, parent: str) -> dict[str, float]:
        """Each folder in that one, with the time of its last change."""
        folders: dict[str, float] = {}
        for file in self._filesystem.files_in(parent):
            name, is_folder, _ = file.path[len(parent) + 1 :].partition("/")
            if is_folder:
                folders[f"{parent}/{name}"] = max(file.modified, folders.get(f"{parent}/{name}", 0))
        return folders


def _grouped(covered: Sequence[tuple[int, Piece]]) -> list[list[tuple[int, Piece]]]:
    """The grouping does not depend on the number of actors, so that a retry can keep the parts that are written."""
    total = sum(piece.size for _, piece in covered)
    part_bytes = min(max(total // _USUAL_PARTS, _PART_BYTES[0]), _PART_BYTES[1])
    groups: list[list[tuple[int, Piece]]] = [[]]
    size = 0
    for entry in covered:
        if size >= part_bytes:
            groups.append([])
            size = 0
        groups[-1].append(entry)
        size += entry[1].size
    return groups


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
