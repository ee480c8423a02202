"""Finds each statement's effects by following its source, through aliases and into the file's own functions.

Nothing is run. Every branch is taken once, and an expression stands for all the objects that it may refer to.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from airflow_provider_distjob.builders.shipping import calls, syntax
from airflow_provider_distjob.builders.shipping import references as refs
from airflow_provider_distjob.builders.shipping.effects import Effects, Mutation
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
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, Statement, UnshippableError, Variable

# Helpers that call each other could otherwise take exponential time.
_MAX_CALLS_PER_STATEMENT = 500
_MAX_CALL_DEPTH = 20
_CALLS_ITS_ARGUMENT = {"map", "filter", "sorted", "sort", "min", "max", "reduce", "starmap", "submit"}
_SHARED_CONTAINERS = {Imported("os.environ"), Imported("sys.path")}
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# The body of a function with one of these decorators runs while the DAG is built. That of a task does not.
_BUILDS_TASKS = {"dag", "task_group"}


def trace(file: SourceFile) -> dict[Statement, Effects]:
    tracer = _Tracer(file)
    return {statement: tracer.effects_of(statement) for statement in file.statements}


class _Tracer:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._scopes = [CallFrame(depth) for depth in range(len(file.enclosing) + 1)]
        self._aliases: dict[Variable, References] = {}
        self._methods: dict[str, set[Code]] = {}
        self._lists_subclasses = "__subclasses__" in syntax.words([file.tree])
        self._effects = Effects()
        self._stack: list[ast.AST] = []
        self._calls: dict[object, References] = {}
        self._locals_of = functools.cache(syntax.local_names)
        self._branches = 0

    def effects_of(self, statement: Statement) -> Effects:
        self._effects, self._calls, frame = Effects(), {}, self._scopes[statement.depth]
        if statement.header_names is None:
            self._run(statement.node, frame)
        for name in statement.header_names or ():
            self._bind(name, NOTHING, frame)
        return self._effects

    # Names

    def _owner(self, name: str, frame: CallFrame) -> CallFrame | Variable:
        while frame.parent:
            if name in frame.global_names:
                return Variable(0, name)
            if name in frame.variables:
                return frame
            frame = frame.parent
        return self._file.variable(name, frame.depth)

    def _load(self, name: str, frame: CallFrame) -> References:
        owner = self._owner(name, frame)
        if isinstance(owner, CallFrame):
            return owner.variables[name]
        if owner not in self._effects.replaces:
            self._effects.reads.add(owner)
        if owner not in self._aliases:
            return frozenset({Imported(f"builtins.{name}")})
        return self._aliases[owner]

    def _bind(self, name: str, value: References, frame: CallFrame, *, is_import: bool = False) -> None:
        owner = frame if frame.is_class else self._owner(name, frame)
        if isinstance(owner, CallFrame):
            owner.variables[name] = owner.variables.get(name, NOTHING) | value
            return
        self._effects.binds.add(owner)
        self._effects.replaces.add(owner)
        earlier = self._aliases.get(owner, NOTHING) if self._branches else NOTHING
        self._aliases[owner] = earlier | value | (NOTHING if is_import else {Owned(owner)})

    def _assign(self, target: ast.expr, value: References, frame: CallFrame) -> None:
        match target:
            case ast.Name(name):
                self._bind(name, value, frame)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, refs.member(value, "[]"), frame)
            case ast.Starred(inner):
                self._assign(inner, refs.holding(value), frame)
            case ast.Attribute(owner, key):
                self._store(self._evaluate(owner, frame), key, value)
            case ast.Subscript(owner, index):
                self._evaluate(index, frame)
                owners = self._evaluate(owner, frame)
                self._store(owners, _text_of(index), value)
                self._call_methods("__setitem__", owners, [NOTHING, value], {})

    def _store(self, owners: References, key: str | None, value: References) -> None:
        if key is not None:
            self._effects.words.add(key)
        if NAMESPACE in owners and key is not None:
            self._bind(key, value, self._scopes[0])
            return
        self._effects.mutate(owners, Mutation.CERTAIN)
        self._keep_in(owners, value)

    def _keep_in(self, owners: References, value: References) -> None:
        for owner in owners:
            if isinstance(owner, Owned):
                self._aliases[owner.variable] |= refs.holding(refs.uncertain(value))

    # Statements

    def _run(self, node: ast.AST, frame: CallFrame) -> None:
        match node:
            case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
                self._evaluate_call(call, frame, is_command=True)
            case ast.Expr(ast.BinOp(operand) | ast.Subscript(operand) as value):
                # An expression whose result is thrown away, such as `pipeline << step`, is there for its effect.
                self._evaluate(value, frame)
                owners = frozenset(one for one in self._evaluate(operand, frame) if isinstance(one, Owned))
                self._effects.mutate(owners, Mutation.LIKELY)
            case ast.Assign(targets, value):
                result = self._evaluate(value, frame)
                for target in targets:
                    self._assign(target, result, frame)
            case ast.AnnAssign(target, value=value):
                if value:
                    self._assign(target, self._evaluate(value, frame), frame)
            case ast.AugAssign(target, value=value):
                current = self._evaluate(target, frame)
                self._effects.mutate(current, Mutation.CERTAIN if current & _SHARED_CONTAINERS else Mutation.LIKELY)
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
                with self._branch():
                    self._assign(target, item, frame)
                    self._run_all([*body, *otherwise], frame)
            case ast.withitem(manager, target):
                entered = self._evaluate(manager, frame)
                self._effects.mutate(entered, Mutation.POSSIBLE)
                for method in ("__enter__", "__exit__"):
                    entered |= self._call_methods(method, entered, [], {})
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
                    with self._branch():
                        for name in syntax.bound_names(case.pattern):
                            self._bind(name, matched | refs.member(matched, "[]"), frame)
                        self._run(case, frame)
            case ast.expr():
                self._evaluate(node, frame)
            case _:
                if isinstance(node, ast.ExceptHandler) and node.name:
                    self._bind(node.name, NOTHING, frame)
                self._run_all(list(ast.iter_child_nodes(node)), frame)

    def _run_all(self, nodes: Sequence[ast.AST], frame: CallFrame) -> None:
        for node in nodes:
            self._run(node, frame)

    def _run_one_of(self, branches: Sequence[Sequence[ast.AST]], frame: CallFrame) -> None:
        replaced = []
        for branch in branches:
            with self._branch():
                self._run_all(branch, frame)
                replaced.append(self._effects.replaces)
        self._effects.replaces = set.intersection(*replaced)

    @contextlib.contextmanager
    def _branch(self) -> Iterator[None]:
        """Follow code that may not have run."""
        before, self._effects.replaces = self._effects.replaces, set(self._effects.replaces)
        self._branches += 1
        yield
        self._branches -= 1
        self._effects.replaces = before

    def _import(self, node: syntax.Import, frame: CallFrame) -> None:
        try:
            parts = self._file.imports(node)
        except UnshippableError:
            parts = [(alias, alias.name) for alias in node.names]
        for alias, full_name in parts:
            name, binds_package = syntax.imported_name(alias), isinstance(node, ast.Import) and not alias.asname
            library = AIRFLOW if builds_on_airflow(full_name) else Imported(name if binds_package else full_name)
            # `import a.b` adds to an earlier `import a.c`, and does not replace it.
            with self._branch() if binds_package else contextlib.nullcontext():
                self._bind(name, frozenset({library}), frame, is_import=True)

    def _define(self, node: syntax.Definition | ast.ClassDef, frame: CallFrame) -> None:
        decorators = [(decorator, self._callee(decorator, frame)) for decorator in node.decorator_list]
        value = self._define_class(node, frame) if isinstance(node, ast.ClassDef) else self._function(node, frame)
        if node in self._file.enclosing or (node is self._file.definition and isinstance(node, syntax.Definition)):
            # A factory's body is among the file's statements already, and a call of the job's function makes a task.
            value = frozenset({AIRFLOW})
        if frame.is_class:
            self._methods.setdefault(node.name, set()).update(one for one in value if isinstance(one, Code))
        for decorator, (name, callee, receiver) in reversed(decorators):
            result = self._call(name, callee, receiver, [value], {}, is_command=False)
            if isinstance(decorator, ast.Call):
                _, callee, receiver = self._callee(decorator.func, frame)
            if AIRFLOW not in callee:
                self._effects.mutate(frozenset(one for one in receiver if isinstance(one, Owned)), Mutation.CERTAIN)
                self._effects.library_commands |= {one.name for one in callee if isinstance(one, Imported)}
            is_task = AIRFLOW in result and not syntax.words([decorator]) & _BUILDS_TASKS
            value = result if is_task else result | value
        self._bind(node.name, value, frame)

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
            self._call_methods("__set_name__", NOTHING, [], {})
        self._effects.library_bases |= {one.name for one in bases if isinstance(one, Imported)}
        if self._lists_subclasses:
            self._effects.mutate(bases, Mutation.LIKELY)
        for ancestor in refs.ancestry(bases):
            is_metaclass = any(
                isinstance(one, Imported) and one.name.endswith(("type", "Meta")) for one in ancestor.bases
            )
            for hook in ("__init_subclass__", *(_CONSTRUCTORS if is_metaclass else ())):
                self._enter_all(ancestor.frame.variables.get(hook, NOTHING), [bases], {})
        inherited = frozenset(one for one in bases if isinstance(one, Owned))
        attributes = refs.union(body.variables.values())
        owned = frozenset(one for one in attributes if isinstance(one, Owned))
        return frozenset({Code(node, body, bases)}) | refs.holding(refs.uncertain(inherited | owned))

    # Expressions

    def _evaluate(self, node: ast.expr, frame: CallFrame) -> References:
        match node:
            case ast.Name(name):
                return self._load(name, frame)
            case ast.Constant(str(text)):
                self._effects.words.add(text)
            case ast.Subscript(owner, ast.Name("__name__")) if ast.unparse(owner).endswith("modules"):
                self._evaluate(owner, frame)
                return frozenset({NAMESPACE})
            case ast.Attribute(owner, name):
                return self._member(self._evaluate(owner, frame), name, frame)
            case ast.Subscript(owner, index):
                self._evaluate(index, frame)
                owners, key = self._evaluate(owner, frame), _text_of(index)
                return self._load(key, self._scopes[0]) if key and NAMESPACE in owners else refs.member(owners, "[]")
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
        with self._branch() if isinstance(node, ast.IfExp | ast.BoolOp) else contextlib.nullcontext():
            parts = refs.union([self._evaluate(child, frame) for child in children])
        if isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict):
            return refs.holding(parts)
        if isinstance(node, ast.Yield):
            frame.returned |= parts | refs.holding(parts)
        if isinstance(node, ast.BinOp):
            return refs.holding(refs.uncertain(parts))
        return parts if isinstance(node, ast.IfExp | ast.BoolOp | ast.Await) else NOTHING

    def _member(self, owners: References, name: str, frame: CallFrame) -> References:
        if NAMESPACE in owners and not hasattr(dict, name):
            return self._load(name, self._scopes[0])
        found = refs.member(owners, name)
        for method in self._methods.get(name, ()):
            if _decorator_names(method) & {"property", "cached_property"}:
                found |= self._enter(method, [owners], {})
        return found

    def _iterate(self, node: ast.expr, frame: CallFrame) -> References:
        items = self._evaluate(node, frame)
        self._effects.mutate(items, Mutation.PASSED)
        return refs.member(items, "[]")

    def _comprehend(self, node: syntax.Comprehension, frame: CallFrame) -> References:
        inner = CallFrame(frame.depth, frame)
        with self._branch():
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
            return node.attr, self._member(owners, node.attr, frame), receiver
        callee = self._evaluate(node, frame)
        names = sorted(one.name.rpartition(".")[2] for one in callee if isinstance(one, Imported))
        is_code = any(isinstance(one, Code | Imported) for one in callee)
        return names[0] if names else "__call__", callee, NOTHING if is_code else callee

    def _evaluate_call(self, node: ast.Call, frame: CallFrame, *, is_command: bool) -> References:
        name, callee, receiver = self._callee(node.func, frame)
        arguments = [self._evaluate(argument, frame) for argument in node.args]
        keywords = {keyword.arg or "**": self._evaluate(keyword.value, frame) for keyword in node.keywords}
        self._effects.words.update(keywords)
        texts = [_text_of(argument) for argument in node.args]
        match name if Imported(f"builtins.{name}") in callee else None, arguments, texts:
            case "globals", [], _:
                return frozenset({NAMESPACE})
            case "vars" | "locals", [], _ if frame is self._scopes[0]:
                return frozenset({NAMESPACE})
            case "vars", [owners], _:
                return owners
            case "super", _, _ if frame.variables:
                return next(iter(frame.variables.values())) | frozenset(refs.ancestry(frame.bases))
            case "getattr", [owners, *_], [_, key, *_]:
                return self._member(owners, key, frame) if key else refs.member(owners, "[]")
            case "setattr", [owners, _, value], [_, key, _]:
                self._store(owners, key, value)
                return NOTHING
            case "exec" | "eval", _, [str(code)]:
                with contextlib.suppress(SyntaxError):
                    self._run_all(ast.parse(code.strip()).body, frame)
                return NOTHING
            case "exec", _, _:
                self._effects.binds_by_computed_name = True
        return self._call(name, callee, receiver, arguments, keywords, is_command=is_command)

    def _call(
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
            self._enter_all(functions, arguments, keywords)
        result = self._enter_all(own, arguments, keywords)
        if any(map(_keeps_state, own)):
            self._effects.mutate(callee - own, Mutation.LIKELY)
        if AIRFLOW in callee:
            self._effects.calls_airflow = True
            # Airflow does not change its arguments, but the receiver may be data that came from it.
            calls.estimate(self._effects, name, NOTHING, receiver, [], is_command=False)
            return result | {AIRFLOW}
        if own and not receiver:
            return result
        result |= self._call_methods(name, receiver, arguments, keywords)
        if name in _CALLS_ITS_ARGUMENT:
            self._enter_all(refs.union(given), [refs.member(refs.union(given), "[]")], {})
        if is_command:
            self._keep_in(receiver, refs.union(given))
        return result | calls.estimate(self._effects, name, callee, receiver, given, is_command)

    def _call_methods(
        self, name: str, receiver: References, arguments: list[References], keywords: Mapping[str, References]
    ) -> References:
        """Follow every method of that name in the file, since the source does not tell an object's class."""
        if receiver and all(isinstance(one, Imported) for one in receiver):
            return NOTHING
        results, methods = [], list(self._methods.get(name, ()))
        if name in (*_CONSTRUCTORS, "__init_subclass__"):
            # Most classes have these, and they are called only on `super()` or on a class that is named.
            inherited = refs.union(one.frame.variables.get(name, NOTHING) for one in refs.ancestry(receiver))
            methods = [method for method in methods if method in inherited]
        for method in methods:
            is_static = "staticmethod" in _decorator_names(method)
            results.append(self._enter(method, arguments if is_static else [receiver, *arguments], keywords))
        return refs.union(results)

    def _enter_all(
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
        self._effects.calls.add(node)
        self._stack.append(node)
        with self._branch():
            self._run_all(body, frame)
        self._stack.pop()
        return frame.returned

    def _construct(self, code: Code, arguments: list[References], keywords: Mapping[str, References]) -> References:
        """An instance reaches its classes' attributes, so ``self.instances.append(self)`` may change a class."""
        classes = list(refs.ancestry(frozenset({code})))
        owners = [self._owner(getattr(one.node, "name", ""), one.frame) for one in classes]
        variables = [owner for owner in owners if isinstance(owner, Variable) and owner in self._aliases]
        with_state = [one for one in classes for part in ast.iter_child_nodes(one.node) if _is_shared_state(part)]
        instance = refs.holding(frozenset(Owned(one, is_certain=False) for one in variables if with_state))
        for one in classes:
            for constructor in _CONSTRUCTORS:
                self._enter_all(one.frame.variables.get(constructor, NOTHING), [instance, *arguments], keywords)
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


def _text_of(node: ast.expr) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _is_shared_state(node: ast.AST) -> bool:
    """Whether a statement in a class body makes an attribute that all instances share and can change."""
    match node:
        case ast.Assign(value=value):
            return not isinstance(value, ast.Constant)
        case ast.AnnAssign(annotation=annotation, value=value):
            return "ClassVar" in ast.unparse(annotation) or isinstance(value, ast.List | ast.Dict | ast.Set)
    return False
