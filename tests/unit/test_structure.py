"""Rules for the source that keep it easy to follow, and that ruff and import-linter cannot check."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import airflow_provider_distjob
from airflow_provider_distjob.lifecycle.progress import Progress

PACKAGE = Path(airflow_provider_distjob.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
NODES = [(name, node) for name, text in SOURCES.items() for node in ast.walk(ast.parse(text))]


def test_no_class_name_is_used_twice():
    counts = collections.Counter(node.name for _, node in NODES if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_modules_import_each_other_even_inside_a_function_or_for_typing():
    imports = collections.defaultdict(set)
    for name, node in NODES:
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{PACKAGE.name}."):
            module = node.module.partition(".")[2].replace(".", "/")
            imports[name] |= {f"{module}.py", *(f"{module}/{one.name}.py" for one in node.names)} & SOURCES.keys()
    assert "runtime/agent/node.py" in graphlib.TopologicalSorter(imports).static_order()


def test_no_backend_knows_a_framework_by_name():
    pattern = re.compile(r"\bFramework\.|\.framework (is|in|not|==|!=)\b|frameworks(\.| import )(?!api|layout|roles)\w")
    assert [name for name, text in SOURCES.items() if name.startswith("backends/") and pattern.search(text)] == []


def test_only_progress_changes_its_own_fields():
    field = rf"progress\.({'|'.join(Progress.model_fields)})\b"
    change = re.compile(rf"{field}(\[.*\])?(, [\w.]+)* [|+-]?= |{field}\.(add|append|discard|pop|update|clear)\(")
    assert [name for name, text in SOURCES.items() if change.search(text)] == []


def test_the_files_that_the_contributors_pages_name_exist():
    docs = Path(__file__).parents[2] / "docs"
    text = (docs / "architecture.md").read_text() + (docs / "extending.md").read_text()
    named = set(re.findall(r"`(?!tests/)([a-z_/]+\.py)`", text))
    assert len(named) > 20
    assert [one for one in named if not any(f"/{name}".endswith(f"/{one}") for name in SOURCES)] == []
