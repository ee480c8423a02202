"""Sends the definitions that code finds by name at run time, through pickle or ``globals()``, and not in its source."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.assembly import Assembler
from airflow_provider_distjob.builders.shipping.modules import is_airflow_object
from airflow_provider_distjob.builders.shipping.program import Program
from airflow_provider_distjob.builders.shipping.selection import Need, Selection
from airflow_provider_distjob.builders.shipping.source_file import UNKNOWN, Statement, Variable
from airflow_provider_distjob.builders.shipping.unpickling import DAG_MODULE_PREFIX

_UNPICKLER = re.compile(r"(\w*pickle|dill|joblib)\W+(loads?|Unpickler)$|shelve\.open$|\.read_pickle$")
_AIRFLOW_HOOK = re.compile(r"\w+_callback|default_args|user_defined_\w+|(pre|post)_execute")
_MAX_NAMES_IN_WARNING = 10


def on_demand_statements(selection: Selection, replacements: Mapping[ast.expr, str]) -> tuple[list[str], list[str]]:
    """The statements to put at the start and at the end of the shipped module."""
    program, file = selection.program, selection.program.file
    nodes = [node for one, need in selection.statements.items() if need is Need.REQUIRED for node in ast.walk(one.node)]
    lookups = _lookups(nodes)
    mentioned = {name for word in selection.words() for name in re.findall(r"\w+", word)}
    unpickles = _unpickles(program, nodes)
    sources: dict[str, int] = {}
    definitions: dict[str, list[int]] = {}
    eager, left_out = [], []
    for variable, may_be_pickled in _candidates(selection) if lookups or unpickles else ():
        is_looked_up = None in lookups or (bool(lookups) and variable.name in mentioned)
        is_unpickled = unpickles and may_be_pickled
        if not (is_looked_up or is_unpickled):
            continue
        extended = selection.copy()
        error = extended.attempt(extended.add_variable, variable, file.end, Need.OPTIONAL)
        further = extended.statements.keys() - selection.statements.keys()
        is_unrelated_text = variable.name not in mentioned and _holds_text(program, variable, further)
        is_eager = is_looked_up and not is_unrelated_text and all(_only_defines(program, one) for one in further)
        if error or _disturbs(further, selection) or not (is_eager or is_unpickled):
            left_out.append(variable)
            continue
        fragments = Assembler(extended, replacements).fragments(beyond=selection)
        definitions[variable.name] = [sources.setdefault(fragment.text, len(sources)) for fragment in fragments]
        if is_eager:
            eager.append(variable.name)
    _warn_of_missing(selection, left_out)
    # A library may unpickle an object of a class that the function names, and must then find the class's module.
    if not definitions and not unpickles and not any(isinstance(one.node, ast.ClassDef) for one in file.statements):
        return [], []
    name = str(file.globals.get("__name__"))
    # Airflow's name for a DAG file holds a hash of its path, which differs between versions of a bundle.
    pattern = re.sub(f"^{DAG_MODULE_PREFIX}[0-9a-f]{{40}}", f"{DAG_MODULE_PREFIX}[0-9a-f]+", re.escape(name))
    last = [f"_distjob_define_all({eager!r})"] if eager else []
    return [f"_distjob_on_demand({pattern!r}, {list(sources)!r}, {definitions!r})"], last


def _unpickles(program: Program, nodes: Sequence[ast.AST]) -> bool:
    """Whether code loads objects of any class. ``torch.load`` and ``numpy.load`` do so only when they are told to."""
    full_names = {
        syntax.imported_name(alias): f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        for node in [*(inner for one in program.file.statements for inner in syntax.walk_scope(one.node)), *nodes]
        if isinstance(node, syntax.Import)
        for alias in node.names
    }
    for node in nodes:
        match node:
            case ast.keyword("weights_only", value) if ast.unparse(value) != "True":
                return True
            case ast.keyword("allow_pickle", value) if ast.unparse(value) != "False":
                return True
            case ast.Name() | ast.Attribute():
                root, dot, rest = ast.unparse(node).partition(".")
                if _UNPICKLER.search(full_names.get(root, root) + dot + rest):
                    return True
    return False


def _lookups(nodes: Sequence[ast.AST]) -> set[str | None]:
    """The constant texts that code evaluates or looks up in its module. None stands for one that it computes."""
    keys = {node.value: node.slice for node in nodes if isinstance(node, ast.Subscript)}
    found: list[ast.AST] = []
    for node in nodes:
        match node:
            case ast.Call(ast.Name("eval" | "exec"), [code, *_]):
                found.append(code)
            case ast.Call(ast.Name("globals")):
                found.append(keys.get(node, node))
            case ast.Subscript(slice=ast.Name("__name__")) | ast.Call(
                ast.Attribute(attr="import_module"), [ast.Name("__name__")]
            ):
                found.append(node)
    return {str(node.value) if isinstance(node, ast.Constant) else None for node in found}


def _candidates(selection: Selection) -> Iterator[tuple[Variable, bool]]:
    """The variables that are not sent yet, and whether a pickle can name each.

    A pickle names classes, and functions that the file passes around as values.
    """
    program, file = selection.program, selection.program.file
    nodes = list(ast.walk(file.tree))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    called |= {one for node in nodes if isinstance(node, syntax.Definition) for one in node.decorator_list}
    passed = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
    for_airflow = _handed_to_airflow(program, nodes)
    for variable in sorted({variable for effects in program.effects.values() for variable in effects.binds}):
        value, last = file.value(variable), program.binders(variable)[-1]
        is_sent = (
            last in selection.statements or variable in selection.values or (last, variable.name) in selection.imports
        )
        is_airflows = is_airflow_object(value) or variable.name in for_airflow or last.node in file.enclosing
        if is_sent or is_airflows or last.header_names is not None:
            continue
        is_class = inspect.isclass(value) or isinstance(last.node, ast.ClassDef)
        is_function = inspect.isfunction(value) and variable.name in passed
        if is_class or value is not UNKNOWN:
            yield variable, (is_class or is_function) and not program.is_imported(variable)


def _handed_to_airflow(program: Program, nodes: Sequence[ast.AST]) -> set[str]:
    """The names of callbacks and of all that they use, and those of other functions that are given to Airflow."""
    file = program.file
    hooks: list[ast.AST] = []
    for node in [*nodes, *(inner for decorator in file.dropped_decorators for inner in ast.walk(decorator))]:
        match node:
            case ast.keyword(str(label), value) | ast.Assign([ast.Subscript(slice=ast.Constant(str(label)))], value):
                hooks += [value] if _AIRFLOW_HOOK.fullmatch(label) else []
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                hooks += [one for key, one in pairs if _AIRFLOW_HOOK.fullmatch(str(getattr(key, "value", "")))]
    given: list[ast.AST] = [*file.dropped_decorators]
    for statement, effects in program.effects.items():
        if effects.calls_airflow or statement.header_names is not None:
            given += getattr(statement.node, "decorator_list", getattr(statement.node, "items", [statement.node]))
    behind = _names_behind(program, given, enters_definitions=False)
    functions = {name for name in behind if inspect.isfunction(file.globals.get(name))}
    used = _names_behind(program, hooks, enters_definitions=True)
    imported = {name for name in used | functions if program.is_imported(Variable(0, name))}
    return (used | functions) - imported


def _names_behind(program: Program, nodes: Iterable[ast.AST], *, enters_definitions: bool) -> set[str]:
    """The names in some code, and those in the statements that give them their values."""
    pending, seen = {name for node in nodes for name in syntax.names(node)}, set()
    while pending:
        seen.add(name := pending.pop())
        for depth in range(len(program.file.enclosing) + 1):
            for statement in program.writers(Variable(depth, name)):
                is_definition = isinstance(statement.node, syntax.Definition | ast.ClassDef)
                if statement.header_names is None and (enters_definitions or not is_definition):
                    pending |= syntax.names(statement.node) - seen
    return seen


def _only_defines(program: Program, statement: Statement) -> bool:
    """Whether a statement is an import, a definition or an assignment that has no other effect."""
    if isinstance(statement.node, syntax.Definition | ast.ClassDef):
        return True
    effects = program.effects[statement]
    return program.is_pure(statement) and not effects.library_writes and not effects.method_commands


def _holds_text(program: Program, variable: Variable, statements: Iterable[Statement]) -> bool:
    """Whether a variable is data that is made from strings, other than the keys of dicts."""
    if isinstance(program.binders(variable)[-1].node, syntax.Definition | ast.ClassDef):
        return False
    data = [one.node for one in statements if not isinstance(one.node, syntax.Definition | ast.ClassDef)]
    nodes = [node for statement in data for node in ast.walk(statement)]
    keys = {key for node in nodes if isinstance(node, ast.Dict) for key in node.keys}
    return any(isinstance(one, ast.Constant) and isinstance(one.value, str | bytes) for one in {*nodes} - keys)


def _disturbs(further: Iterable[Statement], selection: Selection) -> bool:
    """Whether running further statements later would take a variable of the function back to an earlier value."""
    bound = {variable for statement in further for variable in selection.program.effects[statement].binds}
    used = {variable for statement in selection.statements for variable in selection.program.effects[statement].binds}
    return bool(bound & (used | selection.values.keys()))


def _warn_of_missing(selection: Selection, variables: Sequence[Variable]) -> None:
    if not variables:
        return
    places = {variable.name: selection.program.binders(variable)[-1] for variable in variables}
    first, *others = sorted(places, key=lambda name: places[name].line)
    text = f"defines {first}, which the job will not find if it looks that name up, as pickle and eval do"
    if others:
        rest = ", ..." if len(others) > _MAX_NAMES_IN_WARNING else ""
        text += f". The same goes for {', '.join(others[:_MAX_NAMES_IN_WARNING])}{rest}"
    selection.warn(places[first], f"{text}. If it is needed, name it in the function")
