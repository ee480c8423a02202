"""Picks the backend for a connection type, and imports it only then."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from airflow_provider_distjob.backends.api import Backend
from airflow_provider_distjob.exceptions import InvalidJobError

ENTRY_POINT_GROUP = "distjob.backends"
"""An entry point's name is a connection type. Its value is a function ``create(conn_id, connection) -> Backend``."""

LOCAL_TYPE = "distjob_local"
# These are not looked up as entry points, because reading every package's metadata is slow.
_BUILT_IN = {
    LOCAL_TYPE: "local",
    "kubernetes": "kubernetes",
    "distjob_ray": "ray",
    "distjob_azureml": "azureml",
    "azure": "azureml",
}
_EXTRAS = {"kubernetes": "kubernetes", "azureml": "azure"}


def create_backend(conn_id: str | None, conn_type: str, connection: Mapping[str, Any]) -> Backend:
    """``connection`` has the connection's fields and its extras. This may import an SDK, so call it in a thread."""
    entry = _entry_point(conn_id, conn_type)
    try:
        create = entry.load()
    except Exception as error:
        if extra := _EXTRAS.get(_BUILT_IN.get(conn_type, "")):
            raise InvalidJobError(
                f"conn_id {conn_id!r} needs the {extra} extra, which does not import ({error}). "
                f"Install it on workers and triggerers: pip install 'airflow-provider-distjob[{extra}]'"
            ) from None
        raise InvalidJobError(
            f"conn_id {conn_id!r} needs the backend {entry.value}, which does not import ({error}). "
            "Install its dependencies on workers and triggerers."
        ) from error
    backend: Backend = create(conn_id, connection)
    return backend


def _entry_point(conn_id: str | None, conn_type: str) -> EntryPoint:
    if conn_type in _BUILT_IN:
        return EntryPoint(conn_type, f"{__package__}.{_BUILT_IN[conn_type]}.backend:create", ENTRY_POINT_GROUP)
    # Airflow turns the underscores of a connection type into hyphens in a URI, so either spelling matches.
    installed = {entry.name.replace("-", "_"): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if conn_type not in installed:
        raise InvalidJobError(
            f"conn_id is {conn_id!r}, a connection of type {conn_type!r}, on which this release cannot run jobs. "
            f"Use one of type {' or '.join([*_BUILT_IN, *installed])}, or leave conn_id out to run on this machine."
        )
    return installed[conn_type]
