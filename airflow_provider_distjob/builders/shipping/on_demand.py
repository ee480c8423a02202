"""Sends the definitions that code finds by name at run time, through pickle or ``globals()``, and not in its source."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.assembly import Assembler
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, is_airflow_object
from airflow_provider_distjob.builders.shipping.selection import Need, Selection
from airflow_provider_distjob.builders.shipping.source_file import UNKNOWN, Variable
from airflow_provider_distjob.builders.shipping.unpickling import DAG_MODULE_PREFIX

_MAY_UNPICKLE = re.compile(r"\w*([lL]oad|[pP]ickle|restore|resume|deserialize)\w*|shelve|dill|joblib|from_pretrained")
_UNPICKLERS = {"pickle", "cloudpickle", "dill", "joblib", "read_pickle", "weights_only"}
_TEXT_FORMATS = {"json", "yaml", "toml", "tomllib"}


def on_demand_statements(
    selection: Selection, rules: ModuleRules, replacements: Mapping[ast.expr, str]
) -> tuple[list[str], list[str]]:
    """The statements to put at the start and at the end of the shipped module."""
    file = selection.program.file
    nodes = [node for one, need in selection.statements.items() if need is Need.REQUIRED for node in ast.walk(one.node)]
    looks_up_names = any(map(_looks_up_names, nodes))
    # The user's own modules are not read, so any of them may be what loads a checkpoint.
    if not (looks_up_names or any(map(_may_unpickle, nodes)) or any(map(rules.is_in_code, selection.libraries()))):
        return [], []
    definitions = {}
    for variable in _candidates(selection, everything=looks_up_names):
        extended = selection.copy()
        error = extended.attempt(extended.add_variable, variable, file.end, Need.OPTIONAL)
        if not error and not _disturbs(extended, selection):
            fragments = Assembler(extended, replacements).fragments(beyond=selection)
            definitions[variable.name] = [fragment.text for fragment in fragments]
        elif looks_up_names or (inspect.isclass(file.value(variable)) and selection.words() & _UNPICKLERS):
            selection.warn(
                selection.program.binders(variable)[-1],
                f"defines {variable.name}, which the job will not find if it looks that name up, as pickle does. "
                "If it is needed, name it in the function",
            )
    name = str(file.globals.get("__name__"))
    # Airflow's name for a DAG file holds a hash of its path, which differs between versions of a bundle.
    pattern = re.sub(f"^{DAG_MODULE_PREFIX}[0-9a-f]{{40}}", f"{DAG_MODULE_PREFIX}[0-9a-f]+", re.escape(name))
    last = [f"_distjob_define_all({list(definitions)!r})"] if looks_up_names else []
    return [f"_distjob_on_demand({pattern!r}, {definitions!r})"], last


def _may_unpickle(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ast.Name(owner)) if owner in _TEXT_FORMATS:
            return False
        case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word):
            return bool(_MAY_UNPICKLE.fullmatch(word))
    return False


def _looks_up_names(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("globals" | "eval" | "exec")):
            return True
        case ast.Subscript(slice=ast.Name("__name__")) | ast.Call(
            ast.Attribute(attr="import_module"), [ast.Name("__name__")]
        ):
            return True
    return False


def _candidates(selection: Selection, *, everything: bool) -> Iterator[Variable]:
    """A pickle names classes, and functions that the file passes around as values."""
    program, file = selection.program, selection.program.file
    passed = _names_passed_as_values(file.tree)
    for variable in sorted({variable for effects in program.effects.values() for variable in effects.binds}):
        value, last = file.value(variable), program.binders(variable)[-1]
        is_sent = (
            last in selection.statements or variable in selection.values or (last, variable.name) in selection.imports
        )
        if is_sent or is_airflow_object(value) or last.node in file.enclosing or last.header_names is not None:
            continue
        is_function = inspect.isfunction(value) and variable.name in passed
        is_class = inspect.isclass(value) or isinstance(last.node, ast.ClassDef)
        if (everything and value is not UNKNOWN) or ((is_function or is_class) and not program.is_imported(variable)):
            yield variable


def _names_passed_as_values(tree: ast.Module) -> set[str]:
    nodes = list(ast.walk(tree))
    used_otherwise = {node.func for node in nodes if isinstance(node, ast.Call)}
    used_otherwise |= {
        node.value for node in nodes if isinstance(node, ast.keyword) and re.search("callable|callback", node.arg or "")
    }
    used_otherwise |= {one for node in nodes if isinstance(node, syntax.Definition) for one in node.decorator_list}
    return {node.id for node in nodes if isinstance(node, ast.Name) and node not in used_otherwise}


def _disturbs(extended: Selection, selection: Selection) -> bool:
    """Whether running the further statements later would take a variable of the function back to an earlier value."""
    further = extended.statements.keys() - selection.statements.keys()
    bound = {variable for statement in further for variable in selection.program.effects[statement].binds}
    used = {variable for statement in selection.statements for variable in selection.program.effects[statement].binds}
    return bool(bound & (used | selection.values.keys()))
