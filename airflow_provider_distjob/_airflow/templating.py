"""Jinja rendering that leaves alone whatever is not a template."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_provider_distjob.spec.checking import is_template

if TYPE_CHECKING:
    import jinja2
    from airflow.sdk import Context

# Azure ML's placeholders, and the shell's ${#name}, which Jinja would take for the start of a comment.
_NOT_JINJA = re.compile(r"\$\{\{.*?\}\}|\$\{#")


class KeepsPlainText(BaseOperator):
    """Airflow would drop a last newline and, under native rendering, turn ``"1.10"`` into 1.1."""

    def render_template(
        self,
        content: Any,
        context: Context,
        jinja_env: jinja2.Environment | None = None,
        seen_oids: set[int] | None = None,
    ) -> Any:
        if isinstance(content, str):
            if not is_template(_NOT_JINJA.sub("", content)) or id(content) in (seen_oids or ()):
                return content
            if "raw %}" not in content:
                content = _NOT_JINJA.sub(r"{% raw %}\g<0>{% endraw %}", content)
        return super().render_template(content, context, jinja_env, seen_oids)
