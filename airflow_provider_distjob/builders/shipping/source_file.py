"""Reads the file of a function as the list of statements that ran when the file was loaded."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.modules import is_airflow_object

UNKNOWN = object()
"""The value of a variable that is unbound, or that belonged to a function which has returned."""


class UnshippableError(Exception):
    """Something cannot be sent to the job. The message gives the reason and the remedy."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Variable(NamedTuple):
    depth: int
    """0 for a global, 1 for a local of the outermost enclosing function, and so on."""
    name: str


@dataclass(eq=False)
class Statement:
    node: ast.stmt
    depth: int
    index: int
    """Its place in the order of execution."""
    repeats_from: int | None
    """If it ran several times, the index at which its loop or factory begins."""
    header_names: set[str] | None = None
    """Set for the header of a block or function around the shipped function, which binds these and cannot be sent."""

    @functools.cached_property
    def line(self) -> int:
        return syntax.first_line(self.node)

    @functools.cached_property
    def words(self) -> set[str]:
        return syntax.words([self.node])


class SourceFile:
    """The statements of the module and of the functions around one definition, with their variables' final values."""

    def __init__(self, target: Any, function: Any) -> None:
        """``target`` is the function or class to ship. ``function`` is the same, or a method of the class."""
        self.path = Path(function.__code__.co_filename)
        self.globals: dict[str, Any] = function.__globals__
        try:
            self.lines = [line.rstrip("\n") for line in inspect.findsource(function)[0]]
        except OSError:
            raise UnshippableError("its source file cannot be read. Define it in a .py file") from None
        self.tree = ast.parse("\n".join(self.lines))
        name = function.__code__.co_name if target is function else target.__name__
        nesting = syntax.find_definition(self.tree, name, function.__code__.co_firstlineno)
        if not nesting:
            raise UnshippableError("its file has changed since it was loaded. Run the task again")
        self.definition = nesting[-1]
        self.dropped_decorators: list[ast.expr] = []
        self.enclosing = [scope for scope in nesting[:-1] if isinstance(scope, syntax.Definition)]
        self._locals = [syntax.local_names(scope) for scope in self.enclosing]
        self._cells: dict[str, Any] = {}
        self._read_cells(target)
        self.statements: list[Statement] = []
        self._add_scope(self.tree.body, 0, None)
        self.target = next(statement for statement in self.statements if statement.node is self.definition)
        self.end = len(self.statements)

    @functools.cached_property
    def postpones_annotations(self) -> bool:
        imports = [node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        return "annotations" in syntax.words(imports)

    def variable(self, name: str, depth: int) -> Variable:
        """The variable that a name refers to in the scope at ``depth``."""
        while depth and name not in self._locals[depth - 1]:
            depth -= 1
        return Variable(depth, name)

    def value(self, variable: Variable) -> Any:
        if variable.depth and variable != self.variable(variable.name, len(self.enclosing)):
            return UNKNOWN
        return (self._cells if variable.depth else self.globals).get(variable.name, UNKNOWN)

    def module_of(self, node: ast.ImportFrom) -> str:
        relative = "." * node.level + (node.module or "")
        try:
            return importlib.util.resolve_name(relative, self.globals.get("__package__"))
        except ImportError:
            raise UnshippableError(f"it imports from {relative}, outside any package. Use the full name") from None

    def imports(self, node: syntax.Import) -> list[tuple[ast.alias, str]]:
        """Each part of an import, with the full name of what it imports. A ``*`` is spelt out."""
        if isinstance(node, ast.Import):
            return [(alias, alias.name) for alias in node.names]
        module, aliases = self.module_of(node), node.names
        if aliases[0].name == "*":
            members = getattr(sys.modules.get(module), "__dict__", {})
            public = members.get("__all__", [name for name in members if not name.startswith("_")])
            aliases = [ast.alias(name) for name in public]
        return [(alias, f"{module}.{alias.name}") for alias in aliases]

    def stands_alone(self, statement: Statement) -> bool:
        """Whether a statement is directly in the body of its module or function, and not in a block."""
        scope = self.enclosing[statement.depth - 1] if statement.depth else self.tree
        return statement.node in scope.body

    def describe(self, line: int) -> str:
        return f"line {line} of {self.path.name}"

    def _read_cells(self, value: Any) -> None:
        """A local of an enclosing function outlives it only in the closures of the functions that use it."""
        for member in vars(value).values() if inspect.isclass(value) else [value]:
            is_method = isinstance(member, staticmethod | classmethod)
            function = inspect.unwrap(member) if is_method or inspect.isfunction(member) else None
            if not inspect.isfunction(function) or not self._is_nested_here(function):
                continue
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if name not in self._cells:
                    with contextlib.suppress(ValueError):
                        self._cells[name] = cell.cell_contents
                        self._read_cells(cell.cell_contents)

    def _is_nested_here(self, function: Any) -> bool:
        """Whether a function's free variables are those of the enclosing functions, and not of some other call."""
        owners = [part.rpartition(".")[2] for part in function.__code__.co_qualname.split(".<locals>")[:-1]]
        return (
            function.__globals__ is self.globals and owners == [scope.name for scope in self.enclosing][: len(owners)]
        )

    def _add_scope(self, body: Sequence[ast.stmt], depth: int, repeats_from: int | None) -> None:
        """Add a scope's statements. The next enclosing function's body follows the first statement that calls it."""
        factory = self.enclosing[depth] if depth < len(self.enclosing) else None
        waiting = None
        for node, loop_start, header_names in self._flatten(body, repeats_from):
            can_call = header_names is None and not isinstance(node, syntax.Definition | ast.ClassDef)
            self.statements.append(Statement(node, depth, len(self.statements), loop_start, header_names))
            if waiting and can_call and waiting.name in syntax.names(node):
                self._add_factory(waiting, body, depth, repeats_from)
                waiting = None
            if node is factory:
                waiting = factory
        if waiting:
            self._add_factory(waiting, body, depth, repeats_from)

    def _add_factory(
        self, factory: syntax.Definition, scope: Sequence[ast.stmt], depth: int, repeats_from: int | None
    ) -> None:
        nodes = [node for statement in scope for node in ast.walk(statement)]
        calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == factory.name]
        loops = [node for node in nodes if isinstance(node, ast.For | ast.While | syntax.Comprehension)]
        index = len(self.statements)
        if repeats_from is None and (len(calls) > 1 or any(factory.name in syntax.names(loop) for loop in loops)):
            repeats_from = index
        self.statements.append(Statement(factory, depth + 1, index, repeats_from, {*syntax.parameters(factory)}))
        self._add_scope(factory.body, depth + 1, repeats_from)

    def _flatten(
        self, body: Sequence[ast.stmt], repeats_from: int | None
    ) -> Iterator[tuple[ast.stmt, int | None, set[str] | None]]:
        """Open the blocks that hold the definition, and those that only group tasks, such as ``with DAG(...)``."""
        for node in body:
            if isinstance(node, syntax.Definition | ast.ClassDef):
                yield node, repeats_from, None
                yield from ((method, repeats_from, names) for method, names in self._method_around(node))
            elif syntax.contains(node, self.definition) or self._groups_tasks(node):
                start = repeats_from
                if start is None and isinstance(node, ast.For | ast.While):
                    start = len(self.statements)
                header = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.withitem)]
                header += [case.pattern for case in getattr(node, "cases", ())]
                yield node, start, set().union(*map(syntax.bound_names, header))
                yield from self._flatten(self._branch_taken(node), start)
            elif not _runs_only_as_script(node):
                yield node, repeats_from, None

    def _method_around(self, node: ast.AST) -> Iterator[tuple[ast.stmt, set[str] | None]]:
        """In a class, the method that is the definition or encloses it. It is sent, or opened, without its class."""
        if isinstance(node, ast.ClassDef) and node is not self.definition:
            inner = [one for one in [*self.enclosing, self.definition] if syntax.contains(node, one)]
            if inner:
                yield inner[0], None if inner[0] is self.definition else set()

    def _groups_tasks(self, node: ast.stmt) -> bool:
        if not isinstance(node, ast.With):
            return False
        roots = [syntax.root_name(item.context_expr) or "" for item in node.items]
        return all(is_airflow_object(self.globals.get(root)) for root in roots)

    def _branch_taken(self, node: ast.stmt) -> list[ast.stmt]:
        body, otherwise, final = (getattr(node, part, []) for part in ("body", "orelse", "finalbody"))
        branches = [body, otherwise] if isinstance(node, ast.If) else [body + otherwise + final]
        branches += [clause.body + final for clause in [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]]
        holding = [branch for branch in branches if any(syntax.contains(inner, self.definition) for inner in branch)]
        taken: list[ast.stmt] = (holding or branches)[0]
        return taken


def _runs_only_as_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"
