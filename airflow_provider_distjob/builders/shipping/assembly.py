"""Writes a selection as a module. Line numbers are kept, so that tracebacks match the DAG file."""

import ast
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from airflow_provider_distjob.builders.shipping import annotations, job_side, syntax
from airflow_provider_distjob.builders.shipping.literals import LiteralWriter
from airflow_provider_distjob.builders.shipping.selection import Need, Selection
from airflow_provider_distjob.builders.shipping.settings import environment_variables
from airflow_provider_distjob.builders.shipping.source_file import Statement, Variable


@dataclass(frozen=True)
class Fragment:
    """One statement of the shipped module."""

    line: int
    text: str
    is_simple: bool = True
    """Whether it can share a line with others."""


class Assembler:
    def __init__(self, selection: Selection, replacements: Mapping[ast.expr, str]) -> None:
        self._selection = selection
        self._program = selection.program
        self._file = selection.program.file
        self._replacements = replacements
        self._annotations = annotations.AnnotationRules(
            selection.statements.keys(),
            is_postponed=self._file.postpones_annotations,
            sent=selection.variables.keys(),
            required=self._required_names(),
        )

    def module(self, first: Sequence[str], last: Sequence[str]) -> str:
        """The module's source, with further simple statements before and after those of the file."""
        body = [*(Fragment(1, text) for text in first), *self.fragments(), *(Fragment(1, text) for text in last)]
        used = "".join(fragment.text for fragment in body)
        start = [f"exec({source!r})" for name, source in _job_side_functions().items() if f"{name}(" in used]
        start = [syntax.FUTURE, *start] if self._annotations.is_postponed else start
        lines: list[str] = []
        can_join = False
        for fragment in [*(Fragment(1, text) for text in start), *body]:
            own = fragment.text.split("\n")
            if can_join and fragment.is_simple and len(lines) >= fragment.line:
                lines[-1] += "; " + own.pop(0)
            elif len(lines) < fragment.line:
                lines += [""] * (fragment.line - 1 - len(lines))
            lines += own
            can_join = fragment.is_simple
        return "\n".join(lines) + "\n"

    def fragments(self, *, beyond: Selection | None = None) -> list[Fragment]:
        """The statements in the order in which they must run.

        :param beyond: leave out what this selection holds, and write each statement so that it can run on its own.
        """
        selection = self._selection
        values = [variable for variable in selection.values if not beyond or variable not in beyond.values]
        writer = LiteralWriter([] if beyond else map(self._file.value, values))

        def assignment(variable: Variable, line: int) -> Fragment:
            return Fragment(line, f"{variable.name} = {writer.write(self._file.value(variable))}")

        values = [variable for variable in values if not self._is_rebuilt(variable)]
        found = [assignment(variable, 1) for variable in values if variable not in selection.recomputed]
        # A statement that is sent for another reason may overwrite a value, or change it a second time.
        restored = {variable: writers[-1] for variable in values if (writers := self._writers_if_disturbed(variable))}
        order = self._in_order() if beyond is None else self._further(beyond, restored.values())
        for statement, line in order:
            for text, need in self._texts(statement, beyond):
                if beyond or need is Need.OPTIONAL or line != statement.line:
                    found.append(
                        Fragment(
                            line, self._call_to_run(statement, text, is_skippable=need is Need.OPTIONAL and not beyond)
                        )
                    )
                else:
                    found.append(Fragment(line, text, not syntax.is_compound(statement.node)))
            for variable in [variable for variable, last in restored.items() if last is statement]:
                found.append(Fragment(line, f"{variable.name} = {LiteralWriter().write(self._file.value(variable))}"))
        return found

    def _further(self, beyond: Selection, others: Iterable[Statement]) -> list[tuple[Statement, int]]:
        """The statements that ``beyond`` lacks. Each runs on its own, so its line need not follow the one before."""
        statements = self._selection.statements.keys() - beyond.statements.keys()
        statements |= {statement for statement, _ in self._selection.imports.keys() - beyond.imports.keys()}
        return [(one, one.line) for one in sorted({*statements, *others}, key=lambda one: one.index)]

    def _is_rebuilt(self, variable: Variable) -> bool:
        """Whether the statements that are sent give plain data its final value, so that other objects can share it."""
        history = self._program.history(variable, self._file.end)
        writers = [statement for statement in history if self._program.effects[statement].writes(variable)]
        return bool(writers) and all(self._selection.statements.get(one) is Need.REQUIRED for one in writers)

    def _writers_if_disturbed(self, variable: Variable) -> list[Statement]:
        writers = self._program.writers(variable)
        is_disturbed = variable in self._selection.recomputed or any(
            one in self._selection.statements for one in writers
        )
        return writers if is_disturbed else []

    def _in_order(self) -> list[tuple[Statement, int]]:
        """Each statement with its line in the module.

        A factory's body runs after the statements between its definition and its call. If the order matters, those
        move up to the factory's first line.
        """
        statements, effects, sent = self._file.statements, self._program.effects, self._selection.statements
        placed, lowest = [], len(self._file.lines)
        for statement in reversed(statements):
            lowest = min(lowest, statement.line)
            placed.append((statement, lowest))
        placed.reverse()
        moved = {statement for statement, line in placed if line != statement.line}
        chosen = {*sent, *(statement for statement, _ in self._selection.imports)}
        for early in moved & chosen:
            for inner in (one for one in sent if one.index > early.index and one.line < early.line):
                used = effects[inner].reads | {
                    self._file.variable(name, inner.depth) for name in annotations.names_in(inner.node)
                }
                is_entangled = any(map(effects[early].writes, used)) or any(
                    map(effects[inner].writes, effects[early].reads)
                )
                if (
                    is_entangled
                    or effects[early].library_writes
                    or effects[early].library_calls & effects[early].library_commands
                ):
                    return placed
        return sorted(((one, one.line) for one in statements), key=lambda pair: (pair[1], pair[0].index))

    def _texts(self, statement: Statement, beyond: Selection | None) -> Iterator[tuple[str, Need]]:
        selection, node = self._selection, statement.node
        if isinstance(node, syntax.Import):
            names = {
                key[1]: need
                for key, need in selection.imports.items()
                if key[0] is statement and not (beyond and key in beyond.imports)
            }
            for alias, _ in self._file.imports(node) if names else ():
                if need := names.get(syntax.imported_name(alias)):
                    module = f"from {self._file.module_of(node)} " if isinstance(node, ast.ImportFrom) else ""
                    yield f"{module}import {ast.unparse(alias)}", need
        elif statement in selection.statements and not (beyond and statement in beyond.statements):
            replacements = {**self._replacements, **self._annotations.replacements(node)}
            yield "\n".join(syntax.source_lines(self._file.lines, node, replacements)), selection.statements[statement]

    def _call_to_run(self, statement: Statement, text: str, *, is_skippable: bool) -> str:
        arguments = [repr(text), str(statement.line)]
        if is_skippable:
            arguments.append(repr(self._file.describe(statement.line)))
        if variables := environment_variables(statement, self._program.effects[statement]):
            if "" in variables:
                arguments.append(f"keep={sorted(self._program.job_variables)!r}")
            if extended := [name for name in sorted(variables) if name and _extends(statement.node, name)]:
                arguments.append(f"extends={extended!r}")
        return f"_distjob_run({', '.join(arguments)})"

    def _required_names(self) -> set[str]:
        selection = self._selection
        statements = [statement for statement, need in selection.statements.items() if need is Need.REQUIRED]
        bound = {variable.name for statement in statements for variable in self._program.effects[statement].replaces}
        return bound | {name for (_, name), need in selection.imports.items() if need is Need.REQUIRED}


def _extends(node: ast.stmt, variable: str) -> bool:
    """Whether a statement computes an environment variable from its own earlier value."""
    mentions = [child for child in ast.walk(node) if isinstance(child, ast.Constant) and child.value == variable]
    return isinstance(node, ast.AugAssign) or (isinstance(node, ast.Assign) and len(mentions) > 1)


@functools.cache
def _job_side_functions() -> dict[str, str]:
    """The source of each function of ``job_side``, without the annotations and docstrings that a job has no use for."""
    tree = ast.parse(inspect.getsource(job_side))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns, node.body = None, node.body[1:] if ast.get_docstring(node) else node.body
    return {node.name: ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef)}
