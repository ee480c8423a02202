"""Validators for the values of options. Each accepts what people usually type, and says how to correct the rest."""

import datetime
import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from airflow_provider_distjob.frameworks.spark import jvm_memory
from airflow_provider_distjob.sizing.quantities import parse_quantity

MAX_REPLICAS = 10_000
MASK = "***"
"""What a dry run renders in place of a value that may be secret, or that exists only in a DAG run."""

_COMMON_MISTAKES = {
    **dict.fromkeys(["gpu", "gpus", "num_gpus"], "gpu_count"),
    **dict.fromkeys(["workers", "nodes", "replicas", "num_workers"], "worker_count"),
}
_YES, _NO = {"true", "yes", "on", "1"}, {"false", "no", "off", "0"}


def text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, (int, float, datetime.date)):
        value = str(value)
    if value is None:
        raise ValueError('must have a value; write "" for empty text, or "null" in quotes for that word')
    if not isinstance(value, str):
        raise ValueError("must be text")
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("must be valid Unicode text with no NUL character")
    return value


def non_empty_text(value: Any) -> str:
    if not (found := text(value)).strip():
        raise ValueError("must not be empty; leave it out instead")
    return found


def whole_number(minimum: int, maximum: int = 2**31 - 1) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not re.fullmatch(r"\s*[+-]?\d{1,18}(\.0*)?\s*", str(value)):
            raise ValueError(f"must be a whole number, such as {max(minimum, 2)}")
        number = int(Decimal(str(value)))
        if not minimum <= number <= maximum:
            raise ValueError(f"must be at least {minimum}" if number < minimum else f"must be at most {maximum:,}")
        return number

    return check


def one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        raise ValueError(f"must be one of {', '.join(choices)}")

    return check


def matching(pattern: str, rule: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not re.fullmatch(pattern, found := text(value)):
            raise ValueError(rule)
        return found

    return check


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _YES | _NO:
        raise ValueError("must be true or false")
    return word in _YES


def seconds(value: Any) -> float:
    try:
        number = value.total_seconds() if isinstance(value, datetime.timedelta) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 < number < 2**31:
        raise ValueError("must be a number of seconds above 0, or a timedelta")
    return number


def cpu(value: Any) -> str:
    if parse_quantity(found := text(value).strip()) < Decimal("0.001") or found[-1] not in "m0123456789":
        raise ValueError('must be a number of cores, such as 2, 0.5 or "500m"')
    return found


def memory(value: Any) -> str:
    # As quantities, "512m" is half a byte and 16 is 16 bytes, which nobody means.
    if parse_quantity(found := text(value).strip()) < 1_000_000:
        raise ValueError('must be an amount of memory with its unit, such as "512Mi" or "16Gi"')
    return found


def is_masked(value: Any) -> bool:
    """Whether a dry run has hidden a part of this value, which therefore cannot be checked."""
    if isinstance(value, Mapping):
        return any(map(is_masked, value.values()))
    return isinstance(value, str) and MASK in value


def nested_value(data: Any, keys: Iterable[str]) -> Any:
    """The value that those keys lead to, or None if there is none."""
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def mappings_in(value: Any) -> Iterator[Mapping[Any, Any]]:
    """Every mapping in a document of mappings and lists, each before those that it holds."""
    if isinstance(value, Mapping):
        yield value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from mappings_in(item)


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, (str, int, dict)) else value


def without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def normalize_key(key: Any) -> str:
    """Lower-case a key and drop its separators, so that ``numNodes`` and ``num_nodes`` compare equal."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


def known_keys(value: Any, names: Collection[str], aliases: Mapping[str, str] | None = None) -> Any:
    """Give each key of a dict its standard spelling, drop values that are None, and refuse unknown keys."""
    if not isinstance(value, Mapping):
        return value
    spellings = {**{name: name for name in names}, **(aliases or {})}
    known = {normalize_key(spelling): name for spelling, name in spellings.items()}
    for key in value:
        if normalize_key(key) not in known:
            raise ValueError(f"has the unknown key {key!r}; {suggestion(str(key), names)}".rstrip("."))
    return {known[normalize_key(key)]: item for key, item in value.items() if item is not None}


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error about an unknown word: the closest known word, or else the list of them."""
    choices = sorted(known)
    close = [meant for meant in [_COMMON_MISTAKES.get(word.lower())] if meant in choices]
    close = close or difflib.get_close_matches(word, choices, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(choices)}."


def _absolute_path(value: str) -> str:
    if not value.startswith("/") or not value.strip("/") or ":" in value:
        raise ValueError("must be an absolute path other than /, with no colon")
    return value


Text = Annotated[str, BeforeValidator(text)]
NonEmptyText = Annotated[str, BeforeValidator(non_empty_text)]
AbsolutePath = Annotated[Text, AfterValidator(_absolute_path)]
Flag = Annotated[bool, BeforeValidator(flag)]
Seconds = Annotated[float, BeforeValidator(seconds)]
Count = Annotated[int, BeforeValidator(whole_number(0))]
PositiveCount = Annotated[int, BeforeValidator(whole_number(1))]
ReplicaCount = Annotated[int, BeforeValidator(whole_number(1, MAX_REPLICAS))]
OptionalReplicaCount = Annotated[int, BeforeValidator(whole_number(0, MAX_REPLICAS))]
Port = Annotated[int, BeforeValidator(whole_number(1, 65535))]
JvmMemory = Annotated[str, BeforeValidator(lambda value: jvm_memory(text(value)))]
Cpu = Annotated[str, BeforeValidator(cpu)]
Memory = Annotated[str, BeforeValidator(memory)]
ExtendedResource = Annotated[
    str, BeforeValidator(matching(r"(?a)[a-z0-9.-]+/[\w.-]+", "must be a resource's full name, such as amd.com/gpu"))
]
EnvName = Annotated[
    str, BeforeValidator(matching(r"[A-Za-z_][A-Za-z0-9_]*", "must be a variable name: letters, digits and _"))
]
