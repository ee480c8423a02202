"""Estimates what a call does when its source is not in the file, from the name of what is called."""

import re
import sys

from airflow_provider_distjob.builders.shipping import references as refs
from airflow_provider_distjob.builders.shipping.effects import Effects, Mutation
from airflow_provider_distjob.builders.shipping.references import Imported, References

_MUTATING_METHOD = re.compile(
    r"append(left)?|extend(left)?|insert|pop(left|item)?|remove|clear|sort|reverse|rotate|setdefault|add|discard|"
    r"(\w+_)?update|subtract|move_to_end|__(set|del)(item|attr)__"
)
_MUTATES_FIRST_ARGUMENT = re.compile(
    r"builtins\.(setattr|delattr|(dict|list|set|object|type)\.(update|append|extend|add|__setattr__))|"
    r"operator\.(setitem|delitem|iadd|ior)|heapq\.heap\w+|bisect\.insort\w*|(numpy\.)?random\.shuffle"
)
_ONLY_OUTPUT = re.compile(
    r"p?print\w*|debug|info|warn|warning|error|exception|critical|log|sleep|(check|assert|validate)(_\w+)?"
)
_ONLY_READS_ARGUMENTS = re.compile(r"dump\w*|save\w*|write\w*")
_COPIES = re.compile(r"\w*copy|clone|_?replace|evolve|asdict|model_dump|dumps|len|str|repr|int|float|bool|format")
_RETURNS_SHARED_STATE = re.compile(r"getLogger|get_logger|getChild|getcontext")
_WRITES_A_FILE = re.compile(r"mkdir|touch|write_text|write_bytes|write|unlink")


def mutates(method: str) -> bool:
    """Whether this is the name of a method by which the usual containers change."""
    return bool(_MUTATING_METHOD.fullmatch(method))


def estimate(
    effects: Effects, name: str, callee: References, receiver: References, arguments: list[References], is_command: bool
) -> References:
    """Record the effects of a call, and return what its result may be.

    :param name: the last part of the callee's name.
    :param receiver: the object whose method is called, or the callable object itself.
    :param is_command: whether the call is made for its effect, and not for its result.
    """
    libraries = {one.name for one in callee if isinstance(one, Imported)}
    is_builtin = any(library.startswith("builtins.") for library in libraries)
    given = refs.union(arguments)
    if _ONLY_OUTPUT.fullmatch(name):
        return refs.NOTHING
    effects.library_calls |= libraries
    if is_command and (not is_builtin or name == "__import__"):
        effects.library_commands |= libraries or ({name} if _WRITES_A_FILE.fullmatch(name) else set())
    if is_command and not libraries and not mutates(name):
        effects.method_commands.add(name)

    if any(map(_MUTATES_FIRST_ARGUMENT.fullmatch, libraries)):
        effects.mutate(refs.union(arguments[:1]), Mutation.CERTAIN)
    elif mutates(name):
        # For a library, `os.remove(path)` and `numpy.add(a, b)` only look like methods of a container.
        effects.mutate(frozenset(one for one in receiver if not _is_module(one)), Mutation.CERTAIN)
    elif not _COPIES.fullmatch(name):
        is_in_place = name.endswith("_") and not name.endswith("__")
        effects.mutate(receiver, Mutation.LIKELY if is_command or is_in_place else Mutation.POSSIBLE)
        may_change_arguments = is_command and not is_builtin and not _ONLY_READS_ARGUMENTS.fullmatch(name)
        effects.mutate(given, Mutation.LIKELY if may_change_arguments or is_in_place else Mutation.PASSED)

    if _COPIES.fullmatch(name):
        return refs.NOTHING
    if _RETURNS_SHARED_STATE.fullmatch(name):
        return frozenset(Imported(f"{library}()") for library in libraries)
    return refs.uncertain(receiver) | refs.holding(refs.uncertain(given))


def _is_module(reference: refs.Reference) -> bool:
    return isinstance(reference, Imported) and reference.name in sys.modules
