"""Sends the statements that set up the process, such as ``torch.manual_seed(0)``, and names those that stay behind.

The function does not name these statements, so they are told from the rest by what they do to libraries.
"""

import ast
import os
import re
import sys

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.effects import Effects
from airflow_provider_distjob.builders.shipping.modules import ModuleRules, builds_on_airflow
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
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH|_UR[IL]$|DSN|CONN", re.IGNORECASE)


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
        seeds = {name for name in settings if _SEED.fullmatch(name.rpartition(".")[2])}
        is_seeded |= bool(seeds)
        if "sys.path" in settings and (local := sorted(filter(rules.is_only_on_this_machine, libraries))):
            selection.warn(
                statement,
                f"changes sys.path, where a job on another machine may not find {', '.join(local)}. Send it with code",
            )
        if environment_variables(statement, effects):
            _add_environment_change(selection, statement, words)
        elif settings:
            is_read = bool(effects.library_writes and _assigned_keys(statement) & words)
            is_used = any(name.partition(".")[0] in libraries for name in settings)
            _add_setting(selection, statement, matters=is_used and (bool(seeds) or is_read))
        elif is_seeded and any(map(_DRAW.fullmatch, effects.library_calls)):
            # Each draw moves the generator on, which decides the numbers that the function gets.
            _add_setting(selection, statement, matters=False)
        elif _is_bare_import_block(statement.node) and not {one.name for one in effects.binds} & read_somewhere:
            selection.attempt(selection.add_statement, statement, Need.OPTIONAL)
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


def _add_setting(selection: Selection, statement: Statement, *, matters: bool) -> None:
    """``matters`` means that the result would be wrong without it."""
    if error := selection.attempt(selection.add_statement, statement, Need.REQUIRED if matters else Need.OPTIONAL):
        if matters:
            raise UnshippableError(f"it relies on what this line sets, but {error}", statement.line)
        selection.warn(statement, f"changes the process but does not run in the job: {error}")


def _add_environment_change(selection: Selection, statement: Statement, words: set[str]) -> None:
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
    if not selection.attempt(selection.add_statement, statement, Need.OPTIONAL):
        return
    # The value comes from Airflow. Like a constant, it is sent if the code names it, unless it looks like a secret.
    named = (variables & words & os.environ.keys()) - program.job_variables
    sent = {name for name in named if not _SECRET.search(name)}
    if sent:
        selection.environment[statement] = {name: os.environ[name] for name in sorted(sent)}
    if sent != variables - {""} or not sent:
        selection.warn(
            statement,
            "sets the environment from something that the job lacks, so only a job on this machine inherits it. "
            "Pass the variable in envs or secret_envs",
        )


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
