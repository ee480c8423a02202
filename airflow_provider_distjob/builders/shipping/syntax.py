"""Helpers that inspect Python source with ``ast``."""

import ast
import symtable
from collections.abc import Iterable, Iterator, Mapping, Sequence

Definition = ast.FunctionDef | ast.AsyncFunctionDef
Import = ast.Import | ast.ImportFrom
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
FUTURE = "from __future__ import annotations"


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


def contains(node: ast.AST, target: ast.AST) -> bool:
    return any(child is target for child in ast.walk(node))


def is_compound(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") or isinstance(statement, ast.Match)


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like ``ast.walk``, but it does not enter functions and classes."""
    yield node
    if not isinstance(node, Definition | ast.ClassDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


def imported_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def bound_names(node: ast.AST) -> set[str]:
    """The names that a statement binds or deletes in its own scope."""
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return {name}
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return {imported_name(alias) for alias in aliases}
        case ast.Name(name, ast.Store() | ast.Del()):
            return {name}
        case ast.Lambda():
            return set()
        case ast.comprehension(ifs=conditions):
            return set().union(*map(bound_names, conditions))
    inner: set[str] = set().union(*map(bound_names, ast.iter_child_nodes(node)))
    return inner | {captured} if (captured := captured_name(node)) else inner


def captured_name(node: ast.AST) -> str | None:
    """The name that an ``except`` clause or a ``case`` pattern binds."""
    match node:
        case ast.ExceptHandler(name=name) | ast.MatchAs(name=name) | ast.MatchStar(name) | ast.MatchMapping(rest=name):
            return name
    return None


def parameters(function: Definition | ast.Lambda) -> list[str]:
    arguments = function.args
    every = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg]
    return [argument.arg for argument in every if argument]


def declared(body: Sequence[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for part in body for node in walk_scope(part) if isinstance(node, kind) for name in node.names}


def local_names(function: Definition | ast.Lambda) -> set[str]:
    body: Sequence[ast.AST] = [function.body] if isinstance(function, ast.Lambda) else function.body
    bound = {*parameters(function)}.union(*map(bound_names, body))
    return bound - declared(body, ast.Global) - declared(body, ast.Nonlocal)


def root_name(node: ast.expr) -> str | None:
    """Return ``a`` for ``a.b(c)[d]``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def assigns_to(statement: ast.stmt, name: str) -> bool:
    """Whether a statement itself binds a name, or assigns to an attribute or item of it."""
    parts = [node for node in walk_scope(statement) if isinstance(node, ast.Attribute | ast.Subscript)]
    return name in bound_names(statement) | {root_name(part) for part in parts if not isinstance(part.ctx, ast.Load)}


def names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def words(nodes: Iterable[ast.AST]) -> set[str]:
    """Every name, attribute and string in some code."""
    found = set()
    for node in (child for parent in nodes for child in ast.walk(parent)):
        match node:
            case ast.Name(word) | ast.Attribute(attr=word) | ast.Constant(str(word)):
                found.add(word)
            case ast.alias(word) | ast.ImportFrom(str(word)):
                found.update(word.split("."))
    return found


def deferred_names(statement: ast.stmt) -> dict[str, bool]:
    """The outer names that a statement's functions use when they are called, and whether each is declared global."""
    found: dict[str, bool] = {}
    tables = [(symtable.symtable(f"{FUTURE}\n{ast.unparse(statement)}", "<job>", "exec"), False)]
    while tables:
        table, is_deferred = tables.pop()
        is_deferred |= table.get_type() == "function" and table.get_name() not in ("listcomp", "setcomp", "dictcomp")
        tables += [(child, is_deferred) for child in table.get_children()]
        for symbol in table.get_symbols() if is_deferred else ():
            if symbol.is_declared_global() or (symbol.is_global() and symbol.is_referenced()):
                found[symbol.get_name()] = found.get(symbol.get_name(), False) or symbol.is_declared_global()
    return found


def source_lines(lines: Sequence[str], statement: ast.stmt, replacements: Mapping[ast.expr, str]) -> list[str]:
    """A statement's lines, moved to the left margin, with some expressions replaced.

    The number of lines and the text inside a string of several lines stay as they are.
    """
    start, margin = first_line(statement), statement.col_offset
    own = [line.encode() for line in lines[start - 1 : statement.end_lineno]]
    own[-1] = own[-1][: statement.end_col_offset]
    inner = [node for node in ast.walk(statement) if isinstance(node, ast.expr) and node in replacements]
    for node in sorted(inner, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - start, (node.end_lineno or node.lineno) - start
        text = replacements[node] if first == last else "(" + replacements[node] + "\n" * (last - first) + ")"
        own[first : last + 1] = (
            own[first][: node.col_offset] + text.encode() + own[last][node.end_col_offset :]
        ).split(b"\n")
    inside_strings = {
        number
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant | ast.JoinedStr)
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    rest = [
        line if number in inside_strings else line[:margin].lstrip() + line[margin:]
        for number, line in enumerate(own[1:], start + 1)
    ]
    return [line.decode() for line in [own[0][margin:], *rest]]


def loop_variables(tree: ast.AST, target: ast.stmt) -> set[str]:
    """The variables of the loops that ``target`` is inside."""
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
    return {name for loop in loops if contains(loop, target) for name in bound_names(loop)}
