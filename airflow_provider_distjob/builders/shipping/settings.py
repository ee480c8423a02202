"""Sends the statements that set up the process, such as ``torch.manual_seed(0)``, and names those that stay behind.

The function does not name these statements, so they are told from the rest by what they do to libraries.
"""

import ast
import os
import re
import sys

from airflow_provider_distjob.builders.shipping import calls, hazards, syntax
from airflow_provider_distjob.builders.shipping.effects import Effects
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, builds_on_airflow
from airflow_provider_distjob.builders.shipping.program import Program
from airflow_provider_distjob.builders.shipping.selection import Need, Selection
from airflow_provider_distjob.builders.shipping.source_file import Statement, UnshippableError

_SETTING = re.compile(
    r"(\w+_)?seed(_\w+)?|set(?!up$)\w+|use(_\w+)?|(en|dis)able\w*|(un)?register\w*|add_safe_globals|install|configure|"
    r"(basic|dict|file)Config|(add|remove)(Handler|Filter|LevelName)|(filter|reset)warnings|simplefilter|"
    r"captureWarnings|putenv|unsetenv|tzset|addsitedir|umask|field_size_limit|add_type|rc|switch_backend|freeze|"
    r"import_module|__import__"
)
_SEED = re.compile(r"(\w+_)?seed(_\w+)?")
_DRAW = re.compile(
    r"(numpy\.)?random\.(?!default_rng)[a-z]\w+|torch\.(rand\w*|normal|bernoulli|multinomial|nn\.[A-Z]\w+)"
)
# How a rank ends and where it works is the job's business.
_NEVER_SENT = ("atexit.", "signal.", "os.chdir", "os.set", "airflow_provider_distjob.")
_ON_EVERY_MACHINE = {"HOME", "PATH"}
_ONLY_INHERITED = "Only a job on this machine inherits the variables that it sets."
_USE_ENVS = "Pass the variable in envs or secret_envs"


def add_settings(selection: Selection, rules: ModuleRules) -> None:
    program = selection.program
    words, is_seeded = selection.words(), False
    libraries = selection.libraries()
    own_libraries = {library for library in libraries if rules.is_in_code(library)}
    read_somewhere = syntax.names(program.file.tree)
    for statement, effects in program.effects.items():
        if isinstance(statement.node, syntax.Import):
            _add_imports_with_effects(selection, statement, read_somewhere, libraries, words)
            continue
        settings = _settings(effects, own_libraries)
        if "sys.path" in settings and (local := sorted(filter(rules.is_only_on_this_machine, libraries))):
            selection.warn(
                statement,
                f"changes sys.path, where a job on another machine may not find {', '.join(local)}. Send it with code",
            )
        if environment_variables(statement, effects):
            _add_environment_change(selection, statement, own_libraries)
        elif settings or (is_seeded and any(map(_DRAW.fullmatch, effects.library_calls))):
            # Each draw moves a seeded generator on, which decides the numbers that the function gets.
            if error := selection.attempt(_add_setting, selection, statement, own_libraries):
                selection.warn(statement, f"changes the process but does not run in the job: {error}")
            else:
                is_seeded |= any(_SEED.fullmatch(name.rpartition(".")[2]) for name in settings)
        elif _is_bare_import_block(statement.node) and not {one.name for one in effects.binds} & read_somewhere:
            if error := selection.attempt(_add_setting, selection, statement, own_libraries):
                selection.warn(statement, f"imports a module that the job does not: {error}")
        elif statement not in selection.statements and (commands := _other_commands(statement, effects)):
            selection.warn(
                statement,
                f"calls {', '.join(commands)}, which runs on the Airflow worker and not in the job. "
                "If the function relies on it, move it into the function",
            )


def environment_variables(statement: Statement, effects: Effects) -> set[str]:
    """The names that a statement may be giving to ``os.environ``. Empty if it does not change the environment."""
    changed = {*effects.library_writes, *effects.library_commands}
    if not any(name.startswith(("os.environ", "os.putenv", "os.unsetenv")) for name in changed):
        return set()
    return _assigned_keys(statement) or effects.words | {""}


def _settings(effects: Effects, own_libraries: set[str]) -> set[str]:
    """What a statement changes in libraries. Any command may change a module of the user's own that the job uses."""
    found = {name for name in effects.library_commands if _SETTING.fullmatch(name.rpartition(".")[2])}
    found |= {name for name in effects.library_calls if _SEED.fullmatch(name.rpartition(".")[2])}
    found |= {
        name for name in effects.library_commands | effects.library_bases if name.partition(".")[0] in own_libraries
    }
    found |= {name for name in effects.library_writes if not name.startswith(("airflow", "builtins.__"))}
    return {name for name in found if not name.startswith(_NEVER_SENT)}


def _other_commands(statement: Statement, effects: Effects) -> list[str]:
    is_definition = isinstance(statement.node, syntax.Definition | ast.ClassDef)
    ran = effects.library_calls & effects.library_commands or {
        name for name in effects.library_commands if "." not in name
    }
    return [] if is_definition else sorted(name for name in ran if not name.startswith("airflow"))


def _assigned_keys(statement: Statement) -> set[str]:
    """The attributes and constant keys that a simple assignment writes."""
    match statement.node:
        case ast.Assign([target]) | ast.AugAssign(target):
            match target:
                case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(str(key))):
                    return {key}
        case ast.Expr(ast.Call(ast.Attribute(attr="setdefault"), [ast.Constant(str(key)), *_])):
            return {key}
    return set()


def _add_setting(selection: Selection, statement: Statement, own_libraries: set[str]) -> None:
    """A statement is sent whole or not at all, so one that does more than set things stays behind."""
    effects = selection.program.effects[statement]
    if statement not in selection.statements and not isinstance(statement.node, syntax.Definition | ast.ClassDef):
        commands = (effects.library_commands | effects.method_commands) - _settings(effects, own_libraries)
        if others := sorted(name for name in commands if not _serves_a_setting(name, effects)):
            raise UnshippableError(
                f"it would also call {', '.join(others)} on every rank. Put the setting in a statement of its own"
            )
    selection.add_statement(statement, Need.OPTIONAL)


def _serves_a_setting(command: str, effects: Effects) -> bool:
    """True for the likes of ``sys.path.append``, ``handler.setLevel`` and a draw, and for the file's own methods."""
    owner, _, name = command.rpartition(".")
    if not owner:
        return bool(_SETTING.fullmatch(name)) or any(getattr(one, "name", "") == name for one in effects.calls)
    is_container = owner in effects.library_writes and calls.mutates(name)
    return is_container or owner in ("builtins", "functools") or bool(_DRAW.fullmatch(command))


def _add_environment_change(selection: Selection, statement: Statement, own_libraries: set[str]) -> None:
    """Send the statement, and never the value that it gave on the worker, which may be a secret under any name."""
    program = selection.program
    effects = program.effects[statement]
    variables = environment_variables(statement, effects)
    tables = [program.file.value(variable) for variable in effects.reads]
    variables |= {key for table in tables if type(table) is dict for key in table if isinstance(key, str)}
    if overruled := sorted(variables & program.job_variables):
        selection.warn(
            statement, f"sets {', '.join(overruled)}, but the job's own value stands. To change it, use envs"
        )
        if variables <= program.job_variables:
            return
    unused = variables - program.words_of_the_job
    if statement not in selection.statements and (secrets := sorted(filter(hazards.is_secret_name, unused))):
        problem = f"{', '.join(secrets)} may be a secret or Airflow's own, and the function does not name it"
    elif error := selection.attempt(_add_setting, selection, statement, own_libraries):
        problem = str(error).partition(". ")[0]
    else:
        if inherited := _read_from_the_worker(program, statement):
            selection.warn(
                statement,
                f"reads {', '.join(inherited)}, whose value on the Airflow worker is not sent to the job. {_USE_ENVS}",
            )
        return
    selection.warn(statement, f"is not sent to the job: {problem}. {_ONLY_INHERITED} {_USE_ENVS}")


def _read_from_the_worker(program: Program, statement: Statement) -> list[str]:
    """The environment variables that a statement reads, and that neither the file nor the task sets."""
    sources = [one for variable in program.effects[statement].reads for one in program.binders(variable)]
    words = {word for one in [statement, *sources] for word in program.effects[one].words}
    if not (read := (words & os.environ.keys()) - program.job_variables - _ON_EVERY_MACHINE):
        return []
    return sorted(read.difference(*(environment_variables(*pair) for pair in program.effects.items())))


def _add_imports_with_effects(
    selection: Selection, statement: Statement, read_somewhere: set[str], libraries: set[str], words: set[str]
) -> None:
    """Send an import whose name the file never reads, or of a submodule that the code reaches by its package."""
    assert isinstance(statement.node, syntax.Import)
    try:
        parts = selection.program.file.imports(statement.node)
    except UnshippableError:
        return
    if statement.node.names[0].name == "*":
        return
    for alias, full_name in parts:
        name, (top, *inner) = syntax.imported_name(alias), full_name.split(".")
        is_submodule = top in libraries and top in words and bool(inner) and inner[0] in words
        is_submodule &= ".".join([top, *inner[:1]]) in sys.modules
        is_unused = name not in read_somewhere and top not in sys.stdlib_module_names
        if not (is_submodule or is_unused) or builds_on_airflow(full_name):
            continue
        if error := selection.attempt(selection.add_import, statement, name, Need.OPTIONAL):
            selection.warn(statement, f"imports {full_name}, which the job does not: {error}")


def _is_bare_import_block(node: ast.stmt) -> bool:
    """True for ``try: import plugin`` with its fallback."""
    body = getattr(node, "body", []) if isinstance(node, ast.Try | ast.If | ast.With) else []
    return bool(body) and all(isinstance(inner, syntax.Import) for inner in body)
