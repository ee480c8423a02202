"""Reads a task's ``conn_id``, which is one connection or a list of places to try."""

import ast
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob._airflow.settings import conn_id_or_default
from airflow_provider_distjob.builders.job import canonical_keys
from airflow_provider_distjob.builders.loading import plain_job
from airflow_provider_distjob.exceptions import InvalidJobError

MAX_PLACES = 16
_FORM = 'Give a connection\'s id, or a dict such as {"conn_id": "azure", "num_nodes": 4}.'


class Entry(NamedTuple):
    conn_id: str | None
    arguments: dict[str, Any]
    """Those that differ at this place."""


def plain_conn_id(given: Any) -> Any:
    """Convert the builders and paths in a list's entries to data, in which Airflow can find templates."""
    if not isinstance(given, (list, tuple)):
        return given
    return [
        {name: _plain(name, value) for name, value in entry.items()} if isinstance(entry, Mapping) else entry
        for entry in given
    ]


def _plain(name: str, value: Any) -> Any:
    return plain_job(value) if name == "job" or isinstance(value, os.PathLike) else value


def entries_of(given: Any) -> list[Entry]:
    """The entries of a ``conn_id`` that has been rendered."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "(", "{")):
        given = _parse(given)
    if not isinstance(given, (list, tuple, Mapping)):
        return [Entry(conn_id_or_default(given), {})]
    listed = [given] if isinstance(given, Mapping) else given
    if not 0 < len(listed) <= MAX_PLACES:
        raise InvalidJobError(f"conn_id has {len(listed)} entries, but must have from 1 to {MAX_PLACES}.")
    return [_entry(number, entry) for number, entry in enumerate(listed)]


def _parse(text: str) -> Any:
    """Jinja makes text of a list. The text is not quoted in the error, since an entry may hold a secret."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError):
        raise InvalidJobError(
            "conn_id is text that begins like a list, but is none. Give the list itself, or a template that renders "
            "one, such as {{ params.places }}."
        ) from None


def _entry(number: int, given: Any) -> Entry:
    label, arguments = f"conn_id[{number}]", {}
    if isinstance(given, Mapping):
        arguments = canonical_keys(given, ["conn_id"], label)
        if "conn_id" not in arguments and "conn_id" not in given:
            raise InvalidJobError(f"{label} is a dict without the key conn_id. {_FORM}")
        given = arguments.pop("conn_id", None)
    if given is not None and not (isinstance(given, str) and given.strip()):
        shown = repr(given) if isinstance(given, (str, int, float)) else f"a {type(given).__name__}"
        raise InvalidJobError(f"{label} is {shown}. {_FORM}")
    return Entry(conn_id_or_default(given), arguments)
