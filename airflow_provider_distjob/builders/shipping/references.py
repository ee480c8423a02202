"""What an expression may refer to, as far as the source tells."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from airflow_provider_distjob.builders.shipping import syntax
from airflow_provider_distjob.builders.shipping.source_file import Variable

_MAX_NAME_PARTS = 8


@dataclass(frozen=True)
class Owned:
    """The object of one of the file's variables, or a part of it."""

    variable: Variable
    is_certain: bool = True
    """False if it came out of a call, which may have made a copy."""


@dataclass(frozen=True)
class Imported:
    """A library's object, by its full name, such as ``os.environ``."""

    name: str

    def member(self, name: str) -> "Imported":
        return self if self.name.count(".") >= _MAX_NAME_PARTS else Imported(f"{self.name}.{name}")


@dataclass(frozen=True)
class Holder:
    """A new object that holds others: a list, a dict, or the result of a call that was given them."""

    contents: "References"


@dataclass(eq=False)
class CallFrame:
    """The variables of a call, a class body or a comprehension. A frame without a parent is a scope of the file."""

    depth: int
    parent: "CallFrame | None" = None
    variables: "dict[str, References]" = field(default_factory=dict)
    global_names: set[str] = field(default_factory=set)
    is_class: bool = False
    bases: "References" = frozenset()
    """The base classes, in a class body and in its methods."""
    returned: "References" = frozenset()


@dataclass(frozen=True)
class Code:
    """A function or class of the file."""

    node: syntax.Definition | ast.Lambda | ast.ClassDef
    frame: CallFrame
    bases: "References" = frozenset()


Reference = Owned | Imported | Holder | Code
References = frozenset[Reference]

NOTHING: References = frozenset()
AIRFLOW = Imported("airflow")
NAMESPACE = Imported("builtins.globals()")


def union(groups: Iterable[References]) -> References:
    return NOTHING.union(*groups)


def holding(contents: References) -> References:
    contents -= {AIRFLOW}
    return frozenset({Holder(contents)}) if contents else NOTHING


def uncertain(references: References) -> References:
    """The same objects, or copies of them. Libraries are left out: a call does not hand their state back."""
    return frozenset(
        Owned(one.variable, is_certain=False) if isinstance(one, Owned) else one
        for one in flattened(references)
        if not isinstance(one, Imported)
    )


def flattened(references: References) -> Iterator[Reference]:
    for one in references:
        if isinstance(one, Holder):
            yield from flattened(one.contents)
        else:
            yield one


def member(references: References, name: str) -> References:
    """What an attribute or an item of these objects may be."""
    found: set[Reference] = set()
    for one in references:
        if isinstance(one, Holder):
            found |= one.contents
        elif isinstance(one, Imported):
            found.add(one if one == AIRFLOW or name == "__dict__" else one.member(name))
        elif isinstance(one, Owned):
            found.add(one)
    return frozenset(found)


def ancestry(references: References) -> Iterator[Code]:
    """The file's classes among these, with their base classes and metaclasses."""
    for one in references:
        if isinstance(one, Code) and isinstance(one.node, ast.ClassDef):
            yield one
            yield from ancestry(one.bases)
