"""What running a statement does to the file's variables and to libraries."""

import ast
import enum
from dataclasses import dataclass, field

from airflow_provider_distjob.builders.shipping.references import (
    NAMESPACE,
    Holder,
    Imported,
    Owned,
    References,
    uncertain,
)
from airflow_provider_distjob.builders.shipping.source_file import Variable


class Mutation(enum.IntEnum):
    """How strong the evidence is that a statement changes an object."""

    NONE = 0
    PASSED = 1
    """It is an argument of a library's function, whose result is used."""
    POSSIBLE = 2
    """A method is called, and the result is used."""
    LIKELY = 3
    """A call whose result is thrown away involves it."""
    CERTAIN = 4
    """An attribute or item is assigned, or a method such as ``append`` is called."""


@dataclass
class Effects:
    """The effects of one statement, including those of the file's functions that it calls."""

    reads: set[Variable] = field(default_factory=set)
    binds: set[Variable] = field(default_factory=set)
    replaces: set[Variable] = field(default_factory=set)
    """The variables that it binds whichever branch it takes, so that their earlier values no longer matter."""
    mutates: dict[Variable, Mutation] = field(default_factory=dict)
    binds_by_computed_name: bool = False
    calls: set[ast.AST] = field(default_factory=set)
    """The file's functions that it runs."""
    calls_airflow: bool = False
    library_calls: set[str] = field(default_factory=set)
    library_commands: set[str] = field(default_factory=set)
    """The calls that are made for their effect: their result is thrown away, or they are decorators."""
    method_commands: set[str] = field(default_factory=set)
    """The methods of other objects that are called for their effect, apart from those of containers."""
    library_writes: set[str] = field(default_factory=set)
    library_bases: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)
    """The strings and keyword names in the code that runs, among which are the keys that it writes."""

    def mutate(self, references: References, evidence: Mutation) -> None:
        for one in references:
            if isinstance(one, Owned):
                capped = evidence if one.is_certain else min(evidence, Mutation.LIKELY)
                self.mutates[one.variable] = max(capped, self.mutation_of(one.variable))
            elif isinstance(one, Holder) and evidence < Mutation.CERTAIN:
                # An unknown method may change what its object holds, as an optimizer changes a model.
                self.mutate(uncertain(one.contents), evidence)
            elif one == NAMESPACE:
                self.binds_by_computed_name |= evidence is Mutation.CERTAIN
            elif isinstance(one, Imported) and evidence is Mutation.CERTAIN:
                self.library_writes.add(one.name)

    def mutation_of(self, variable: Variable) -> Mutation:
        return self.mutates.get(variable, Mutation.NONE)

    def writes(self, variable: Variable) -> bool:
        return variable in self.binds or self.mutation_of(variable) >= Mutation.LIKELY
