"""Which other statements of a file bear on a name: those that change its object, and those that read the machine."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_provider_distjob.builders.shipping import syntax

# What these answer on Airflow's worker is not what they answer in the job.
_MACHINE_MODULES = ("airflow_provider_distjob.runtime", "torch", "tensorflow", "jax", "horovod", "mpi4py", "platform")
_MACHINE_WORDS = {"environ", "getenv", "cpu_count", "gethostname"}


def changers(name: str, scope: Sequence[ast.stmt]) -> list[ast.stmt]:
    """The statements that change an object after it is made, themselves or through a function of the same scope."""
    defined = {one.name: one for one in scope if isinstance(one, syntax.Definition | ast.ClassDef)}

    def changes(helper: str | None, names: set[str], seen: frozenset[str | None] = frozenset()) -> bool:
        if helper not in defined or helper in seen:
            return False
        inner = [node for node in ast.walk(defined[helper]) if isinstance(node, ast.stmt)]
        return any(
            _changed_name(one) in names
            or (isinstance(one, ast.Global) and names & {*one.names})
            or changes(_called_name(one), names, seen | {helper})
            for one in inner
        )

    def is_changer(statement: ast.stmt) -> bool:
        if isinstance(statement, syntax.Definition | ast.ClassDef):
            hooks = [syntax.root_name(decorator) for decorator in statement.decorator_list]
            bases = map(syntax.root_name, getattr(statement, "bases", ()))
            hooks += [base for base in bases if base in defined and "__init_subclass__" in ast.dump(defined[base])]
            return any(hook == name or changes(hook, {name}) for hook in hooks)
        if _changed_name(statement) == name:
            return True
        helper = _called_name(statement)
        if helper not in defined:
            return isinstance(statement, ast.For | ast.If) and any(
                map(is_changer, [*statement.body, *statement.orelse])
            )
        parameters = {node.arg for node in ast.walk(defined[helper]) if isinstance(node, ast.arg)}
        return changes(helper, {name, *(parameters if name in _names(statement) else ())})

    return [statement for statement in scope if is_changer(statement)]


def reads_the_machine(name: str, statements: Sequence[ast.stmt], values: Mapping[str, Any]) -> bool:
    """Whether a name's value comes from the rank, the environment or the hardware, so that only the job can know it."""
    pending, seen = [name], {name}
    while pending:
        current = pending.pop()
        value = values.get(current)
        module = getattr(value, "__module__", None) or getattr(value, "__name__", "")
        if current in _MACHINE_WORDS or f"{module}.".startswith(tuple(f"{one}." for one in _MACHINE_MODULES)):
            return True
        for statement in statements:
            if current in syntax.bound_names(statement) and not isinstance(statement, syntax.Import):
                if any(isinstance(node, ast.Attribute) and node.attr in _MACHINE_WORDS for node in ast.walk(statement)):
                    return True
                pending += _names(statement) - seen
                seen |= _names(statement)
    return False


def _names(node: ast.AST) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name)}


def _called_name(statement: ast.stmt) -> str | None:
    """``f``, for the statement ``f(...)``."""
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    function = statement.value.func if is_call else None  # type: ignore[attr-defined]
    return function.id if isinstance(function, ast.Name) else None


def _changed_name(statement: ast.stmt) -> str | None:
    """``x``, for ``x.add(1)``, ``x["a"] = 1``, ``x.a += 1`` and ``setattr(x, ...)``."""
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        call = statement.value
        if _called_name(statement) == "setattr" and call.args:
            return syntax.root_name(call.args[0])
        target = call.func
    elif isinstance(statement, ast.Assign):
        target = statement.targets[0]
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        target = statement.target
    else:
        return None
    return None if isinstance(target, ast.Name) else syntax.root_name(target)
