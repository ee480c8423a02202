"""Makes annotations evaluate in the job as they do in the DAG file, without letting one of them stop the job."""

import ast
import builtins
import contextlib
import copy
from collections.abc import Collection, Iterator

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.source_file import Statement


def names_in(statement: ast.stmt) -> set[str]:
    """The names in a statement's annotations, including the quoted ones."""
    found: set[str] = set()
    for annotation, _ in _evaluated(statement):
        found |= syntax.names(annotation)
        for node in ast.walk(annotation):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                with contextlib.suppress(SyntaxError, ValueError):
                    found |= syntax.names(ast.parse(node.value, mode="eval"))
    return found


class AnnotationRules:
    """The job may lack what an annotation names, or have an older Python in which it is not a valid expression."""

    def __init__(
        self, statements: Collection[Statement], *, is_postponed: bool, sent: Collection[str], required: Collection[str]
    ) -> None:
        """``sent`` are the names of the shipped module, and ``required`` those of them that are sure to exist."""
        self._sent, self._required = {*sent, *vars(builtins)}, {*required, *vars(builtins)}
        words = set().union(*(statement.words for statement in statements))
        # TorchScript and Triton parse a function's source, and accept no call in its signature.
        self._is_source_compiled = bool(words & {"jit", "to_torchscript"})
        # TorchScript accepts no quoted union either, so only postponing lets one through on Python 3.9.
        is_scripted = self._is_source_compiled and bool(words & {"script", "to_torchscript"})
        signatures = (
            one for each in statements for one, owner in _evaluated(each.node) if isinstance(owner, syntax.Definition)
        )
        self.is_postponed = is_postponed or (is_scripted and any(map(_has_operator, signatures)))

    def replacements(self, statement: ast.stmt) -> dict[ast.expr, str]:
        """New text for each annotation that could fail in the job. One that does fail becomes a string there."""
        found = {}
        for annotation, owner in () if self.is_postponed else _evaluated(statement):
            used, has_operator = syntax.names(annotation), _has_operator(annotation)
            own = used & _earlier_class_names(statement, annotation)
            if self._is_source_compiled and isinstance(owner, syntax.Definition):
                if has_operator or not used - own <= self._sent:
                    found[annotation] = repr(ast.unparse(annotation))
                continue
            is_simple = isinstance(annotation, ast.Name) or (used <= vars(builtins).keys() and not has_operator)
            if not (is_simple and used <= self._required) and not isinstance(annotation, ast.Starred):
                found[annotation] = _guarded(annotation, own)
        return found


def _has_operator(annotation: ast.expr) -> bool:
    return any(isinstance(node, ast.BinOp) for node in ast.walk(annotation))


def _guarded(annotation: ast.expr, class_names: set[str]) -> str:
    """A lambda in a class body cannot see the names of that body, so it gets them as defaults."""
    forms = [ast.unparse(annotation)]
    if _has_operator(annotation):
        forms.append(ast.unparse(_WithoutUnionOperator().visit(copy.deepcopy(annotation))))
    parameters = ",".join(f" {name}={name}" for name in sorted(class_names))
    return f"_distjob_annotation({forms[0]!r}, {', '.join(f'lambda{parameters}: {form}' for form in forms)})"


class _WithoutUnionOperator(ast.NodeTransformer):
    """Python 3.9 has no ``int | None``."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not isinstance(node.op, ast.BitOr):
            return node
        left, right = (ast.unparse(self.visit(side)) for side in (node.left, node.right))
        return ast.parse(f"__import__('typing').Union[{left}, {right}]", mode="eval").body


def _evaluated(node: ast.AST, owner: ast.AST | None = None) -> Iterator[tuple[ast.expr, ast.AST | None]]:
    """The annotations that Python evaluates, each with its function or class. Those of local variables are not."""
    if isinstance(node, syntax.Definition | ast.ClassDef):
        owner = node
    is_local = isinstance(node, ast.AnnAssign) and isinstance(owner, syntax.Definition)
    for part in ("annotation", "returns"):
        if (annotation := getattr(node, part, None)) and not is_local:
            yield annotation, owner
    for child in ast.iter_child_nodes(node):
        yield from _evaluated(child, owner)


def _earlier_class_names(statement: ast.stmt, annotation: ast.expr) -> set[str]:
    for node in ast.walk(statement):
        for position, member in enumerate(node.body if isinstance(node, ast.ClassDef) else ()):
            own = [getattr(member, "annotation", None), getattr(member, "returns", None), getattr(member, "args", None)]
            if any(part and syntax.contains(part, annotation) for part in own):
                earlier = getattr(node, "body", [])[:position]
                assigned = [one for one in earlier if not (isinstance(one, ast.AnnAssign) and one.value is None)]
                return set().union(*map(syntax.bound_names, assigned))
    return set()
