"""Turns the values that training code commonly holds into JSON, and names the ones that cannot be."""

import dataclasses
import datetime
import enum
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_DEPTH = 50


class NotJsonError(TypeError):
    """A value has no JSON form."""


class TooManyValuesError(ValueError):
    pass


def to_jsonable(value: Any, name: str, *, spell_nan: bool = False, max_values: float = math.inf) -> Any:
    """Convert ``value`` to plain JSON data. ``name`` is what an error calls it."""
    values = 0

    def convert(item: Any, path: str, depth: int) -> Any:
        nonlocal values
        values += 1
        if values > max_values:
            raise TooManyValuesError
        if depth > _MAX_DEPTH:
            raise NotJsonError(f"{name} holds itself, or is nested more than {_MAX_DEPTH} levels deep.")
        if isinstance(item, enum.Enum):
            return convert(item.value, path, depth + 1)
        if item is None or isinstance(item, (bool, int, str)):
            return item
        if isinstance(item, float):
            if math.isfinite(item):
                return float(item)
            if spell_nan:
                return str(item)
            raise NotJsonError(f"{path} is {item}, which JSON cannot hold. Use None or text in its place.")
        if isinstance(item, (datetime.date, datetime.time)):
            return item.isoformat()
        if isinstance(item, os.PathLike):
            return os.fsdecode(item)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        if isinstance(item, Mapping):
            return {key(k, path, depth): convert(v, f"{path}[{k!r}]", depth + 1) for k, v in item.items()}
        if isinstance(item, Sequence) and not isinstance(item, (bytes, bytearray)):
            return [convert(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(item)]
        # This recognises arrays, tensors and their scalars without importing numpy or torch.
        if callable(getattr(type(item), "tolist", None)):
            # Check the size first: converting a model's weights would take minutes, and many times their memory.
            if values + _elements(item) > max_values:
                raise TooManyValuesError
            return convert(item.tolist(), path, depth + 1)
        raise NotJsonError(
            f"{path} is of type {type(item).__name__}, which is not JSON. Use numbers, text, lists and dicts, "
            "or write it to a file and pass the path."
        )

    def key(item: Any, path: str, depth: int) -> str:
        plain = convert(item, f"a key of {path}", depth + 1)
        if isinstance(plain, (list, dict)):
            raise NotJsonError(f"{path} has the key {item!r}, and JSON keys are text. Use text or a number.")
        return str(plain)

    return convert(value, name, 0)


def _elements(array: Any) -> int:
    shape = getattr(array, "shape", None)
    return math.prod(shape) if isinstance(shape, tuple) else 0
