"""The arguments of an actor pool, checked after rendering. Each is described at ``RayActorPoolOperator``."""

import math
import os
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from airflow_provider_distjob.runtime.data import names
from airflow_provider_distjob.runtime.protocol.jsonable import NotJsonError, to_jsonable
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.fields import Count, Flag, PositiveCount, ReplicaCount, Seconds
from airflow_provider_distjob.spec.stores import StoreUrl


def _fraction_or_count(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if number != 0 and not 0.0001 <= number < 2**31:
        raise ValueError("must be 0, or a number of at least 0.0001, such as 0.5 or 2")
    return number


def _above_zero(value: Any) -> float:
    if not (number := _fraction_or_count(value)):
        raise ValueError("must be above 0")
    return number


def _gpus(value: Any) -> float:
    if (number := _fraction_or_count(value)) > 1 and number % 1:
        raise ValueError("must be a share of one GPU, or a whole number")
    return number


def _data_path(value: Any, field: str) -> str:
    """A URL is given its usual spelling. Airflow's ``ObjectStoragePath`` has a ``protocol``."""
    path = fields.non_empty_text(str(value) if hasattr(value, "protocol") else value).removeprefix("file://")
    if not StoreUrl.is_meant(path):
        return path
    url = StoreUrl.parse(path, field, is_data=True)
    return f"{url}/" if path.rstrip().endswith("/") else str(url)


def _columns(value: Any) -> list[str]:
    if not isinstance(value, (str, list, tuple)) or not value or (isinstance(value, str) and value.startswith("[")):
        raise ValueError('must be a list of column names, such as ["id", "text"]')
    return list(dict.fromkeys(map(fields.text, [value] if isinstance(value, str) else value)))


def _items(value: Any) -> list[Any] | str:
    if isinstance(value, (str, os.PathLike)) or hasattr(value, "protocol"):
        if (path := _data_path(value, "items")).lstrip().startswith("["):
            raise ValueError("must be a list or a path. Pass the upstream task's output itself, not a template")
        return path
    try:
        # The items of a pandas Series are its values, whatever its index.
        is_series = hasattr(type(value), "iloc") and hasattr(type(value), "tolist")
        plain = to_jsonable(value.tolist() if is_series else value, "items", name_fields=False)
    except NotJsonError as error:
        raise ValueError(str(error).rstrip(".")) from None
    if not isinstance(plain, list):
        raise ValueError("must be a list, or the path of a file, a folder or a glob")
    return plain


def _cores(value: Any) -> float:
    return _fraction_or_count(parse_quantity(value) if str(value).endswith("m") else value)


def _batch_format(value: Any) -> str:
    # Ray Data's name for Arrow is accepted too.
    return fields.one_of("rows", "arrow", "pandas", "numpy")("arrow" if str(value).lower() == "pyarrow" else value)


_FileFormat = Annotated[str, BeforeValidator(fields.one_of(*names.FORMATS))]


class PoolOptions(Value):
    items: Annotated[list[Any] | str, PlainValidator(_items)]
    batch_size: PositiveCount | None = None
    cpus: Annotated[float, BeforeValidator(_cores)] | None = None
    gpus: Annotated[float, BeforeValidator(_gpus)] | None = None
    memory: Annotated[int, BeforeValidator(lambda value: int(parse_quantity(fields.memory(value))))] | None = None
    num_workers: ReplicaCount | None = None
    num_workers_per_node: Annotated[float, BeforeValidator(_above_zero)] | None = None
    min_workers: ReplicaCount | None = None
    max_workers: ReplicaCount | None = None
    reserved_cpus: Annotated[float, BeforeValidator(_fraction_or_count)] | None = None
    reserved_gpus: Annotated[float, BeforeValidator(_fraction_or_count)] | None = None
    ignore_head_node: Flag | None = None
    resource_timeout: Seconds | None = None
    max_item_retries: Count | None = None
    item_timeout: Seconds | None = None
    on_error: Annotated[str, BeforeValidator(fields.one_of("fail", "collect"))] | None = None
    output_path: Annotated[str, BeforeValidator(lambda value: _data_path(value, "output_path"))] | None = None
    columns: Annotated[list[str], PlainValidator(_columns)] | None = None
    column_types: dict[fields.Text, Annotated[str, BeforeValidator(fields.one_of(*names.COLUMN_TYPES))]] | None = None
    batch_format: Annotated[str, BeforeValidator(_batch_format)] | None = None
    items_format: _FileFormat | None = None
    output_format: _FileFormat | None = None
