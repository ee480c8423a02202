"""Reads a job from a dict, or from a YAML or JSON file as people really save it."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from airflow_provider_distjob.builders.job import Job, make_job
from airflow_provider_distjob.builders.polyaxon import ROLE_KEYS
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.fields import normalize_key

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 50
_MAX_VALUES = 100_000
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
# Options convert their own text. Under these keys no option says what a value is, so YAML does.
_FREE_FORM = {
    "podtemplate",
    "tolerations",
    "azureml",
    "runtimeenv",
    "roles",
    "spec",
    "manifest",
    "run",
    "component",
    *ROLE_KEYS,
}
_TEXT_IN_FREE_FORM = {
    *("value", "values", "command", "args", "name", "labels", "annotations", "nodeselector", "envs", "envvars"),
    *("image", "key", "queue", "arguments", "sparkconf", "hadoopconf", "sparkversion", "pythonversion", "plugins"),
    *("nprocpernode", "corelimit", "corerequest", "memoryoverhead", "memoryoverheadfactor", "params"),
    *("experiment", "experimentname"),
}
_NUMBERS_IN_FREE_FORM = re.compile(
    r"(min|max)?replicas|instances|cores|numnodes|numprocpernode|minavailable|backofflimit|slotsperworker|maxretry"
    r"|maxrestarts|containerport|runasuser|runasgroup|fsgroup|\w*seconds(afterfinished)?"
)
_YAML = "tag:yaml.org,2002:"
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load_job(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    """Make a job from a dict, or from the path of a YAML or JSON file.

    It holds ``kind`` and the builder's option names, in snake_case or camelCase; or it is a Polyaxon
    document, or the Kubernetes manifest of a supported kind.
    """
    if isinstance(source, Mapping):
        return make_job(source, "The job")
    return make_job(read_job_file(Path(source)), str(source))


def read_job_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidJobError(f"The job file {path} cannot be read: {error.strerror}.") from None
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError("it is larger than the limit of 1 MB. Ship data with code instead")
        data = _parse(_decode(content))
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # PyYAML's scanner can run ahead to its own, higher limit.
            raise InvalidJobError(f"{path}: {_TOO_DEEP}.") from None
        # PyYAML's own text quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " A value that starts with {{ or holds ': ' needs quotes, and indents are spaces."
        raise InvalidJobError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidJobError(f"{path}: {error}.") from None
    if not isinstance(data, dict):
        raise InvalidJobError(f"{path}: a job file holds `kind: pytorch` and options, one `name: value` a line.")
    return data


def _decode(content: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        return content.decode(encoding).rstrip("\x1a\0")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. Save the file as UTF-8") from None


def _parse(text: str) -> Any:
    if text.lstrip().startswith("{"):
        text = _json_as_yaml(text)
    # Before building anything, since building recurses.
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_size(depth, count)
    documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != f"{_YAML}null"]
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents. Keep one job a file")
    return _Reader().read(documents[0], depth=1, typed=False) if documents else None


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for tabs between its tokens and the pairs in which it escapes characters such as emoji."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text
    pieces, position = [], 0
    while (start := text.find('"', position)) >= 0:
        value, end = json.JSONDecoder().raw_decode(text, start)
        escaped = "".join(char if " " <= char <= "~" and char not in '"\\' else f"\\U{ord(char):08x}" for char in value)
        pieces += [text[position:start].replace("\t", " "), f'"{escaped}"']
        position = end
    return "".join([*pieces, text[position:].replace("\t", " ")])


def _check_size(depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if values > _MAX_VALUES:
        raise ValueError(f"with its aliases written out, it is beyond the limit of 1 MB or {_MAX_VALUES:,} values")


class _Reader:
    """Builds plain data in which ``1.10``, ``007`` and ``no`` stay the text that was typed."""

    def __init__(self) -> None:
        self._values = 0.0

    def read(self, node: yaml.Node, depth: int, typed: bool) -> Any:
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._values += 1 + (len(node.value) * _MAX_VALUES / MAX_FILE_BYTES / 2 if is_scalar else 0)
        _check_size(depth - is_scalar, int(self._values))
        kind = node.tag.removeprefix(_YAML)
        if kind not in ("map", "seq", "str", "null", "int", "float", "bool", "timestamp", "value", "merge"):
            raise ValueError(f"line {node.start_mark.line + 1}: the tag {node.tag} is not supported. Quote the value")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth, typed)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, depth + 1, typed) for item in node.value]
        if kind == "null" and (depth <= 2 or typed):
            return None
        if typed and kind in ("int", "float", "bool"):
            return yaml.constructor.SafeConstructor().construct_object(node)
        return node.value

    def _mapping(self, node: yaml.MappingNode, depth: int, typed: bool) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            where = f"line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{where}: a value that starts with {{{{ needs quotes")
            if key.tag == f"{_YAML}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise ValueError(f"{where}: << merges mappings only")
                    merged = {**self.read(source, depth + 1, typed), **merged}
                continue
            if key.value in own:
                raise ValueError(f"{where}: {key.value!r} is given twice. Keep one")
            word = normalize_key(key.value)
            # Azure ML's inputs are a mapping, and Polyaxon's a list.
            is_text = word in _TEXT_IN_FREE_FORM or (word == "inputs" and isinstance(value, yaml.MappingNode))
            inner_typed = not is_text if typed else depth == 1 and word in _FREE_FORM
            item = self.read(value, depth + 1, inner_typed)
            is_quoted_number = typed and isinstance(item, str) and _NUMBERS_IN_FREE_FORM.fullmatch(word)
            own[key.value] = int(item) if is_quoted_number and re.fullmatch("[0-9]{1,18}", item) else item
        return {**merged, **own}
