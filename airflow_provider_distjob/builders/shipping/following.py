"""Follows a call into the functions, methods and constructors that the file defines."""

import ast
import functools
from collections.abc import Callable, Mapping, Sequence

from airflow_provider_distjob.builders.shipping import calls, syntax
from airflow_provider_distjob.builders.shipping import references as refs
from airflow_provider_distjob.builders.shipping.effects import Mutation
from airflow_provider_distjob.builders.shipping.references import (
    AIRFLOW,
    NAMESPACE,
    NOTHING,
    CallFrame,
    Code,
    Imported,
    Owned,
    References,
)
from airflow_provider_distjob.builders.shipping.source_file import Variable
from airflow_provider_distjob.builders.shipping.trace_state import TraceState

CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Helpers that call each other could otherwise take exponential time.
_MAX_CALLS_PER_STATEMENT = 500
_MAX_CALL_DEPTH = 20
_CALLS_ITS_ARGUMENT = {"map", "filter", "sorted", "sort", "min", "max", "reduce", "starmap", "submit"}


class CallFollower:
    def __init__(self, state: TraceState, run_all: Callable[[Sequence[ast.AST], CallFrame], None]) -> None:
        """``run_all`` traces the statements of a function's body."""
        self._state = state
        self._run_all = run_all
        self.methods: dict[str, set[Code]] = {}
        self._stack: list[ast.AST] = []
        self._calls: dict[object, References] = {}
        self._locals_of = functools.cache(syntax.local_names)

    def forget_calls(self) -> None:
        """A call is followed once per statement, since its effects are recorded as that statement's."""
        self._calls = {}

    def member(self, owners: References, name: str, frame: CallFrame) -> References:
        if NAMESPACE in owners and not hasattr(dict, name):
            return self._state.load(name, self._state.scopes[0])
        found = refs.member(owners, name)
        for method in self.methods.get(name, ()):
            if _decorator_names(method) & {"property", "cached_property"}:
                found |= self._enter(method, [owners], {})
        return found

    def call(
        self,
        name: str,
        callee: References,
        receiver: References,
        arguments: list[References],
        keywords: Mapping[str, References],
        *,
        is_command: bool,
    ) -> References:
        given = [*arguments, *keywords.values()]
        own = frozenset(one for one in callee if isinstance(one, Code))
        if not own and name in ("__call__", "start"):
            # An object such as `functools.partial(helper, ...)` or a thread calls the function that it holds.
            held = frozenset(refs.flattened(receiver))
            functions = frozenset(
                one for one in held if isinstance(one, Code) and not isinstance(one.node, ast.ClassDef)
            )
            self.enter_all(functions, arguments, keywords)
        result = self.enter_all(own, arguments, keywords)
        if any(map(_keeps_state, own)):
            self._state.effects.mutate(callee - own, Mutation.LIKELY)
        if AIRFLOW in callee:
            self._state.effects.calls_airflow = True
            # Airflow does not change its arguments, but the receiver may be data that came from it.
            calls.estimate(self._state.effects, name, NOTHING, receiver, [], is_command=False)
            return result | {AIRFLOW}
        if own and not receiver:
            return result
        result |= self.call_methods(name, receiver, arguments, keywords)
        if name in _CALLS_ITS_ARGUMENT:
            self.enter_all(refs.union(given), [refs.member(refs.union(given), "[]")], {})
        if is_command:
            self._state.keep_in(receiver, refs.union(given))
        return result | calls.estimate(self._state.effects, name, callee, receiver, given, is_command)

    def call_methods(
        self, name: str, receiver: References, arguments: list[References], keywords: Mapping[str, References]
    ) -> References:
        """Follow every method of that name in the file, since the source does not tell an object's class."""
        if receiver and all(isinstance(one, Imported) for one in receiver):
            return NOTHING
        results, methods = [], list(self.methods.get(name, ()))
        if name in (*CONSTRUCTORS, "__init_subclass__"):
            # Most classes have these, and they are called only on `super()` or on a class that is named.
            inherited = refs.union(one.frame.variables.get(name, NOTHING) for one in refs.ancestry(receiver))
            methods = [method for method in methods if method in inherited]
        for method in methods:
            is_static = "staticmethod" in _decorator_names(method)
            results.append(self._enter(method, arguments if is_static else [receiver, *arguments], keywords))
        return refs.union(results)

    def enter_all(
        self, callee: References, arguments: list[References], keywords: Mapping[str, References]
    ) -> References:
        return refs.union([self._enter(one, arguments, keywords) for one in callee if isinstance(one, Code)])

    def _enter(self, code: Code, arguments: list[References], keywords: Mapping[str, References]) -> References:
        call = (code, *arguments, *keywords.items())
        if code.node in self._stack or len(self._stack) > _MAX_CALL_DEPTH:
            return NOTHING
        if call not in self._calls and len(self._calls) < _MAX_CALLS_PER_STATEMENT:
            self._calls[call] = NOTHING
            self._calls[call] = self._run_body(code, arguments, keywords)
        return self._calls.get(call, NOTHING)

    def _run_body(self, code: Code, arguments: list[References], keywords: Mapping[str, References]) -> References:
        node = code.node
        given = refs.union([*arguments, *keywords.values()])
        if isinstance(node, ast.ClassDef):
            return self._construct(code, arguments, keywords) | refs.holding(refs.uncertain(given))
        body: Sequence[ast.AST] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        frame = CallFrame(code.frame.depth, code.frame, bases=code.frame.bases)
        frame.global_names = syntax.declared(body, ast.Global)
        frame.variables = dict.fromkeys([*syntax.parameters(node), *self._locals_of(node)], NOTHING)
        frame.variables.update(code.frame.variables)
        positional = [argument.arg for argument in [*node.args.posonlyargs, *node.args.args]]
        frame.variables.update(zip(positional, arguments, strict=False))
        frame.variables.update({name: value for name, value in keywords.items() if name in frame.variables})
        for rest in filter(None, [node.args.vararg, node.args.kwarg]):
            frame.variables[rest.arg] = refs.holding(given)
        self._state.effects.calls.add(node)
        self._stack.append(node)
        with self._state.branch():
            self._run_all(body, frame)
        self._stack.pop()
        return frame.returned

    def _construct(self, code: Code, arguments: list[References], keywords: Mapping[str, References]) -> References:
        """An instance reaches its classes' attributes, so ``self.instances.append(self)`` may change a class."""
        classes = list(refs.ancestry(frozenset({code})))
        owners = [self._state.owner(getattr(one.node, "name", ""), one.frame) for one in classes]
        variables = [owner for owner in owners if isinstance(owner, Variable) and owner in self._state.aliases]
        with_state = [one for one in classes for part in ast.iter_child_nodes(one.node) if _is_shared_state(part)]
        instance = refs.holding(frozenset(Owned(one, is_certain=False) for one in variables if with_state))
        for one in classes:
            for constructor in CONSTRUCTORS:
                self.enter_all(one.frame.variables.get(constructor, NOTHING), [instance, *arguments], keywords)
        return instance


def _decorator_names(code: Code) -> set[str]:
    return syntax.words(getattr(code.node, "decorator_list", ()))


def _keeps_state(code: Code) -> bool:
    """Whether a call may change what a function has closed over, or a default such as ``seen=[]``."""
    if isinstance(code.node, ast.ClassDef):
        return False
    outer = code.frame.parent
    remembered = {*code.frame.variables, *(outer.variables if outer else ())}
    for node in ast.walk(code.node) if remembered else ():
        match node:
            case ast.Nonlocal():
                return True
            case ast.Subscript(ast.Name(name), ctx=ast.Store()) if name in remembered:
                return True
            case ast.Call(ast.Attribute(ast.Name(name), method)) if name in remembered and calls.mutates(method):
                return True
    return False


def _is_shared_state(node: ast.AST) -> bool:
    """Whether a statement in a class body makes an attribute that all instances share and can change."""
    match node:
        case ast.Assign(value=value):
            return not isinstance(value, ast.Constant)
        case ast.AnnAssign(annotation=annotation, value=value):
            return "ClassVar" in ast.unparse(annotation) or isinstance(value, ast.List | ast.Dict | ast.Set)
    return False
