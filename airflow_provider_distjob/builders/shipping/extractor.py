"""Builds a module from one function or class and what it uses."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from airflow_provider_distjob.builders.shipping import hazards, syntax
from airflow_provider_distjob.builders.shipping.assembly import Assembler
from airflow_provider_distjob.builders.shipping.definition import drop_task_decorators, pin_defaults
from airflow_provider_distjob.builders.shipping.modules import ModuleRules
from airflow_provider_distjob.builders.shipping.on_demand import on_demand_statements
from airflow_provider_distjob.builders.shipping.program import Program
from airflow_provider_distjob.builders.shipping.selection import Need, Selection
from airflow_provider_distjob.builders.shipping.settings import add_settings
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, UnshippableError, Variable
from airflow_provider_distjob.exceptions import InvalidJobError

# The ranks find each other, their GPUs and the shipped code by these, so the DAG file's values must not replace them.
_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("TF_CONFIG", "CUDA_VISIBLE_DEVICES", "PYTHONPATH"),
)
_READS_ANNOTATIONS = {"__annotations__", "get_annotations", "get_type_hints", "signature", "getfullargspec"}
_DIFFERS_EACH_TIME = ("now", "utcnow", "today", "time", "time_ns", "uuid1", "uuid4", "mkdtemp", "token_hex")


class Extract(NamedTuple):
    name: str
    """What to call in the module."""
    source: str
    file: str
    warnings: list[str]


def extract_function(
    function: Callable[..., Any], rules: ModuleRules, envs: Collection[str], field: str = "python_callable"
) -> Extract:
    """``envs`` names the environment variables that the task gives its job."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner) or inner.__name__ == "<lambda>" or inspect.isgeneratorfunction(inner):
        raise InvalidJobError(
            f"{field} is {function!r}, but must be a plain function written with def: "
            "not a lambda, a partial, a method, an object or a generator."
        )
    return _extract(function, inner, inner, rules, envs)


def extract_class(cls: type, rules: ModuleRules, envs: Collection[str]) -> Extract:
    """Like ``extract_function``. The class's source is found through a method, since only functions record it."""
    members = (inspect.unwrap(member) for member in vars(cls).values() if callable(member))
    functions = filter(inspect.isfunction, members)
    methods = [function for function in functions if function.__code__.co_qualname.startswith(cls.__qualname__)]
    if not methods:
        raise InvalidJobError(f"actor is the class {cls.__name__}, which has no method of its own. Write one in it.")
    return _extract(cls, cls, methods[0], rules, envs)


def _extract(given: Any, target: Any, function: Any, rules: ModuleRules, envs: Collection[str]) -> Extract:
    """``given`` is what the task got, ``target`` is that without its wrappers, and ``function`` is it or a method."""
    name, path = function.__code__.co_name if target is function else target.__name__, function.__code__.co_filename

    def build(*, keeps_own_decorators: bool) -> Extract:
        file = SourceFile(target, function)
        is_wrapped = given is not target or inspect.isclass(target)
        doubtful = drop_task_decorators(file, rules, is_wrapped=is_wrapped, keeps_own=keeps_own_decorators)
        replacements = pin_defaults(file, function)
        selection = Selection(Program(file, [*_RANK_VARIABLES, *envs]), rules)
        for decorator in doubtful:
            selection.warn(file.target, f"has the decorator {ast.unparse(decorator)}, which is not applied in the job")
        selection.add_statement(file.target, Need.REQUIRED)
        selection.add_variable(file.variable(name, file.target.depth), file.target.index + 1, Need.REQUIRED)
        entry = name if given is target else _add_wrapper(selection, given, name)
        if file.definition.decorator_list or selection.words() & _READS_ANNOTATIONS:
            selection.add_annotations(file.target, Need.REQUIRED)
        add_settings(selection, rules)
        _warn_of_differences(selection)
        first, last = on_demand_statements(selection, replacements)
        source = Assembler(selection, replacements).module(first, last)
        return Extract(entry, source, path, [f"{name}: {warning}." for warning in selection.warnings])

    # The function can run without a decorator that returned it unchanged, so that is no reason to refuse it.
    with contextlib.suppress(UnshippableError):
        return build(keeps_own_decorators=True)
    try:
        return build(keeps_own_decorators=False)
    except UnshippableError as error:
        place = f" (line {error.line} of {path})" if error.line else ""
        raise InvalidJobError(f"{name} cannot be sent to the job{place}: {error}.") from None


def _add_wrapper(selection: Selection, wrapper: Any, name: str) -> str:
    """Send a wrapper that was put around the function by a call, and not as a decorator. Returns the name to call."""
    file = selection.program.file
    holders = [Variable(0, key) for key, value in file.globals.items() if value is wrapper]
    for variable in holders:
        if not selection.attempt(selection.add_object, variable, file.end, Need.REQUIRED):
            return variable.name
    if not file.definition.decorator_list:
        selection.warn(file.target, "defines it without the wrapper that the task got. Apply that as a decorator")
    return name


def _warn_of_differences(selection: Selection) -> None:
    """Name the statements that run again in the job and cannot give the same result there."""
    for statement, need in selection.statements.items():
        calls = selection.program.effects[statement].library_calls
        if changing := sorted(call for call in calls if call.rpartition(".")[2] in _DIFFERS_EACH_TIME):
            selection.warn(
                statement,
                f"runs again on each rank, where {changing[0]} gives another value. If the ranks must agree, pass "
                "the value as an argument",
            )
        if external := hazards.external_calls(selection.program.effects[statement]):
            selection.warn(
                statement,
                f"is needed by the function, so every rank calls {', '.join(external)}. If that should happen once, "
                "move it to a statement of its own or to another task",
            )
        if need is Need.OPTIONAL and ("builtins.open" in calls or "read_text" in statement.words):
            selection.warn(statement, "reads a file that the job may not have, and is then skipped there")
        if need is Need.REQUIRED and "__file__" in syntax.names(statement.node):
            selection.warn(
                statement,
                "uses __file__, which is a path on the Airflow worker. For a job on another machine, send the files "
                "with code and open them by a relative path",
            )
