"""Picks the backend for a connection, and imports it only then."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.exceptions import InvalidJobError

LOCAL_TYPE = "distjob_local"


class _BuiltIn(NamedTuple):
    module: str
    extra: str | None = None


_BY_CONNECTION_TYPE = {
    LOCAL_TYPE: _BuiltIn("local"),
    "kubernetes": _BuiltIn("kubernetes", extra="kubernetes"),
    "distjob_ray": _BuiltIn("ray"),
    "distjob_azureml": _BuiltIn("azureml", extra="azure"),
    "azure": _BuiltIn("azureml", extra="azure"),
}


def create_backend(conn_id: str | None, conn_type: str, extras: Mapping[str, Any]) -> Backend:
    """``extras`` also has the connection's own fields. This may import an SDK, so call it off the event loop."""
    entry = _BY_CONNECTION_TYPE.get(conn_type)
    if entry is None:
        raise InvalidJobError(
            f"conn_id is {conn_id!r}, a connection of type {conn_type!r}, on which this release cannot run jobs. "
            f"Use one of type {' or '.join(_BY_CONNECTION_TYPE)}, or leave conn_id out to run on this machine."
        )
    try:
        module = importlib.import_module(f"{__package__}.{entry.module}")
    except Exception as error:
        if entry.extra is None:
            raise
        raise InvalidJobError(
            f"conn_id {conn_id!r} needs the {entry.extra} extra, which does not import ({error}). "
            f"Install it on workers and triggerers: pip install 'airflow-provider-distjob[{entry.extra}]'"
        ) from None
    backend: Backend = module.create(conn_id, extras)
    return backend
