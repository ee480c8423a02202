"""What each name refers to at the point that tracing has reached."""

import contextlib
from collections.abc import Iterator

from airflow_provider_distjob.builders.shipping import references as refs
from airflow_provider_distjob.builders.shipping.effects import Effects, Mutation
from airflow_provider_distjob.builders.shipping.references import (
    NAMESPACE,
    NOTHING,
    CallFrame,
    Imported,
    Owned,
    References,
)
from airflow_provider_distjob.builders.shipping.source_file import SourceFile, Variable


class TraceState:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self.scopes = [CallFrame(depth) for depth in range(len(file.enclosing) + 1)]
        self.aliases: dict[Variable, References] = {}
        self.effects = Effects()
        """Those of the statement that is being traced."""
        self._branches = 0

    def owner(self, name: str, frame: CallFrame) -> CallFrame | Variable:
        while frame.parent:
            if name in frame.global_names:
                return Variable(0, name)
            if name in frame.variables:
                return frame
            frame = frame.parent
        return self._file.variable(name, frame.depth)

    def load(self, name: str, frame: CallFrame) -> References:
        owner = self.owner(name, frame)
        if isinstance(owner, CallFrame):
            return owner.variables[name]
        if owner not in self.effects.replaces:
            self.effects.reads.add(owner)
        if owner not in self.aliases:
            return frozenset({Imported(f"builtins.{name}")})
        return self.aliases[owner]

    def bind(self, name: str, value: References, frame: CallFrame, *, is_import: bool = False) -> None:
        owner = frame if frame.is_class else self.owner(name, frame)
        if isinstance(owner, CallFrame):
            owner.variables[name] = owner.variables.get(name, NOTHING) | value
            return
        self.effects.binds.add(owner)
        self.effects.replaces.add(owner)
        earlier = self.aliases.get(owner, NOTHING) if self._branches else NOTHING
        self.aliases[owner] = earlier | value | (NOTHING if is_import else {Owned(owner)})

    def store(self, owners: References, key: str | None, value: References) -> None:
        if key is not None:
            self.effects.words.add(key)
        if NAMESPACE in owners and key is not None:
            self.bind(key, value, self.scopes[0])
            return
        self.effects.mutate(owners, Mutation.CERTAIN)
        self.keep_in(owners, value)

    def keep_in(self, owners: References, value: References) -> None:
        for owner in owners:
            if isinstance(owner, Owned):
                self.aliases[owner.variable] |= refs.holding(refs.uncertain(value))

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Follow code that may not have run."""
        before, self.effects.replaces = self.effects.replaces, set(self.effects.replaces)
        self._branches += 1
        yield
        self._branches -= 1
        self.effects.replaces = before
