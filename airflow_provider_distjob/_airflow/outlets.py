"""Puts what a job has made into the events of its task's ``outlets``."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Context
from airflow.sdk.definitions.asset import Asset, AssetRef

MAX_RESULT_BYTES = 32 * 1024
"""Every event is stored, listed in the UI and sent to each task that reads it. A larger result stays in its XCom."""


def fill_events(outlets: Iterable[Any], context: Context, result: Any, summary: Mapping[str, Any]) -> None:
    """An alias names no asset until the user's code adds one, so it gets nothing."""
    if not (assets := [one for one in outlets if isinstance(one, (Asset, AssetRef))]):
        return
    extra = {"job": summary.get("name"), **{key: summary.get(key) for key in ("checkpoint_dir", "metrics", "step")}}
    is_small = len(json.dumps(result)) <= MAX_RESULT_BYTES
    extra.update({"result": result} if is_small else {"result_is_too_large": True})
    for asset in assets:
        event = context["outlet_events"][asset]
        event.extra = {**extra, **event.extra}
