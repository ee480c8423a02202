"""Prepares the definition that is shipped: the function as it was before Airflow made a task of it."""

import ast
import inspect
from typing import Any

from airflow_provider_distjob.builders.shipping import literals, syntax
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, builds_on_airflow, is_airflow_object
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, UnshippableError


def drop_task_decorators(file: SourceFile, rules: ModuleRules, *, is_wrapped: bool, keeps_own: bool) -> list[ast.expr]:
    """Keep only the decorators, such as ``torch.no_grad()``, that got the function before Airflow did.

    Returns the decorators that were dropped although they may have nothing to do with Airflow.

    :param keeps_own: whether to keep the file's own decorators that returned the function unchanged.
    """
    kept: list[ast.expr] = []
    doubtful, is_task = [], False
    for decorator in reversed(file.definition.decorator_list):
        name = syntax.root_name(decorator) or ""
        root = file.value(file.variable(name, file.target.depth))
        module = str(root.__name__ if inspect.ismodule(root) else getattr(root, "__module__", ""))
        is_marker = module.startswith("airflow_provider_distjob")
        is_task |= is_airflow_object(root) and not is_marker
        if not (is_task or is_marker or is_wrapped):
            # The task got the bare function, so this decorator either returned that, or made the task.
            imports = _imports_behind(file, decorator)
            is_task = any(builds_on_airflow(one) or rules.why_not_importable(one) for one in imports)
            if not is_task and not (keeps_own and module == file.globals.get("__name__")):
                doubtful.append(decorator)
        if is_task or is_marker or decorator in doubtful:
            file.dropped_decorators.append(decorator)
            for number in range(decorator.lineno, (decorator.end_lineno or 0) + 1):
                file.lines[number - 1] = ""
        else:
            kept.insert(0, decorator)
    file.definition.decorator_list = kept
    return doubtful


def _imports_behind(file: SourceFile, expression: ast.expr) -> set[str]:
    """What an expression imports, directly or through the file's definitions."""
    pending, seen, found = syntax.names(expression), set(), set()
    while pending:
        seen.add(name := pending.pop())
        for statement in file.statements:
            if (
                statement is file.target
                or statement.header_names is not None
                or name not in syntax.bound_names(statement.node)
            ):
                continue
            pending |= syntax.names(statement.node) - seen
            for node in ast.walk(statement.node):
                parts = file.imports(node) if isinstance(node, syntax.Import) else []
                found |= {
                    full for alias, full in parts if node is not statement.node or syntax.imported_name(alias) == name
                }
    return found


def pin_defaults(file: SourceFile, function: Any) -> dict[ast.expr, str]:
    """Replace defaults that use a loop variable, as in ``for rate in rates: def train(rate=rate)``, by their values."""
    if not isinstance(file.definition, syntax.Definition):
        return {}
    arguments = file.definition.args
    replacements: dict[ast.expr, str] = {}
    loop_variables = syntax.loop_variables(file.tree, file.definition)
    # A factory's locals are gone by now, unless a function has closed over them.
    factory_variables = {name for scope in file.enclosing for name in syntax.parameters(scope)}
    nodes = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for node, value in zip(nodes, values, strict=False):
        if syntax.names(node) & (loop_variables | factory_variables):
            if literals.is_plain(value):
                pinned = ast.copy_location(ast.Constant(None), node)
                replacements[pinned] = literals.LiteralWriter().write(value)
                arguments.defaults = [pinned if one is node else one for one in arguments.defaults]
                arguments.kw_defaults = [pinned if one is node else one for one in arguments.kw_defaults]
            elif syntax.names(node) & loop_variables:
                reason = f"its default {ast.unparse(node)} changes in a loop. Pass it as an argument"
                raise UnshippableError(reason, node.lineno)
    return replacements
