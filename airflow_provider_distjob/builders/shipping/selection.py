"""Chooses the statements and values that a piece of code needs, and those that they need in turn."""

import ast
import builtins
import copy
import enum
from collections.abc import Callable
from typing import Any

from airflow_provider_distjob.builders.shipping import annotations, literals, syntax
from airflow_provider_distjob.builders.shipping.effects import Mutation
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, is_airflow_only
from airflow_provider_distjob.builders.shipping.program import Program
from airflow_provider_distjob.builders.shipping.source_file import UNKNOWN, Statement, UnshippableError, Variable

# The shipped module has its own. Its name is how pickle finds its classes.
_MODULE_ATTRIBUTES = {"__name__", "__spec__", "__loader__", "__builtins__", "__annotations__", "__cached__"}
_FILE_ATTRIBUTES = {"__file__", "__doc__", "__package__"}


class Need(enum.IntEnum):
    OPTIONAL = 1
    """The code does not name it. If it fails in the job, as for want of a library, the job says so and goes on.

    It is not sent if it may do harm or hold a secret, and no text that the worker computed is sent for it.
    """
    REQUIRED = 2


class Selection:
    def __init__(self, program: Program, rules: ModuleRules) -> None:
        self.program = program
        self._file = program.file
        self._rules = rules
        self.statements: dict[Statement, Need] = {}
        self.imports: dict[tuple[Statement, str], Need] = {}
        """Import statements are sent name by name."""
        self.values: dict[Variable, None] = {}
        """The variables whose final value is written into the source."""
        self.recomputed: set[Variable] = set()
        """The plain variables whose earlier values are computed again in the job."""
        self.variables: dict[str, Variable] = {}
        """All scopes become one module, so a name can stand for only one variable."""
        self.warnings: dict[str, None] = {}
        self._visited: set[tuple[Variable, int, Need]] = set()

    def copy(self) -> "Selection":
        other = copy.copy(self)
        vars(other).update({name: part.copy() for name, part in vars(self).items() if isinstance(part, dict | set)})
        return other

    def attempt(self, step: Callable[..., None], *arguments: Any) -> UnshippableError | None:
        """Take a step, or undo it and return the reason why it cannot be taken."""
        before = self.copy()
        try:
            step(*arguments)
        except UnshippableError as error:
            vars(self).update(vars(before))
            return error
        return None

    def warn(self, statement: Statement, text: str) -> None:
        self.warnings[f"{self._file.describe(statement.line)} {text}"] = None

    def words(self) -> set[str]:
        """The names, attributes and strings of the code that is required."""
        return {word for one, need in self.statements.items() if need is Need.REQUIRED for word in one.words}

    def libraries(self) -> set[str]:
        """The top-level modules that the required code imports."""
        found = set()
        for (statement, name), need in self.imports.items():
            if need is Need.REQUIRED and isinstance(statement.node, syntax.Import):
                parts = self._file.imports(statement.node)
                found |= {full_name for alias, full_name in parts if syntax.imported_name(alias) == name}
        nodes = [node for one, need in self.statements.items() if need is Need.REQUIRED for node in ast.walk(one.node)]
        found |= {name for node in nodes if isinstance(node, syntax.Import) for _, name in self._file.imports(node)}
        return {name.partition(".")[0] for name in found}

    def add_statement(self, statement: Statement, need: Need) -> None:
        if self.statements.get(statement, 0) >= need:
            return
        if need is Need.OPTIONAL and (reason := self.program.why_not_unasked(statement)):
            raise UnshippableError(reason, statement.line)
        self.statements[statement] = need
        try:
            self._add_what_it_uses(statement, need)
        except UnshippableError as error:
            error.line = error.line or statement.line
            raise

    def add_import(self, statement: Statement, name: str, need: Need) -> None:
        assert isinstance(statement.node, syntax.Import)
        for alias, full_name in self._file.imports(statement.node):
            if syntax.imported_name(alias) == name and (reason := self._rules.why_not_importable(full_name)):
                raise UnshippableError(f"it uses {name}; {reason}")
        self._claim(self._file.variable(name, statement.depth))
        self.imports[statement, name] = max(need, self.imports.get((statement, name), need))

    def add_variable(self, variable: Variable, at: int, need: Need) -> None:
        """Send what gives a variable the value that it has when the statement with index ``at`` runs."""
        if variable.name in _MODULE_ATTRIBUTES or (variable, at, need) in self._visited:
            return
        self._visited.add((variable, at, need))
        value, history = self._file.value(variable), self.program.history(variable, at)
        if value is not UNKNOWN or history:
            self._claim(variable)
        if self._file.target in history and variable.name == self._file.definition.name:
            self._add_changes_to_target(variable, history)
        elif self.program.is_imported(variable) or not literals.is_plain(value):
            self.add_object(variable, at, need)
        elif not self._add_earlier_value(variable, at, need):
            self._add_final_value(variable, need)

    def _add_what_it_uses(self, statement: Statement, need: Need) -> None:
        self._check_imports(statement)
        try:
            deferred = syntax.deferred_names(statement.node)
        except SyntaxError as error:
            name = getattr(statement.node, "name", "a statement")
            reason = f"{name} does not stand on its own ({error.msg}). Pass values as arguments, or use a global"
            raise UnshippableError(reason) from None
        effects = self.program.effects[statement]
        for variable in sorted(effects.binds):
            self._claim(variable)
        for variable in sorted(effects.reads):
            self.add_variable(variable, statement.index, need)
        for name, is_declared_global in sorted(deferred.items()):
            variable = self._file.variable(name, 0 if is_declared_global else statement.depth)
            if not self._is_defined(variable):
                raise UnshippableError(f"it uses {name}, which is not defined. Import or define it")
            self.add_variable(variable, self._file.end, need)
        if statement is not self._file.target or isinstance(statement.node, ast.ClassDef):
            self.add_annotations(statement, need)

    def add_annotations(self, statement: Statement, need: Need) -> None:
        """Dataclasses, pydantic and TorchScript read annotations, so the names in them are sent if possible."""
        for name in sorted(annotations.names_in(statement.node)):
            variable = self._file.variable(name, statement.depth)
            if self.program.binders(variable):
                own_need = Need.OPTIONAL if self.program.is_imported(variable) else need
                for at in (statement.index, self._file.end):
                    self.attempt(self.add_variable, variable, at, own_need)

    def _add_changes_to_target(self, variable: Variable, history: list[Statement]) -> None:
        """In the job the name is the function itself, and not the task that Airflow made of it."""
        if is_airflow_only(type(self._file.value(variable)).__module__):
            return
        for statement in history:
            is_change = self.program.effects[statement].mutation_of(variable) is Mutation.CERTAIN
            if is_change and (error := self.attempt(self.add_statement, statement, Need.REQUIRED)):
                self.warn(statement, f"changes {variable.name} but does not run in the job: {error}")

    def add_object(self, variable: Variable, at: int, need: Need) -> None:
        value, name = self._file.value(variable), variable.name
        history, binders = self.program.history(variable, at), self.program.binders(variable)
        is_final = not binders or binders[-1].index < at
        if is_final and not self.program.is_imported(variable) and is_airflow_only(type(value).__module__):
            raise UnshippableError(
                f"it uses {name}, which is Airflow's {type(value).__name__}. Pass its value as an argument"
            )
        if not binders and value is not UNKNOWN:
            computed = [one for one, effects in self.program.effects.items() if effects.binds_by_computed_name]
            errors = [self.attempt(self.add_statement, statement, Need.OPTIONAL) for statement in computed]
            if all(errors):
                raise self._no_source(variable)
        self._add_history(variable, history, need)

    def _add_history(self, variable: Variable, history: list[Statement], need: Need) -> None:
        for statement in history:
            if self.program.only_fills_a_cache(statement, variable):
                if error := self.attempt(self.add_statement, statement, Need.OPTIONAL):
                    self.warn(statement, f"may change {variable.name} but does not run in the job: {error}")
                continue
            is_bound_by_helper = statement.header_names is None and not (
                isinstance(statement.node, syntax.Import) or variable.name in syntax.bound_names(statement.node)
            )
            if variable in self.program.effects[statement].binds and (
                statement is history[0] or not is_bound_by_helper
            ):
                self._add_binding(statement, variable, need)
            else:
                self._add_mutation(statement, variable, need)
            if statement.repeats_from is not None and history[0].index < statement.repeats_from:
                self._warn_of_repeated_change(statement, variable)

    def _add_binding(self, statement: Statement, variable: Variable, need: Need) -> None:
        if statement.header_names is not None:
            raise self._no_source(variable)
        if isinstance(statement.node, syntax.Import):
            self.add_import(statement, variable.name, need)
        else:
            self.add_statement(statement, need)

    def _add_mutation(self, statement: Statement, variable: Variable, need: Need) -> None:
        evidence, node = self.program.mutation(statement, variable), statement.node
        is_own_method = isinstance(node, ast.Expr) and syntax.root_name(node.value) == variable.name
        is_certain = evidence is Mutation.CERTAIN or variable in self.program.effects[statement].binds
        error = self.attempt(self.add_statement, statement, need if is_certain or is_own_method else Need.OPTIONAL)
        if not error or not (is_certain or evidence is Mutation.LIKELY):
            return
        # Only a plain assignment beside the object is surely meant for the job. Other changes often serve the DAG.
        is_assignment = isinstance(node, ast.Assign | ast.AugAssign) and syntax.assigns_to(node, variable.name)
        if is_assignment and statement.depth == variable.depth and self._file.stands_alone(statement):
            raise UnshippableError(f"it uses {variable.name}, and this line changes that, but {error}", statement.line)
        verb = "changes" if is_certain else "may change"
        self.warn(statement, f"{verb} {variable.name} but does not run in the job: {error}")

    def _warn_of_repeated_change(self, statement: Statement, variable: Variable) -> None:
        effects = self.program.effects[statement]
        accumulates = variable in effects.binds and variable in effects.reads
        if statement in self.statements and (accumulates or effects.mutation_of(variable) is Mutation.CERTAIN):
            self.warn(
                statement,
                f"changes {variable.name} on each turn of the loop or factory that defines the task, but the job sees "
                "one turn. Build it beforehand, or pass its values as arguments",
            )

    def _add_earlier_value(self, variable: Variable, at: int, need: Need) -> bool:
        """Compute plain data again if a statement that is sent saw it before it had its final value."""
        value, effects = self._file.value(variable), self.program.effects
        later = [statement for statement in self.program.writers(variable) if statement.index >= at]
        is_mutable = literals.is_mutable(value)
        rebindings = [
            statement
            for statement in later
            if variable in effects[statement].binds and not (is_mutable and isinstance(statement.node, ast.AugAssign))
        ]
        if rebindings:
            if error := self.attempt(self._recompute, variable, at, need):
                self.warn(
                    self._file.statements[at],
                    f"uses the value that {variable.name} had before line {rebindings[0].line}, but in the job it "
                    "gets the final value. Give each value a name of its own",
                )
            return not error
        if not later or not is_mutable:
            return False
        history = [one for one in self.program.history(variable, at) if effects[one].writes(variable)]
        is_repeatable = all(self.program.is_pure(one) or one in self.statements for one in history)
        if is_repeatable and not self.attempt(self._recompute, variable, at, need):
            return True
        if any(effects[one].mutation_of(variable) is Mutation.CERTAIN for one in later):
            self.warn(
                self._file.statements[at],
                f"uses {variable.name} before the file has finished changing it, but in the job it gets the final "
                "value. If that matters, move the line down",
            )
        return False

    def _add_final_value(self, variable: Variable, need: Need) -> None:
        value, end = self._file.value(variable), self._file.end
        if need is Need.OPTIONAL and literals.has_text(value) and variable.name not in _FILE_ATTRIBUTES:
            # Text that the worker computed may be a secret, so it is sent only to code that names it.
            if variable not in self.values:
                if not self.program.binders(variable):
                    raise self._no_source(variable)
                self._recompute(variable, end, need)
            return
        if self.program.depends_on_machine(variable) or self._is_part_of_an_object(variable):
            error = self.attempt(self._recompute, variable, end, need)
            if not error:
                return
            if self.program.depends_on_rank(variable):
                self.warn(
                    self.program.writers(variable)[-1],
                    f"computes {variable.name} from the rank, but every rank gets the worker's value: {error}",
                )
        self.values[variable] = None

    def _recompute(self, variable: Variable, at: int, need: Need) -> None:
        self.recomputed.add(variable)
        value, effects = self._file.value(variable), self.program.effects
        can_change = at < self._file.end or literals.is_mutable(value)
        history = self.program.history(variable, at)
        writers = [
            one for one in history if variable in effects[one].binds or (can_change and effects[one].writes(variable))
        ]
        self._add_history(variable, writers, need)

    def _is_part_of_an_object(self, variable: Variable) -> bool:
        """True after ``LAYERS = model.layers``, when a copy would not change with the object."""
        value = self._file.value(variable)
        match [statement.node for statement in self.program.binders(variable)]:
            case [ast.Assign(value=ast.Attribute(ast.Name(owner)))] if literals.is_mutable(value):
                users = (one.node for one in self._file.statements if isinstance(one.node, syntax.Definition))
                return any(owner in syntax.names(node) for node in users if node not in self._file.enclosing)
        return False

    def _is_defined(self, variable: Variable) -> bool:
        if self._file.value(variable) is not UNKNOWN or self.program.binders(variable):
            return True
        declarations = (node.names for node in ast.walk(self._file.tree) if isinstance(node, ast.Global))
        is_provided = hasattr(builtins, variable.name) or variable.name in _MODULE_ATTRIBUTES
        return is_provided or any(variable.name in names for names in declarations)

    def _claim(self, variable: Variable) -> None:
        other = self.variables.setdefault(variable.name, variable)
        if other == variable:
            return
        imports = [{ast.dump(one.node) for one in self.program.binders(each)} for each in (variable, other)]
        value = self._file.value(variable)
        is_same = value is not UNKNOWN and value is self._file.value(other)
        if not is_same and not (self.program.is_imported(variable) and imports[0] == imports[1]):
            raise UnshippableError(f"it uses two different things that are both named {variable.name}. Rename one")

    def _check_imports(self, statement: Statement) -> None:
        for node in ast.walk(statement.node):
            for _, full_name in self._file.imports(node) if isinstance(node, syntax.Import) else ():
                if reason := self._rules.why_not_importable(full_name):
                    raise UnshippableError(reason, getattr(node, "lineno", None))

    def _no_source(self, variable: Variable) -> UnshippableError:
        value = self._file.value(variable)
        kind = "" if value is UNKNOWN else f" (of type {type(value).__name__})"
        return UnshippableError(
            f"it uses {variable.name}{kind}, which has no source to ship. Build it inside the function, or pass "
            "it as an argument"
        )
