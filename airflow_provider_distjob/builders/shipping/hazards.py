"""Recognises the statements that are unsafe to send to a job which has not asked for them.

These are guesses from names. They are used only to hold a statement back, never to decide that a value is safe to send.
"""

import ast
import re
from collections.abc import Callable, Iterator

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.effects import Effects

_SECRET_NAME = re.compile(
    r"^AIRFLOW|(?i:token$|secret|passw|credential|webhook|authorization|apikey|_key(_id)?$|(^|_)url$|"
    r"(^|_)(pass|pwd|pw|pat|auth|dsn|conn|connection)(_|$))"
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s]*:[^/\s]*@")
_EXTERNAL_CALL = re.compile(
    r"(subprocess|requests|httpx|urllib\.request|http\.client|smtplib|ftplib|boto3|paramiko)\..+|"
    r"shutil\.(rmtree|move|copy\w*|chown|\w+_archive)|"
    r"os\.(system|popen|(spawn|exec|kill)\w*|remove\w*|unlink|rmdir|rename\w*|replace|truncate|ch(mod|own)|(sym)?link)|"
    r"unlink|rmdir|write_text|write_bytes"
)


def external_calls(effects: Effects) -> list[str]:
    """The calls that start a process, change files or use the network."""
    return sorted(filter(_EXTERNAL_CALL.fullmatch, effects.library_calls | effects.method_commands))


def is_secret_name(name: str) -> bool:
    """Airflow's own variables count, since they hold its connections and keys."""
    return name.isidentifier() and bool(_SECRET_NAME.search(name))


def secret_labels(statement: ast.stmt, is_text: Callable[[str], bool]) -> set[str]:
    """The names under which a statement seems to hold a secret, as in ``api_key = "..."``.

    :param is_text: tells whether the variable with a given name holds text.
    """

    def has_text(node: ast.AST | None) -> bool:
        match node:
            case ast.Constant(value):
                return isinstance(value, str | bytes) and bool(value)
            case ast.Name(name):
                return is_text(name)
            case ast.JoinedStr() | ast.BinOp() | ast.BoolOp() | ast.IfExp() | ast.Tuple() | ast.List():
                return any(map(has_text, ast.iter_child_nodes(node)))
            case ast.Call(ast.Attribute(attr="getenv" | "get"), [_, default]):
                return has_text(default)
        return False

    found = set()
    for node in ast.walk(statement):
        found |= {label for label, value in _labelled_values(node) if is_secret_name(label) and has_text(value)}
        if isinstance(node, ast.Constant) and _URL_WITH_PASSWORD.search(str(node.value)):
            found.add("a URL with a password")
    return found


def _labelled_values(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    """The values that a node puts under a name, a key or a keyword."""
    match node:
        case ast.Assign(targets, value):
            yield from ((label, value) for label in syntax.words(targets))
        case ast.AnnAssign(target, value=value) | ast.AugAssign(target, value=value):
            yield from ((label, value) for label in syntax.words([target]))
        case ast.keyword(str(label), value) | ast.Tuple([ast.Constant(str(label)), value]):
            yield label, value
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            yield from ((str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant))
        case ast.Call(args=[ast.Constant(str(label)), value]):
            yield label, value
        case ast.Call(ast.Name(label) | ast.Attribute(attr=label), [value]) if label.startswith("set"):
            yield label, value
        case ast.arguments():
            positional = reversed([*node.posonlyargs, *node.args])
            yield from zip((one.arg for one in positional), reversed(node.defaults), strict=False)
            yield from zip((one.arg for one in node.kwonlyargs), node.kw_defaults, strict=True)
