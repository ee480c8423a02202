"""What a path says about its data: where it is, in which format, and whether it is a pattern."""

from __future__ import annotations

import fnmatch
import posixpath
import re
from collections.abc import Sequence

PARQUET, CSV, JSON_LINES = FORMATS = ("parquet", "csv", "jsonl")
COLUMN_TYPES = ("text", "integer", "number", "boolean", "date", "timestamp")
STORE_SERVICES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "abfs": "az", "abfss": "az", "az": "az"}
"""The service that each URL scheme stands for."""

_FORMAT_OF_EXTENSION = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], PARQUET),
    **dict.fromkeys([".csv", ".tsv"], CSV),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JSON_LINES),
}
_WILDCARD = re.compile(r"[*?[]")


def is_url(path: str) -> bool:
    scheme, has_separator, _ = path.strip().partition(":/")
    return bool(has_separator) and scheme.lower() in STORE_SERVICES


def is_gzipped(path: str) -> bool:
    return path.lower().endswith(".gz") and format_of(path) != PARQUET


def extension_of(path: str) -> str:
    return posixpath.splitext(path.rstrip("/").lower().removesuffix(".gz"))[1]


def format_of(path: str) -> str | None:
    return _FORMAT_OF_EXTENSION.get(extension_of(path))


def looks_like_data(path: str) -> bool:
    """True for a name with no extension, or with a format's extension before another, as in ``a.jsonl.zst``."""
    _, *extensions = posixpath.basename(path).lower().split(".")
    return not extensions or any(f".{one}" in _FORMAT_OF_EXTENSION for one in extensions[:-1])


def work_folder_of(output: str) -> str:
    """Where the results are kept until that output is whole."""
    parent, name = posixpath.split(output)
    return posixpath.join(parent, f".{name}.partial")


def split_pattern(path: str) -> tuple[str, list[str]]:
    """The folder that a glob starts from, and the parts that follow it. A plain path has no such parts."""
    parts = path.rstrip("/").split("/")
    first = next((number for number, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    return "/".join(parts[:first]) or ("/" if path.startswith("/") else ""), parts[first:]


def matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a file matches a glob, or is in a folder that does. Both are given as the parts of their paths.

    As in Spark and pyarrow, a wildcard leaves out names that start with a dot or an underscore.
    """
    if not pattern:
        return not any(map(_is_hidden, parts))
    if not parts:
        return False
    if pattern[0] == "**":
        return matches(parts, pattern[1:]) or (not _is_hidden(parts[0]) and matches(parts[1:], pattern))
    is_shown = not _is_hidden(parts[0]) or _is_hidden(pattern[0])
    return is_shown and fnmatch.fnmatchcase(parts[0], pattern[0]) and matches(parts[1:], pattern[1:])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))
