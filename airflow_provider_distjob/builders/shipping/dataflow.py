"""Finds the statements that mutate a name's object, and tells whether its value depends on the machine."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.builders.shipping import syntax

# These give different results on an Airflow worker and in the job.
_MACHINE_MODULES = ("airflow_provider_distjob.runtime", "torch", "tensorflow", "jax", "horovod", "mpi4py", "platform")
_MACHINE_NAMES = {"environ", "getenv", "cpu_count", "gethostname"}


def mutating_statements(name: str, scope: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that mutate an object after its creation, directly or through a function in the same scope."""
    defined = {node.name: node for node in scope if isinstance(node, syntax.Definition | ast.ClassDef)}

    def mutates(helper: str | None, names: set[str], seen: frozenset[str | None] = frozenset()) -> bool:
        if helper not in defined or helper in seen:
            return False
        inner = [node for node in ast.walk(defined[helper]) if isinstance(node, ast.stmt)]
        return any(
            _mutated_name(step) in names
            or (isinstance(step, ast.Global) and names & {*step.names})
            or mutates(_called_name(step), names, seen | {helper})
            for step in inner
        )

    def is_mutation(statement: ast.stmt) -> bool:
        if isinstance(statement, syntax.Definition | ast.ClassDef):
            hooks = [syntax.root_name(decorator) for decorator in statement.decorator_list]
            bases = map(syntax.root_name, getattr(statement, "bases", ()))
            hooks += [base for base in bases if base in defined and "__init_subclass__" in ast.dump(defined[base])]
            return any(hook == name or mutates(hook, {name}) for hook in hooks)
        if _mutated_name(statement) == name:
            return True
        helper = _called_name(statement)
        if helper not in defined:
            return isinstance(statement, ast.For | ast.If) and any(
                map(is_mutation, [*statement.body, *statement.orelse])
            )
        parameters = {node.arg for node in ast.walk(defined[helper]) if isinstance(node, ast.arg)}
        return mutates(helper, {name, *(parameters if name in _names(statement) else ())})

    return [statement for statement in scope if is_mutation(statement)]


def depends_on_machine(name: str, statements: Sequence[ast.stmt], values: Mapping[str, Any]) -> bool:
    """Whether a name's value comes from the rank, the environment or the hardware, so that only the job can know it."""
    pending, seen = [name], {name}
    while pending:
        current = pending.pop()
        value = values.get(current)
        module = getattr(value, "__module__", None) or getattr(value, "__name__", "")
        if current in _MACHINE_NAMES or f"{module}.".startswith(tuple(f"{top}." for top in _MACHINE_MODULES)):
            return True
        for statement in statements:
            if current in syntax.bound_names(statement) and not isinstance(statement, syntax.Import):
                if any(isinstance(node, ast.Attribute) and node.attr in _MACHINE_NAMES for node in ast.walk(statement)):
                    return True
                pending += _names(statement) - seen
                seen |= _names(statement)
    return False


def _names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _called_name(statement: ast.stmt) -> str | None:
    """Return ``f`` for the statement ``f(...)``."""
    match statement:
        case ast.Expr(ast.Call(ast.Name(name))):
            return name
    return None


def _mutated_name(statement: ast.stmt) -> str | None:
    """Return ``x`` for ``x.add(1)``, ``x["a"] = 1``, ``x.a += 1`` and ``setattr(x, ...)``."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("setattr"), [target, *_])):
            return syntax.root_name(target)
        case ast.Expr(ast.Call(target)) | ast.Assign([target, *_]) | ast.AugAssign(target) | ast.AnnAssign(target):
            return None if isinstance(target, ast.Name) else syntax.root_name(target)
    return None
