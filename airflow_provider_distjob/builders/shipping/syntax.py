"""Helpers that inspect Python source with ``ast``."""

import ast
import symtable
from collections.abc import Iterator, Sequence

Definition = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom
FUTURE = "from __future__ import annotations"

_OWN_SCOPE = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def first_line(statement: ast.stmt) -> int:
    return min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])


def find_definition(node: ast.AST, name: str, line: int) -> list[Definition | ast.ClassDef]:
    """The function that starts at ``line``, or the class that spans it, preceded by its enclosing functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition) and child.name == name and line in (first_line(child), child.lineno):
            return [child]
        if isinstance(child, ast.ClassDef) and child.name == name and child.lineno <= line <= (child.end_lineno or 0):
            return [child]
        if found := find_definition(child, name, line):
            return [child, *found] if isinstance(child, Definition) else found
    return []


def statements(body: Sequence[ast.stmt], target: ast.stmt) -> Iterator[ast.stmt]:
    """The statements of a scope. Blocks that contain ``target``, such as ``with DAG(...)``, are flattened."""
    for statement in body:
        opens = not isinstance(statement, Definition | ast.ClassDef) and any(n is target for n in ast.walk(statement))
        if opens:
            inner = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.stmt)]
            yield from statements(inner, target)
        else:
            yield statement


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def bound_names(node: ast.AST) -> set[str]:
    """The names that a statement binds in its own scope."""
    if isinstance(node, Definition | ast.ClassDef):
        return {node.name}
    if isinstance(node, Import):
        return {imported_name(alias) for alias in node.names}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, _OWN_SCOPE):
        return set()
    return set().union(*map(bound_names, ast.iter_child_nodes(node)))


def root_name(node: ast.expr) -> str | None:
    """Return ``a`` for ``a.b(c)[d]``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def free_names(source: str) -> set[str]:
    """The names that source reads from the scopes around it, except in annotations."""
    names = set()
    tables = [symtable.symtable(f"{FUTURE}\n{source}", "<job>", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        names |= {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return names


def annotation_names(statement: ast.stmt) -> set[str]:
    annotations = [getattr(node, part, None) for node in ast.walk(statement) for part in ("annotation", "returns")]
    return {node.id for found in filter(None, annotations) for node in ast.walk(found) if isinstance(node, ast.Name)}


def source_lines(lines: Sequence[str], statement: ast.stmt) -> list[str]:
    """A statement's lines, moved to the left margin. The text inside a string of several lines stays as it is."""
    start, end = first_line(statement), statement.end_lineno or statement.lineno
    if lines[statement.lineno - 1][: statement.col_offset].strip() or (
        lines[end - 1].encode()[statement.end_col_offset :].lstrip().startswith(b";")
    ):
        return ast.unparse(statement).split("\n")
    inside_strings = {
        number
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    return [
        line if number in inside_strings else line[: statement.col_offset].lstrip() + line[statement.col_offset :]
        for number, line in enumerate(lines[start - 1 : end], start)
    ]


def loop_variables(tree: ast.AST, target: ast.stmt) -> set[str]:
    """The variables of the loops that ``target`` is inside."""
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return {name for loop in loops if any(node is target for node in ast.walk(loop)) for name in bound_names(loop)}
