"""Follows a manifest's references to its own name. Each run gets a name of its own, and so do its pods."""

import re
from collections.abc import Collection
from typing import Any

from airflow_provider_distjob.spec.fields import mappings_in

# Host names are looked for only where a program would read them, never in the name of an image or of another object.
_PROGRAM_TEXT = {"value", "command", "args", "arguments", "entrypoint", "runtimeEnvYAML", "sparkConf", "data"}
_NAME_LABEL = re.compile(r"(.*[/-])?(job|jobset|originated-from-cr)-name|sparkoperator\.k8s\.io/app-name")
_VARIABLE = r"\$\(\(.*?\)\)|\$\(\w+\)|\$?\{[^}]*\}|\$\w+|%[ds]"
# A host name starts a word, or follows the // of a URL, or is the default in the shell's ${NAME:-default}.
_START = r"(?:(?<=//)|(?<=:-)|(?<![\w./-]))"
_IN_A_NAMESPACE = rf"\.(?:[\w-]+|{_VARIABLE})\.svc\b"


class Renamer:
    def __init__(
        self, old: str, new: str, host_pattern: str, roles: Collection[str], objects: list[Any], namespace: str
    ) -> None:
        """``host_pattern`` is that of the job's kind, and ``objects`` are all those of the file."""
        self.replaced: set[str] = set()
        self._old, self._new = old, new
        services = {one["metadata"]["name"] for one in objects if one["kind"] == "Service"}
        # A controller's Service has the job's name. One that the file itself declares keeps its name.
        self._renames_domain = old not in services
        name = re.escape(old)
        pod = host_pattern.format(role=f"(?:{'|'.join(map(re.escape, roles))})", number=rf"(?:-(?:\d+|{_VARIABLE}))")
        subdomains = [part["subdomain"] for part in mappings_in(objects) if isinstance(part.get("subdomain"), str)]
        domains = "|".join(map(re.escape, {old, namespace, *services, *subdomains}))
        own_domain = rf"\.{name}" if self._renames_domain else "(?!)"
        # Any other word after a dot makes it the name of a file, as in train-00001.parquet.
        end = rf"(?:(?P<domain>{own_domain})(?![\w-])|(?=\.(?:{domains})(?![\w-])|{_IN_A_NAMESPACE})|(?![\w-]|\.\w))"
        service = rf"|{name}(?={_IN_A_NAMESPACE})" if self._renames_domain else ""
        self._host = re.compile(rf"{_START}(?:(?:{name}|(?P<variable>{_VARIABLE}))(?P<pod>{pod}){end}{service})")

    def renamed(self, value: Any, field: str = "", is_program_text: bool = False) -> Any:
        if isinstance(value, dict):
            # In a selector's expression, the label is named beside its values.
            label = value.get("key") if "operator" in value else None
            return {
                key: self.renamed(
                    item, label or key if key == "values" else key, is_program_text or key in _PROGRAM_TEXT
                )
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.renamed(item, field, is_program_text) for item in value]
        if value == self._old and (_NAME_LABEL.fullmatch(field) or (field == "subdomain" and self._renames_domain)):
            self.replaced.add(f"{field}: {value}")
            return self._new
        return self._host.sub(self._new_host, value) if isinstance(value, str) and is_program_text else value

    def _new_host(self, found: re.Match[str]) -> str:
        host = (found["variable"] or self._new) + (found["pod"] or "") + (f".{self._new}" if found["domain"] else "")
        if not found["variable"] or found["domain"]:
            self.replaced.add(found[0])
        return host
