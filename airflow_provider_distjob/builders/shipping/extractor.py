"""Builds a module from one function and what it uses. Line numbers are kept, so that tracebacks match the DAG file."""

import ast
import builtins
import contextlib
import datetime
import functools
import importlib.util
import inspect
import math
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from airflow_provider_distjob.builders.shipping import dataflow, syntax
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, is_airflow_only
from airflow_provider_distjob.exceptions import InvalidJobError

_UNKNOWN = object()


def extract_function(
    function: Callable[..., Any], rules: ModuleRules, field: str = "python_callable"
) -> tuple[str, str, str]:
    """Return the function's name, the source of the new module, and the file that the function came from."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or inner.__name__ == "<lambda>" or inspect.isgeneratorfunction(inner):
        raise InvalidJobError(
            f"{field} is {function!r}, but must be a plain function written with def: "
            "not a lambda, a partial, a method, an object or a generator."
        )
    extractor = _Extractor(inner, inner, rules, keep_decorators=inner is not function)
    return inner.__code__.co_name, extractor.module_source(), inner.__code__.co_filename


def extract_class(cls: type, rules: ModuleRules) -> tuple[str, str, str]:
    """Like ``extract_function``. The class's source is found through a method, since only functions record it."""
    members = (inspect.unwrap(member) for member in vars(cls).values() if callable(member))
    functions = filter(inspect.isfunction, members)
    methods = [function for function in functions if function.__code__.co_qualname.startswith(cls.__qualname__)]
    if not methods:
        raise InvalidJobError(f"actor is the class {cls.__name__}, which has no method of its own. Write one in it.")
    extractor = _Extractor(cls, methods[0], rules, keep_decorators=True)
    return cls.__name__, extractor.module_source(), methods[0].__code__.co_filename


class _Extractor:
    def __init__(self, target: Any, function: Any, rules: ModuleRules, *, keep_decorators: bool) -> None:
        """``target`` is the function or class to extract. ``function`` is the same, or a method of the class."""
        self._function = function
        self._name: str = function.__code__.co_name if target is function else target.__name__
        self._rules = rules
        self._keep_decorators = keep_decorators
        try:
            self._lines = [line.rstrip("\n") for line in inspect.findsource(function)[0]]
        except OSError:
            raise self._error("its source file cannot be read. Define it in a .py file") from None
        tree = ast.parse("\n".join(self._lines))
        nesting = syntax.find_definition(tree, self._name, function.__code__.co_firstlineno)
        if not nesting:
            raise self._error("its file has changed since it was loaded. Run the task again")
        self._enclosing = [scope for scope in nesting[:-1] if isinstance(scope, syntax.Definition)]
        self._definition = nesting[-1]
        bodies = [tree.body, *(scope.body for scope in self._enclosing)]
        self._scopes = [list(syntax.statements(body, self._definition)) for body in bodies]
        self._closure = dict(_closure_of(target))
        if isinstance(self._definition, syntax.Definition):
            self._pin_defaults(self._definition, syntax.loop_variables(tree, self._definition))
        self._scope_of: dict[str, int] = {}
        self._constants: dict[str, str] = {}
        self._fragments: dict[tuple[int, int, str], list[str]] = {}

    def module_source(self) -> str:
        self._scope_of[self._name] = len(self._enclosing)
        self._include(self._definition, len(self._enclosing), self._name)
        out = ["; ".join([syntax.FUTURE, *self._constants.values()])]
        for (line, _, _), fragment in sorted(self._fragments.items()):
            out += [""] * (line - 1 - len(out)) + fragment
        return "\n".join(out) + "\n"

    def _include(self, statement: ast.stmt, depth: int, name: str) -> None:
        """Ship a statement that ``name`` needs, and whatever that statement needs in turn."""
        is_import = isinstance(statement, syntax.Import)
        position = (syntax.first_line(statement), statement.col_offset, name if is_import else "")
        if position in self._fragments:
            return
        if isinstance(statement, syntax.Import):
            statement = self._import_of(statement, name)
            lines = [ast.unparse(statement)]
        else:
            lines = syntax.source_lines(self._lines, statement)
        if statement is self._definition:
            self._drop_airflow_decorators(lines)
        self._check_imports(statement, name)
        try:
            used = syntax.free_names("\n".join(lines))
        except SyntaxError as error:
            raise self._error(f"{name} does not stand on its own ({error.msg}). Pass values as arguments") from None
        self._fragments[position] = lines
        for other in sorted(used):
            self._include_name(other, depth)
        if statement is not self._definition:
            # Dataclasses and TorchScript read annotations, so the names in them are shipped if possible.
            for other in sorted(syntax.annotation_names(statement) - used):
                self._attempt(functools.partial(self._include_name, other, depth))

    def _include_name(self, name: str, depth: int) -> None:
        while depth and not self._is_local(name, depth):
            depth -= 1
        if name == "__name__":  # The shipped module needs its own name, by which pickle finds its classes.
            return
        if name in self._scope_of:
            if self._scope_of[name] != depth:
                raise self._error(f"it uses two different things that are both named {name}. Rename one")
            return
        self._scope_of[name] = depth
        value = (self._closure if depth else self._function.__globals__).get(name, _UNKNOWN)
        if depth:
            self._closure = {**dict(_closure_of(value)), **self._closure}
        bindings = [statement for statement in self._scopes[depth] if name in syntax.bound_names(statement)]
        imported = any(isinstance(statement, syntax.Import) for statement in bindings)

        if not imported and (literal := _literal(value)) is not None:
            statements = [statement for scope in self._scopes[: depth + 1] for statement in scope]
            values = {**self._function.__globals__, **self._closure}
            is_per_machine = dataflow.depends_on_machine(name, statements, values)
            if not (bindings and is_per_machine and self._attempt(lambda: self._include_all(bindings, depth, name))):
                self._constants[name] = f"{name} = {literal}"
        elif not imported and is_airflow_only(type(value).__module__):
            kind = type(value).__name__
            raise self._error(f"it uses {name}, which is Airflow's {kind}. Pass its value as an argument")
        elif bindings:
            self._include_all(bindings, depth, name)
        elif depth or value is not _UNKNOWN:
            self._include(self._star_import_of(name, value), 0, name)
        elif not hasattr(builtins, name):
            raise self._error(f"it uses {name}, which is not defined. Import or define it")

    def _include_all(self, bindings: list[ast.stmt], depth: int, name: str) -> None:
        imported = any(isinstance(statement, syntax.Import) for statement in bindings)
        mutations = [] if imported else dataflow.mutating_statements(name, self._scopes[depth])
        # Skip statements that call the enclosing functions, which build the DAG and may touch the same objects.
        dag_builders = {scope.name for scope in self._enclosing}
        for statement in bindings:
            self._include(statement, depth, name)
        for statement in mutations:
            if not any(getattr(node, "id", getattr(node, "name", "")) in dag_builders for node in ast.walk(statement)):
                self._include(statement, depth, name)

    def _attempt(self, step: Callable[[], None]) -> bool:
        before = dict(self._scope_of), dict(self._constants), dict(self._fragments)
        try:
            step()
        except InvalidJobError:
            self._scope_of, self._constants, self._fragments = before
            return False
        return True

    def _pin_defaults(self, definition: syntax.Definition, loop_variables: set[str]) -> None:
        """Replace defaults that use a loop variable, as in ``for rate in rates: def train(rate=rate)``, by value."""
        arguments, function = definition.args, self._function
        keyword_defaults = [default for default in arguments.kw_defaults if default]
        values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for node, value in reversed(list(zip([*arguments.defaults, *keyword_defaults], values, strict=False))):
            if any(isinstance(child, ast.Name) and child.id in loop_variables for child in ast.walk(node)):
                literal = _literal(value)
                if literal is None or node.lineno != node.end_lineno:
                    raise self._error(f"its default {ast.unparse(node)} changes in a loop. Pass it as an argument")
                line = self._lines[node.lineno - 1].encode()
                pinned = line[: node.col_offset] + literal.encode() + line[node.end_col_offset :]
                self._lines[node.lineno - 1] = pinned.decode()

    def _is_local(self, name: str, depth: int) -> bool:
        scope = self._enclosing[depth - 1]
        parameters = {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
        return name in parameters or any(name in syntax.bound_names(statement) for statement in scope.body)

    def _import_of(self, statement: syntax.Import, name: str) -> ast.stmt:
        """The part of an import that binds ``name``."""
        aliases = [alias for alias in statement.names if syntax.imported_name(alias) == name] or [ast.alias(name)]
        if isinstance(statement, ast.Import):
            return ast.Import(aliases)
        return ast.ImportFrom(self._module_of(statement), aliases, 0)

    def _module_of(self, statement: ast.ImportFrom) -> str:
        relative = "." * statement.level + (statement.module or "")
        try:
            return importlib.util.resolve_name(relative, self._function.__globals__.get("__package__"))
        except ImportError:
            raise self._error(f"it imports from {relative}, outside any package. Use the full name") from None

    def _star_import_of(self, name: str, value: Any) -> ast.stmt:
        for statement in reversed(self._scopes[0]):
            if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
                module = sys.modules.get(self._module_of(statement))
                if getattr(module, name, None) is value:
                    return statement
        kind = "" if value is _UNKNOWN else f" (of type {type(value).__name__})"
        raise self._error(f"it uses {name}{kind}, which has no source to ship. Build it inside the function")

    def _check_imports(self, statement: ast.stmt, name: str) -> None:
        for node in ast.walk(statement):
            if isinstance(node, syntax.Import):
                prefix = f"{self._module_of(node)}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    if reason := self._rules.why_not_importable(prefix + alias.name):
                        raise self._error(reason if name == self._name else f"it uses {name}; {reason}")

    def _drop_airflow_decorators(self, lines: list[str]) -> None:
        """Keep only the decorators, such as ``torch.no_grad()``, that wrapped the function before Airflow got it."""
        start = syntax.first_line(self._definition)
        drop_rest = not self._keep_decorators
        for decorator in reversed(self._definition.decorator_list):
            root = self._function.__globals__.get(syntax.root_name(decorator) or "")
            module = root.__name__ if inspect.ismodule(root) else getattr(root, "__module__", "")
            is_marker = module.startswith("airflow_provider_distjob")
            if is_airflow_only(module) and not is_marker:
                drop_rest = True
            if drop_rest or is_marker:
                for number in range(decorator.lineno, (decorator.end_lineno or 0) + 1):
                    lines[number - start] = ""

    def _error(self, reason: str) -> InvalidJobError:
        return InvalidJobError(f"{self._name} cannot be sent to the job: {reason}.")


def _closure_of(value: Any) -> Iterator[tuple[str, Any]]:
    for function in vars(value).values() if inspect.isclass(value) else [value]:
        if inspect.isfunction(function):
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    yield name, cell.cell_contents


def _literal(value: Any, depth: int = 0) -> str | None:
    """Source text for plain data, else None. Data is shipped by value, since computing it may need Airflow."""
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes, range):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if kind is pathlib.PosixPath:
        return f"__import__('pathlib').Path({str(value)!r})"
    if kind in (datetime.date, datetime.timedelta):
        return f"__import__('datetime').{repr(value).removeprefix('datetime.')}"
    if kind not in (list, tuple, set, frozenset, dict) or depth > 50:
        return None
    items = [_literal(item, depth + 1) for item in (value.items() if kind is dict else value)]
    if None in items:
        return None
    joined = "".join(f"{item}, " for item in items)
    if kind is tuple:
        return f"({joined})"
    return f"[{joined}]" if kind is list else f"{kind.__name__}([{joined}])"
