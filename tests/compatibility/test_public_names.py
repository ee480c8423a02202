"""A release's names stay. `python -m tests.compatibility.test_public_names` prints today's, to add to the list."""

import enum
import importlib
import inspect
import itertools
import re
from pathlib import Path

MODULES = "operators sensors hooks triggers decorators builders spec sizing runtime exceptions".split()  # noqa: SIM905
# Airflow calls these; and a reference is passed on whole.
NOT_PROMISED = re.compile(
    r"\.(render_template|resume_execution|on_kill|cleanup)\b|(Scale|Capacity)Trigger\("
    r"|JobRef\.(location|nonce|max_generation|detached|is_function|secrets|owner|next_generation|previous_generation)"
    r"|JobRef\.gpus|\.get_openlineage_"
)
LISTED = Path(__file__).with_name("public_names.txt")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("airflow_provider_distjob")


def parameters(path, function):
    """A line for each, so that adding one removes no line."""
    yield path
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        if position or one.name not in ("self", "cls"):
            place = f"{position}: " if one.kind is one.POSITIONAL_OR_KEYWORD else ""
            yield f"{path}({place}{one.replace(annotation=one.empty)})"


def members(path, own):
    yield path
    if issubclass(own, Exception):
        yield from (f"{path} is a {base.__name__}" for base in own.__bases__)
    if issubclass(own, enum.Enum):
        yield from (f"{path}.{one.name} = {one.value!r}" for one in own)
    yield from (f"{path}.{name}" for name in getattr(own, "model_fields", ()))
    for base in filter(is_ours, own.__mro__):
        for name in vars(base):
            member = getattr(base, name, None)
            if name == "__init__" or not name.startswith("_"):
                if inspect.isroutine(member) and is_ours(member):
                    yield from parameters(f"{path}.{name}".removesuffix(".__init__"), member)
                elif isinstance(member, property):
                    yield f"{path}.{name}"


def names():
    from airflow_provider_distjob.cli import commands

    for module_name in MODULES:
        module = importlib.import_module(f"airflow_provider_distjob.{module_name}")
        for name in module.__all__:
            thing = getattr(module, name)
            found = (members if inspect.isclass(thing) else parameters)(f"{module_name}.{name}", thing)
            yield from itertools.filterfalse(NOT_PROMISED.search, found)
    for command in commands()[0].subcommands:
        yield from (f"airflow distjob {command.name} {flag}" for arg in command.args for flag in arg.flags)


def test_nothing_public_is_lost_and_nothing_becomes_public_unnoticed():
    listed, today = set(LISTED.read_text().splitlines()), set(names())
    assert sorted(listed - today) == [], "programs written against a release would break"
    assert sorted(today - listed) == [], f"add these to {LISTED.name}, if they are meant to be public for good"


if __name__ == "__main__":
    print(*sorted(set(names())), sep="\n")
