"""Finds each statement's effects by following its source, through aliases and into the file's own functions.

Nothing is run. Every branch is taken once, and an expression stands for all the objects that it may refer to.
"""

import ast
import contextlib
from collections.abc import Sequence

from airflow_provider_distjob.builders.shipping import references as refs
from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.effects import Effects, Mutation
from airflow_provider_distjob.builders.shipping.following import CONSTRUCTORS, CallFollower
from airflow_provider_distjob.builders.shipping.modules import builds_on_airflow
from airflow_provider_distjob.builders.shipping.references import (
    AIRFLOW,
    NAMESPACE,
    NOTHING,
    CallFrame,
    Code,
    Holder,
    Imported,
    Owned,
    References,
)
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, Statement, UnshippableError
from airflow_provider_distjob.builders.shipping.trace_state import TraceState

_SHARED_CONTAINERS = {Imported("os.environ"), Imported("sys.path")}
# The body of a function with one of these decorators runs while the DAG is built. That of a task does not.
_BUILDS_TASKS = {"dag", "task_group"}


def trace(file: SourceFile) -> dict[Statement, Effects]:
    tracer = _Tracer(file)
    return {statement: tracer.effects_of(statement) for statement in file.statements}


class _Tracer:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._state = TraceState(file)
        self._follower = CallFollower(self._state, self._run_all)
        self._lists_subclasses = "__subclasses__" in syntax.words([file.tree])

    def effects_of(self, statement: Statement) -> Effects:
        self._state.effects, frame = Effects(), self._state.scopes[statement.depth]
        self._follower.forget_calls()
        if statement.header_names is None:
            self._run(statement.node, frame)
        for name in statement.header_names or ():
            self._state.bind(name, NOTHING, frame)
        return self._state.effects

    def _assign(self, target: ast.expr, value: References, frame: CallFrame) -> None:
        match target:
            case ast.Name(name):
                self._state.bind(name, value, frame)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, refs.member(value, "[]"), frame)
            case ast.Starred(inner):
                self._assign(inner, refs.holding(value), frame)
            case ast.Attribute(owner, key):
                self._state.store(self._evaluate(owner, frame), key, value)
            case ast.Subscript(owner, index):
                self._evaluate(index, frame)
                owners = self._evaluate(owner, frame)
                self._state.store(owners, _text_of(index), value)
                self._follower.call_methods("__setitem__", owners, [NOTHING, value], {})

    # Statements

    def _run(self, node: ast.AST, frame: CallFrame) -> None:
        match node:
            case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
                self._evaluate_call(call, frame, is_command=True)
            case ast.Expr(ast.BinOp(operand) | ast.Subscript(operand) as value):
                # An expression whose result is thrown away, such as `pipeline << step`, is there for its effect.
                self._evaluate(value, frame)
                owners = frozenset(one for one in self._evaluate(operand, frame) if isinstance(one, Owned))
                self._state.effects.mutate(owners, Mutation.LIKELY)
            case ast.Assign(targets, value):
                result = self._evaluate(value, frame)
                for target in targets:
                    self._assign(target, result, frame)
            case ast.AnnAssign(target, value=value):
                if value:
                    self._assign(target, self._evaluate(value, frame), frame)
            case ast.AugAssign(target, value=value):
                current = self._evaluate(target, frame)
                self._state.effects.mutate(
                    current, Mutation.CERTAIN if current & _SHARED_CONTAINERS else Mutation.LIKELY
                )
                self._assign(target, current | refs.member(self._evaluate(value, frame), "[]"), frame)
            case ast.Delete(targets):
                for target in targets:
                    self._evaluate(target, frame)
                    self._assign(target, NOTHING, frame)
            case ast.Return(ast.expr() as value):
                frame.returned |= self._evaluate(value, frame)
            case ast.Import() | ast.ImportFrom():
                self._import(node, frame)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._define(node, frame)
            case ast.For(target, items, body, otherwise) | ast.AsyncFor(target, items, body, otherwise):
                item = self._iterate(items, frame)
                with self._state.branch():
                    self._assign(target, item, frame)
                    self._run_all([*body, *otherwise], frame)
            case ast.withitem(manager, target):
                entered = self._evaluate(manager, frame)
                self._state.effects.mutate(entered, Mutation.POSSIBLE)
                for method in ("__enter__", "__exit__"):
                    entered |= self._follower.call_methods(method, entered, [], {})
                if target:
                    self._assign(target, entered, frame)
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                self._evaluate(test, frame)
                self._run_one_of([body, otherwise], frame)
            case ast.Try(body, handlers, otherwise, final):
                self._run_one_of([[*body, *otherwise], *([handler] for handler in handlers)], frame)
                self._run_all(final, frame)
            case ast.Match(subject, cases):
                matched = self._evaluate(subject, frame)
                for case in cases:
                    with self._state.branch():
                        for name in syntax.bound_names(case.pattern):
                            self._state.bind(name, matched | refs.member(matched, "[]"), frame)
                        self._run(case, frame)
            case ast.expr():
                self._evaluate(node, frame)
            case _:
                if isinstance(node, ast.ExceptHandler) and node.name:
                    self._state.bind(node.name, NOTHING, frame)
                self._run_all(list(ast.iter_child_nodes(node)), frame)

    def _run_all(self, nodes: Sequence[ast.AST], frame: CallFrame) -> None:
        for node in nodes:
            self._run(node, frame)

    def _run_one_of(self, branches: Sequence[Sequence[ast.AST]], frame: CallFrame) -> None:
        replaced = []
        for branch in branches:
            with self._state.branch():
                self._run_all(branch, frame)
                replaced.append(self._state.effects.replaces)
        self._state.effects.replaces = set.intersection(*replaced)

    def _import(self, node: syntax.Import, frame: CallFrame) -> None:
        try:
            parts = self._file.imports(node)
        except UnshippableError:
            parts = [(alias, alias.name) for alias in node.names]
        for alias, full_name in parts:
            name, binds_package = syntax.imported_name(alias), isinstance(node, ast.Import) and not alias.asname
            library = AIRFLOW if builds_on_airflow(full_name) else Imported(name if binds_package else full_name)
            # `import a.b` adds to an earlier `import a.c`, and does not replace it.
            with self._state.branch() if binds_package else contextlib.nullcontext():
                self._state.bind(name, frozenset({library}), frame, is_import=True)

    def _define(self, node: syntax.Definition | ast.ClassDef, frame: CallFrame) -> None:
        decorators = [(decorator, self._callee(decorator, frame)) for decorator in node.decorator_list]
        value = self._define_class(node, frame) if isinstance(node, ast.ClassDef) else self._function(node, frame)
        if node in self._file.enclosing or (node is self._file.definition and isinstance(node, syntax.Definition)):
            # A factory's body is among the file's statements already, and a call of the job's function makes a task.
            value = frozenset({AIRFLOW})
        if frame.is_class:
            self._follower.methods.setdefault(node.name, set()).update(one for one in value if isinstance(one, Code))
        for decorator, (name, callee, receiver) in reversed(decorators):
            result = self._follower.call(name, callee, receiver, [value], {}, is_command=False)
            if isinstance(decorator, ast.Call):
                _, callee, receiver = self._callee(decorator.func, frame)
            if AIRFLOW not in callee:
                self._state.effects.mutate(
                    frozenset(one for one in receiver if isinstance(one, Owned)), Mutation.CERTAIN
                )
                self._state.effects.library_commands |= {one.name for one in callee if isinstance(one, Imported)}
            is_task = AIRFLOW in result and not syntax.words([decorator]) & _BUILDS_TASKS
            value = result if is_task else result | value
        self._state.bind(node.name, value, frame)

    def _function(self, node: syntax.Definition | ast.Lambda, frame: CallFrame) -> References:
        outer = frame.parent if frame.is_class and frame.parent else frame
        closure, positional = (
            CallFrame(frame.depth, outer, bases=frame.bases),
            [*node.args.posonlyargs, *node.args.args],
        )
        defaults = [
            *zip(positional[len(positional) - len(node.args.defaults) :], node.args.defaults, strict=True),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        closure.variables = {argument.arg: self._evaluate(value, frame) for argument, value in defaults if value}
        return frozenset({Code(node, closure)})

    def _define_class(self, node: ast.ClassDef, frame: CallFrame) -> References:
        bases = refs.union(self._evaluate(base, frame) for base in [*node.bases, *(k.value for k in node.keywords)])
        body = CallFrame(frame.depth, frame, is_class=True, bases=bases)
        self._run_all(node.body, body)
        if any(isinstance(getattr(member, "value", None), ast.Call) for member in node.body):
            self._follower.call_methods("__set_name__", NOTHING, [], {})
        self._state.effects.library_bases |= {one.name for one in bases if isinstance(one, Imported)}
        if self._lists_subclasses:
            self._state.effects.mutate(bases, Mutation.LIKELY)
        for ancestor in refs.ancestry(bases):
            is_metaclass = any(
                isinstance(one, Imported) and one.name.endswith(("type", "Meta")) for one in ancestor.bases
            )
            for hook in ("__init_subclass__", *(CONSTRUCTORS if is_metaclass else ())):
                self._follower.enter_all(ancestor.frame.variables.get(hook, NOTHING), [bases], {})
        inherited = frozenset(one for one in bases if isinstance(one, Owned))
        attributes = refs.union(body.variables.values())
        owned = frozenset(one for one in attributes if isinstance(one, Owned))
        return frozenset({Code(node, body, bases)}) | refs.holding(refs.uncertain(inherited | owned))

    # Expressions

    def _evaluate(self, node: ast.expr, frame: CallFrame) -> References:
        match node:
            case ast.Name(name):
                return self._state.load(name, frame)
            case ast.Constant(str(text)):
                self._state.effects.words.add(text)
            case ast.Subscript(owner, ast.Name("__name__")) if ast.unparse(owner).endswith("modules"):
                self._evaluate(owner, frame)
                return frozenset({NAMESPACE})
            case ast.Attribute(owner, name):
                return self._follower.member(self._evaluate(owner, frame), name, frame)
            case ast.Subscript(owner, index):
                self._evaluate(index, frame)
                owners, key = self._evaluate(owner, frame), _text_of(index)
                return (
                    self._state.load(key, self._state.scopes[0])
                    if key and NAMESPACE in owners
                    else refs.member(owners, "[]")
                )
            case ast.Call():
                return self._evaluate_call(node, frame, is_command=False)
            case ast.Lambda():
                return self._function(node, frame)
            case ast.NamedExpr(target, value):
                result = self._evaluate(value, frame)
                self._assign(target, result, frame)
                return result
            case ast.Starred(items):
                return self._iterate(items, frame)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehend(node, frame)
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        with self._state.branch() if isinstance(node, ast.IfExp | ast.BoolOp) else contextlib.nullcontext():
            parts = refs.union([self._evaluate(child, frame) for child in children])
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
            return refs.holding(parts)
        if isinstance(node, ast.Yield):
            frame.returned |= parts | refs.holding(parts)
        if isinstance(node, ast.BinOp):
            return refs.holding(refs.uncertain(parts))
        return parts if isinstance(node, ast.IfExp | ast.BoolOp | ast.Await) else NOTHING

    def _iterate(self, node: ast.expr, frame: CallFrame) -> References:
        items = self._evaluate(node, frame)
        self._state.effects.mutate(items, Mutation.PASSED)
        return refs.member(items, "[]")

    def _comprehend(self, node: syntax.Comprehension, frame: CallFrame) -> References:
        inner = CallFrame(frame.depth, frame)
        with self._state.branch():
            for loop in node.generators:
                item = self._iterate(loop.iter, inner)
                inner.variables.update(dict.fromkeys(syntax.bound_names(loop.target), NOTHING))
                self._assign(loop.target, item, inner)
                self._run_all(loop.ifs, inner)
            results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            return refs.holding(refs.union([self._evaluate(result, inner) for result in results]))

    # Calls

    def _callee(self, node: ast.expr, frame: CallFrame) -> tuple[str, References, References]:
        """The name of what is called, what that may be, and the object that it belongs to."""
        if isinstance(node, ast.Attribute):
            receiver = self._evaluate(node.value, frame)
            # A method of a container is not one of the things in it.
            owners = frozenset(one for one in receiver if not isinstance(one, Holder))
            return node.attr, self._follower.member(owners, node.attr, frame), receiver
        callee = self._evaluate(node, frame)
        names = sorted(one.name.rpartition(".")[2] for one in callee if isinstance(one, Imported))
        is_code = any(isinstance(one, Code | Imported) for one in callee)
        return names[0] if names else "__call__", callee, NOTHING if is_code else callee

    def _evaluate_call(self, node: ast.Call, frame: CallFrame, *, is_command: bool) -> References:
        name, callee, receiver = self._callee(node.func, frame)
        arguments = [self._evaluate(argument, frame) for argument in node.args]
        keywords = {keyword.arg or "**": self._evaluate(keyword.value, frame) for keyword in node.keywords}
        self._state.effects.words.update(keywords)
        texts = [_text_of(argument) for argument in node.args]
        match name if Imported(f"builtins.{name}") in callee else None, arguments, texts:
            case "globals", [], _:
                return frozenset({NAMESPACE})
            case "vars" | "locals", [], _ if frame is self._state.scopes[0]:
                return frozenset({NAMESPACE})
            case "vars", [owners], _:
                return owners
            case "super", _, _ if frame.variables:
                return next(iter(frame.variables.values())) | frozenset(refs.ancestry(frame.bases))
            case "getattr", [owners, *_], [_, key, *_]:
                return self._follower.member(owners, key, frame) if key else refs.member(owners, "[]")
            case "setattr", [owners, _, value], [_, key, _]:
                self._state.store(owners, key, value)
                return NOTHING
            case "exec" | "eval", _, [str(code)]:
                with contextlib.suppress(SyntaxError):
                    self._run_all(ast.parse(code.strip()).body, frame)
                return NOTHING
            case "exec", _, _:
                self._state.effects.binds_by_computed_name = True
        return self._follower.call(name, callee, receiver, arguments, keywords, is_command=is_command)


def _text_of(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
