"""Describes a job's data to OpenLineage. Only that provider calls this, so it need not be installed otherwise."""

import contextlib
import posixpath
import re
from collections.abc import Iterable
from typing import Any

from airflow_provider_distjob._airflow.services import read_connection
from airflow_provider_distjob.backends.store_access import store_access
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.stores import StoreUrl

_FROM_FIRST_WILDCARD = re.compile(r"[^/]*[*?\[].*", re.DOTALL)


def lineage_of(task: Any, ti: Any, inputs: Iterable[object], outputs: Iterable[object]) -> Any:
    """Anything in ``inputs`` and ``outputs`` that is not an absolute path or a store's URL is left out."""
    from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage

    lineage: Any = OperatorLineage(inputs=_datasets(inputs), outputs=_datasets(outputs))
    if not (lineage.inputs or lineage.outputs):
        return lineage
    # OpenLineage looks at a task's inlets and outlets only if the task names no dataset itself.
    ExtractorManager().extract_inlets_and_outlets(lineage, task, ti)
    for datasets in (lineage.inputs, lineage.outputs):
        datasets[:] = {(one.namespace, one.name): one for one in datasets}.values()
    return lineage


def _datasets(places: Iterable[object]) -> list[Any]:
    from openlineage.client.event_v2 import Dataset

    names = filter(None, (_name_of(place) for place in places if isinstance(place, str)))
    # A glob stands for the folder that it searches.
    return [Dataset(space, posixpath.normpath(_FROM_FIRST_WILDCARD.sub("", path) or "/")) for space, path in names]


def _name_of(place: str) -> tuple[str, str] | None:
    """The namespace and the path, as OpenLineage's naming conventions have them. Neither names a connection."""
    if place.startswith("/"):
        return "file", place
    if datastore := re.fullmatch(r"(azureml://datastores/[^/]+)/paths/(.*)", place):
        return datastore[1], datastore[2]
    with contextlib.suppress(InvalidJobError):
        url = StoreUrl.parse(place, "The URL", is_data=True)
        return (_azure_namespace(url) if url.service == "az" else f"{url.service}://{url.bucket}"), url.path
    return None


def _azure_namespace(url: StoreUrl) -> str:
    """Only the connection knows the storage account."""
    if not (connection := url.conn_id and read_connection(url.conn_id)):
        return f"abfss://{url.bucket}"
    return f"abfss://{url.bucket}@{store_access(url, *connection)['config']['account_name']}.dfs.core.windows.net"
