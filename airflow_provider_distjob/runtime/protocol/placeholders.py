"""Azure ML's ``${{inputs.name}}`` and ``${{outputs.name}}``. Inside a job, each one's value is in a variable."""

import os
import re
from typing import Any

PATTERN = re.compile(r"\$\{\{\s*(inputs|outputs)\.(\w+)\s*\}\}", re.ASCII)


def variable(side: str, name: str) -> str:
    return f"DISTJOB_{side[:-1].upper()}_{name}"


def filled(value: Any) -> Any:
    if isinstance(value, str):
        return PATTERN.sub(lambda found: os.environ.get(variable(found[1], found[2]), found[0]), value)
    if isinstance(value, dict):
        return {key: filled(item) for key, item in value.items()}
    return [filled(item) for item in value] if isinstance(value, list) else value
