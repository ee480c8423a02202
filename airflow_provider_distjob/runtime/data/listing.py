"""Finds the files that ``items`` names, and their format."""

from __future__ import annotations

import posixpath
from typing import NamedTuple

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.data.filesystems import SUCCESS_FILE, Disk, FileInfo, FileSystem

_PARQUET_MAGIC = b"PAR1"


class Listing(NamedTuple):
    files: list[FileInfo]
    format: str
    folder: str | None = None
    """The folder that was searched. None if ``items`` names one file."""
    left_out: tuple[str, ...] = ()
    """The files there that are in no known format."""


def find_files(filesystem: FileSystem, path: str, given_format: str | None, output: str | None) -> Listing:
    """``output`` is the pool's ``output_path`` as the user would write it. It is never a part of a folder's items."""
    if file := filesystem.stat(path):
        return Listing([file], given_format or names.format_of(path) or _format_by_content(filesystem, file))
    folder, found = _search(filesystem, path)
    found = [one for one in found if not (output and filesystem.is_within(one.path, output))]
    if not found:
        problem = "matches no file" if names.split_pattern(path)[1] else "is no file, and no folder that has one"
        raise InvalidJobError(f"items is {filesystem.shown(path)!r}, which {problem}. Correct it.")

    # In an object store, a pool's parts appear one by one.
    is_published = filesystem.stat(posixpath.join(folder, SUCCESS_FILE)) or isinstance(filesystem, Disk)
    if not is_published and folder and filesystem.files_in(names.work_folder_of(folder)):
        raise InvalidJobError(
            f"items is in {filesystem.shown(folder)}, which another pool has not finished writing. Wait for it."
        )

    # Hive and Trino name their files with no extension.
    formats = {
        one: names.format_of(one.path) or (None if names.extension_of(one.path) else given_format) for one in found
    }
    if given_format and given_format not in formats.values():
        formats = dict.fromkeys(found, given_format)
    examples = {kind: filesystem.shown(one.path) for one, kind in reversed(formats.items()) if kind}
    if not given_format and len(examples) != 1:
        problem = "several formats" if examples else "no known format"
        raise InvalidJobError(
            f"items is {filesystem.shown(path)!r}, which has files of {problem}, "
            f"such as {' and '.join(sorted(examples.values())) or filesystem.shown(found[0].path)}. "
            f"Set items_format to one of {', '.join(names.FORMATS)}, or use a glob such as *.parquet."
        )
    chosen = given_format or next(iter(examples))
    unknown = [one.path for one in found if not formats[one] and names.looks_like_data(one.path)]
    if unknown:
        raise InvalidJobError(
            f"items includes {filesystem.shown(unknown[0])}, which looks like data but is in no known format. "
            "Use a glob that leaves it out, or set items_format if it has no extension. "
            "Of compressed text, only gzip can be read."
        )
    left_out = tuple(filesystem.shown(one.path) for one in found if formats[one] != chosen)
    return Listing([one for one in found if formats[one] == chosen], chosen, folder, left_out)


def _search(filesystem: FileSystem, path: str) -> tuple[str, list[FileInfo]]:
    """The folder that a folder or a glob starts from, and its matching files in the order of their paths."""
    folder, pattern = names.split_pattern(path)
    # A folder's name may have brackets of its own.
    if pattern and "*" not in path and filesystem.files_in(path):
        folder, pattern = path.rstrip("/"), []

    def matching(*, recursive: bool) -> list[FileInfo]:
        files = filesystem.files_in(folder, recursive=recursive)
        return [one for one in files if names.matches(one.path[len(folder) :].strip("/").split("/"), pattern)]

    # A glob such as *.parquet should not have to list all that is below its folder, unless it means folders.
    is_flat = len(pattern) == 1 and names.format_of(pattern[0])
    return folder, sorted((is_flat and matching(recursive=False)) or matching(recursive=True))


def _format_by_content(filesystem: FileSystem, file: FileInfo) -> str:
    is_parquet = file.size >= len(_PARQUET_MAGIC) and filesystem.read(file, 0, len(_PARQUET_MAGIC)) == _PARQUET_MAGIC
    return names.PARQUET if is_parquet else names.JSON_LINES
