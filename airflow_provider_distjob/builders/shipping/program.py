"""Answers which statements of a file give a variable its value."""

import ast
import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from airflow_provider_distjob.builders.shipping import hazards, syntax
from airflow_provider_distjob.builders.shipping.effects import Mutation
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, Statement, Variable
from airflow_provider_distjob.builders.shipping.tracing import trace

_RUNTIME = "airflow_provider_distjob.runtime"
# These give different results on an Airflow worker and in the job.
_MACHINE_MODULES = (_RUNTIME, "torch", "tensorflow", "jax", "horovod", "mpi4py", "platform")
_ENVIRONMENT_NAMES = {"environ", "getenv"}
_HARDWARE_NAMES = {"cpu_count", "gethostname", "sched_getaffinity"}
_RANK_CALLS = {f"{_RUNTIME}.{name}" for name in ("rank", "local_rank", "world_size", "is_master")}
_PURE_MODULES = {
    *("builtins", "bisect", "collections", "copy", "dataclasses", "functools", "heapq", "itertools", "math"),
    *("enum", "operator", "re", "string", "types", "typing"),
}


class Program:
    def __init__(self, file: SourceFile, job_variables: Collection[str]) -> None:
        """``job_variables`` are the environment variables that the job sets for itself."""
        self.file = file
        self.job_variables = frozenset(job_variables)
        self.effects = trace(file)
        self._involving: dict[Variable, list[Statement]] = {}
        for statement, effects in self.effects.items():
            for variable in effects.binds | effects.mutates.keys():
                self._involving.setdefault(variable, []).append(statement)

    def history(self, variable: Variable, at: int) -> list[Statement]:
        """The statements that make the object which a variable has at index ``at``, and those that change it.

        That includes later changes, because whatever reads the variable may keep the object.
        """
        found: list[Statement] = []
        for statement in self._involving.get(variable, ()):
            effects = self.effects[statement]
            if variable in effects.replaces and variable not in effects.reads:
                if statement.index >= at:
                    break
                found = []
            is_binding = variable in effects.binds and statement.index < at
            if is_binding or (found and self.mutation(statement, variable) > Mutation.PASSED):
                found.append(statement)
        return found

    def writers(self, variable: Variable) -> list[Statement]:
        return [one for one in self._involving.get(variable, ()) if self.effects[one].writes(variable)]

    def binders(self, variable: Variable) -> list[Statement]:
        return [one for one in self._involving.get(variable, ()) if variable in self.effects[one].binds]

    def mutation(self, statement: Statement, variable: Variable) -> Mutation:
        """How sure it is that a statement changes a variable's object, given what kind of object that is."""
        evidence, value = self.effects[statement].mutation_of(variable), self.file.value(variable)
        if evidence in (Mutation.NONE, Mutation.CERTAIN):
            return evidence
        if _is_used_up_by_reading(value):
            return Mutation.LIKELY
        if inspect.isroutine(value) or inspect.isclass(value):
            return Mutation.POSSIBLE if evidence is Mutation.LIKELY else Mutation.NONE
        return evidence

    def is_imported(self, variable: Variable) -> bool:
        binders = [one for one in self.history(variable, self.file.end) if variable in self.effects[one].binds]
        nodes = [node for statement in binders for node in syntax.walk_scope(statement.node)]
        return any(
            isinstance(node, syntax.Import) and {variable.name, "*"} & syntax.bound_names(node) for node in nodes
        )

    def only_fills_a_cache(self, statement: Statement, variable: Variable) -> bool:
        """Whether a statement seems to change a variable in passing, through a getter that the job calls as well."""
        node, effects = statement.node, self.effects[statement]
        is_command = isinstance(node, ast.Expr) and not effects.calls_airflow
        if is_command or isinstance(node, syntax.Definition | ast.ClassDef) or syntax.assigns_to(node, variable.name):
            return False
        getters = effects.calls & self._functions_of_the_job
        return any(variable.name in syntax.names(one) or "self" in syntax.names(one) for one in getters)

    @functools.cached_property
    def _functions_of_the_job(self) -> set[ast.AST]:
        nodes = (node for statement in self._named_by_the_job for node in ast.walk(statement.node))
        return {node for node in nodes if isinstance(node, syntax.Definition)}

    @functools.cached_property
    def words_of_the_job(self) -> set[str]:
        """The names, attributes and strings in the shipped function and in what it names."""
        return {word for statement in self._named_by_the_job for word in statement.words}

    @functools.cached_property
    def _named_by_the_job(self) -> set[Statement]:
        """The statements that define what the shipped function names, directly or through others."""
        pending, seen = [self.file.target], {self.file.target}
        while pending:
            statement = pending.pop()
            for name in syntax.names(statement.node):
                binders = self.binders(self.file.variable(name, statement.depth))
                found = {one for one in binders if name in syntax.bound_names(one.node) and one.header_names is None}
                pending += found - seen
                seen |= found
        return seen

    def why_not_unasked(self, statement: Statement) -> str | None:
        """Say why a statement may be sent only to a function that needs it. None if there is no known reason."""
        if calls := hazards.external_calls(self.effects[statement]):
            return f"it would call {', '.join(calls)} on every rank. If the function relies on it, move it there"

        def is_text(name: str) -> bool:
            return isinstance(self.file.value(self.file.variable(name, statement.depth)), str | bytes)

        labels = hazards.secret_labels(statement.node, is_text) - self.words_of_the_job
        if labels and statement not in self._named_by_the_job:
            return f"it may hold a secret ({', '.join(sorted(labels))}). Pass that in envs or secret_envs"
        return None

    def is_pure(self, statement: Statement) -> bool:
        """Whether a statement gives the same result wherever it runs."""
        calls = self.effects[statement].library_calls - {"logging.getLogger"}
        return "builtins.open" not in calls and all(call.partition(".")[0] in _PURE_MODULES for call in calls)

    def depends_on_machine(self, variable: Variable) -> bool:
        """Whether a value comes from the rank, the environment or the hardware, so that only the job can know it."""
        for source, statement in self._sources(variable):
            used = syntax.names(statement.node) | {
                n.attr for n in ast.walk(statement.node) if isinstance(n, ast.Attribute)
            }
            effects = self.effects[statement]
            # A table that is filled from the worker's environment is sent as it is, unless the job has those variables.
            is_assigned = source.name in syntax.bound_names(statement.node)
            reads_environment = used & _ENVIRONMENT_NAMES or any(map(_is_environment, effects.library_calls))
            if used & _HARDWARE_NAMES or (reads_environment and (is_assigned or effects.words & self.job_variables)):
                return True
            if any(_is_of_machine_module(self.file.value(read)) for read in effects.reads):
                return True
        return False

    def depends_on_rank(self, variable: Variable) -> bool:
        return any(self.effects[statement].library_calls & _RANK_CALLS for _, statement in self._sources(variable))

    def _sources(self, variable: Variable) -> Iterator[tuple[Variable, Statement]]:
        """The statements from which a variable's final value is computed, directly or through other variables."""
        pending, seen = [(variable, self.file.end)], set()
        while pending:
            current, at = pending.pop()
            for statement in self.history(current, at):
                effects = self.effects[statement]
                is_source = current in effects.binds or effects.mutation_of(current) is Mutation.CERTAIN
                if is_source and statement.header_names is None and not isinstance(statement.node, syntax.Import):
                    yield current, statement
                    if statement not in seen:
                        seen.add(statement)
                        pending += [(read, statement.index) for read in effects.reads]


def _is_environment(call: str) -> bool:
    return call.startswith(("os.environ", "os.getenv"))


def _is_of_machine_module(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    module = value.__name__ if inspect.ismodule(value) else getattr(value if is_code else type(value), "__module__", "")
    return f"{module}.".startswith(tuple(f"{top}." for top in _MACHINE_MODULES))


def _is_used_up_by_reading(value: Any) -> bool:
    """True for an iterator or a random number generator."""
    return any(hasattr(type(value), method) for method in ("__next__", "shuffle", "manual_seed"))
