"""Loads a job from a dict, or from a YAML or JSON file."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from airflow_provider_distjob.builders.base import JobBuilder
from airflow_provider_distjob.builders.job import Job, convert_foreign_job, make_job
from airflow_provider_distjob.builders.mxnet import MXJob
from airflow_provider_distjob.builders.polyaxon import ROLE_KEYS
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.fields import normalize_key

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 50
_MAX_VALUES = 100_000
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

# Most values are read as text, which each option converts itself. These keys hold free-form data with no schema, so
# values under them get their YAML types, except for the keys that are known to hold text or numbers.
_FREE_FORM = {
    *("podtemplate", "tolerations", "azureml", "runtimeenv", "roles", "spec", "manifest", "run", "component"),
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
_RESOLVER: Any = yaml.resolver.Resolver()


def load_job(source: str | os.PathLike[str] | Mapping[str, Any]) -> Job:
    """Make a job from a dict, or from the path of a YAML or JSON file.

    The source holds ``kind`` and the builder's option names, in snake_case or camelCase. A Polyaxon document and a
    Kubernetes manifest of a supported kind are also accepted.
    """
    if isinstance(source, Mapping):
        return make_job(source, "The job")
    return make_job(_read_job_file(Path(source)), str(source))


def plain_job(job: Any) -> Any:
    """Convert a task's ``job`` to a plain dict or string, in which Airflow can find templates and upstream outputs."""
    job = job.build() if isinstance(job, (JobBuilder, MXJob)) else job
    if isinstance(job, os.PathLike):
        return os.fspath(job)
    return dict(convert_foreign_job(job, "The job")) if isinstance(job, Mapping) else job


def _read_job_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidJobError(f"The job file {path} cannot be read: {error.strerror}.") from None
    try:
        if len(content) > MAX_FILE_BYTES:
            raise ValueError("it is larger than the limit of 1 MB. Ship data with code instead")
        data = _parse(content)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidJobError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # PyYAML's scanner reads ahead and can hit its own limit first.
            raise InvalidJobError(f"{path}: {_TOO_DEEP}.") from None
        # str(error) would quote the line, which may contain a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " A value that starts with {{ or holds ': ' needs quotes, and indents are spaces."
        raise InvalidJobError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidJobError(f"{path}: {error}.") from None
    if not isinstance(data, dict):
        raise InvalidJobError(f"{path}: a job file holds `kind: pytorch` and options, one `name: value` a line.")
    return data


def _parse(content: bytes) -> Any:
    # PyYAML alone would refuse UTF-32, UTF-16 without a byte order mark, and a trailing Ctrl-Z or NUL.
    text = content.decode(json.detect_encoding(content)).rstrip("\x1a\0")
    try:
        # JSON is not a subset of PyYAML's YAML 1.1, which lacks surrogate pairs and folds some characters in strings.
        parsed = json.loads(
            text, object_pairs_hook=_json_object, parse_int=_literal, parse_float=_literal, parse_constant=_literal
        )
        root: yaml.Node | None = _json_node(parsed)
    except (ValueError, RecursionError):
        root = _compose_yaml(text)
    return _NodeConverter().convert(root, depth=1, typed=False) if root else None


def _compose_yaml(text: str) -> yaml.Node | None:
    # Composing is recursive, so the depth is checked on the event stream first.
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        _check_size(depth, count)
    documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != f"{_YAML}null"]
    if len(documents) > 1:
        raise ValueError(f"it holds {len(documents)} documents. Keep one job a file")
    return documents[0] if documents else None


def _json_object(pairs: list[tuple[str, Any]]) -> yaml.Node:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Repeated keys are left to the YAML parser, which knows their line numbers.")
    return yaml.MappingNode(f"{_YAML}map", [(_json_node(key), _json_node(value)) for key, value in pairs])


def _json_node(value: Any) -> yaml.Node:
    """Wrap a JSON value in a YAML node, so that both formats are converted by the same rules."""
    if isinstance(value, list):
        return yaml.SequenceNode(f"{_YAML}seq", [_json_node(item) for item in value])
    if isinstance(value, str):
        value.encode()  # Rejects half of a surrogate pair, which json.loads accepts.
        return yaml.ScalarNode(f"{_YAML}str", value)
    return value if isinstance(value, yaml.Node) else _literal(json.dumps(value))


def _literal(text: str) -> yaml.Node:
    return yaml.ScalarNode(_RESOLVER.resolve(yaml.ScalarNode, text, (True, False)), text)


def _line(node: yaml.Node) -> str:
    return f"line {node.start_mark.line + 1}"


def _check_size(depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if values > _MAX_VALUES:
        raise ValueError(f"with its aliases written out, it is beyond the limit of 1 MB or {_MAX_VALUES:,} values")


class _NodeConverter:
    """Converts YAML nodes to plain data. Unless ``typed``, scalars such as ``1.10``, ``007`` and ``no`` stay text."""

    def __init__(self) -> None:
        self._values = 0.0

    def convert(self, node: yaml.Node, depth: int, typed: bool) -> Any:
        self._values += 1
        if isinstance(node, yaml.ScalarNode):
            # Long text counts as several values, so that aliases cannot multiply it without limit.
            self._values += len(node.value) * _MAX_VALUES / MAX_FILE_BYTES / 2
        _check_size(depth if isinstance(node, yaml.CollectionNode) else depth - 1, int(self._values))
        kind = node.tag.removeprefix(_YAML)
        if kind not in ("map", "seq", "str", "null", "int", "float", "bool", "timestamp", "value", "merge"):
            raise ValueError(f"{_line(node)}: the tag {node.tag} is not supported. Quote the value")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth, typed)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1, typed) for item in node.value]
        if kind == "null" and (depth <= 2 or typed):
            return None
        if typed and kind in ("int", "float", "bool"):
            return yaml.constructor.SafeConstructor().construct_object(node)
        return node.value

    def _mapping(self, node: yaml.MappingNode, depth: int, typed: bool) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"{_line(key)}: a value that starts with {{{{ needs quotes")
            if key.tag == f"{_YAML}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise ValueError(f"{_line(key)}: << merges mappings only")
                    merged = {**self.convert(source, depth + 1, typed), **merged}
                continue
            if key.value in explicit:
                raise ValueError(f"{_line(key)}: {key.value!r} is given twice. Keep one")
            name = normalize_key(key.value)
            # Azure ML's inputs are a mapping of text. Polyaxon's are a list, whose values keep their types.
            is_text = name in _TEXT_IN_FREE_FORM or (name == "inputs" and isinstance(value, yaml.MappingNode))
            inner_typed = not is_text if typed else depth == 1 and name in _FREE_FORM
            item = self.convert(value, depth + 1, inner_typed)
            is_quoted_number = typed and isinstance(item, str) and _NUMBERS_IN_FREE_FORM.fullmatch(name)
            explicit[key.value] = int(item) if is_quoted_number and re.fullmatch("[0-9]{1,18}", item) else item
        return {**merged, **explicit}
