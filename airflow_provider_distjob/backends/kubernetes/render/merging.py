"""Merges a user's ``pod_template`` over the one that we render."""

from typing import Any

from airflow_provider_distjob.backends.kubernetes import names

_MERGE_KEYS = {"volumeMounts": "mountPath", "ports": "containerPort"}


def merge(base: Any, over: Any, field: str = "") -> Any:
    """Dicts merge, and None removes a key. Lists of named things merge by name; other lists are replaced."""
    if isinstance(base, dict) and isinstance(over, dict):
        merged = {**base, **{key: merge(base.get(key), value, key) for key, value in over.items()}}
        # A variable or a volume can have only one source, so the user's replaces ours whole.
        if field in ("env", "volumes"):
            merged = dict(over)
        return {key: value for key, value in merged.items() if value is not None}
    key = _MERGE_KEYS.get(field, "name")
    if field == "containers" and isinstance(over, list):
        over = [{"name": names.CONTAINER, **item} for item in over]
    if isinstance(base, list) and isinstance(over, list) and all(isinstance(i, dict) and key in i for i in base + over):
        by_key = {item[key]: item for item in base}
        return list({**by_key, **{item[key]: merge(by_key.get(item[key]), item, field) for item in over}}.values())
    return over
