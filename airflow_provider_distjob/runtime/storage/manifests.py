"""What a checkpoint is made of, and how the parts from several machines add up to one. Nothing here does I/O.

Each machine has its own copy of the checkpoint folder, and lists it in a *part*. A checkpoint is the union of the parts
that have the same *label*, and exists only once every node that must contribute has done so.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

VERSION = 1

# The kinds of label. A commit has its number, and an autosave has the number of its interval since the epoch. A part
# that is labelled as a success lists no files: it only tells other machines that ranks have succeeded.
COMMIT, AUTOSAVE, END, SUCCESS = "commit", "autosave", "end", "success"

COMMITS_PER_PROCESS = 2**32
"""A commit's number is the count of its rank's processes times this, plus the count of that process's commits."""


class Label(NamedTuple):
    kind: str
    number: int = 0


class Member(NamedTuple):
    """A node that has a checkpoint folder."""

    name: str
    ranks: int
    decides: bool


class Coverage(NamedTuple):
    """How many nodes a part speaks for."""

    nodes: int = 0
    with_ranks: int = 0
    succeeded: int = 0
    """The deciding nodes whose work has succeeded."""

    @classmethod
    def of(cls, members: Iterable[Member], succeeded: int = 0) -> Coverage:
        ranks = [member.ranks for member in members]
        return cls(len(ranks), len(list(filter(None, ranks))), succeeded)

    def is_complete(self, label: Label, members: Iterable[Member]) -> bool:
        """Only ranks commit, so a commit does not wait for a node that has none."""
        everyone = Coverage.of(members)
        return self.with_ranks >= everyone.with_ranks if label.kind == COMMIT else self.nodes >= everyone.nodes


class StoredFile(NamedTuple):
    key: str
    """The object that holds its content. Empty for a link and for an empty file."""
    size: int
    sha256: str
    mode: int
    modified: float
    link: str = ""
    """Where it points, if it is a symbolic link."""


class Part(NamedTuple):
    time: float
    batch: int
    """Counts this machine's uploads. Later parts use only this part's objects, or those of later batches."""
    files: Mapping[str, StoredFile]
    written: Mapping[str, float]
    """When each file was written. One that was only restored is not listed."""
    deleted: Mapping[str, float]
    """The files and folders that are gone from this machine, each with the time at which it was last seen."""

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict(), "files": files_to_dict(self.files)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Part:
        return cls(data["time"], data["batch"], files_from_dict(data["files"]), data["written"], data["deleted"])


def files_to_dict(files: Mapping[str, StoredFile]) -> dict[str, Any]:
    return {path: {name: value for name, value in one._asdict().items() if value} for path, one in files.items()}


def files_from_dict(data: Mapping[str, Any]) -> dict[str, StoredFile]:
    blank = StoredFile("", 0, "", 0, 0)
    return {path: blank._replace(**fields) for path, fields in data.items()}


def merge(parts: Sequence[Part]) -> dict[str, StoredFile]:
    """The files that the folder would hold if all machines had shared it: the last write or deletion of each wins."""
    newest: dict[str, tuple[float, StoredFile]] = {}
    deleted: dict[str, float] = {}
    for part in parts:
        for path, file in part.files.items():
            written = part.written.get(path, 0)
            if path not in newest or written > newest[path][0]:
                newest[path] = written, file
        for path, last_seen in part.deleted.items():
            deleted[path] = max(last_seen, deleted.get(path, 0))
    return {
        path: file
        for path, (written, file) in sorted(newest.items())
        if all(deleted.get(one, -1) < written for one in [path, *parents_of(path)])
    }


def added_to(earlier: Mapping[str, StoredFile], parts: Sequence[Part]) -> dict[str, StoredFile]:
    """An earlier checkpoint with the parts' own changes. What a machine restored long ago may have been pruned."""
    changes = [part._replace(files={path: part.files[path] for path in part.written}) for part in parts]
    return merge([Part(0, 0, earlier, {path: file.modified for path, file in earlier.items()}, {}), *changes])


def have_same_content(one: Mapping[str, StoredFile], other: Mapping[str, StoredFile]) -> bool:
    def content(files: Mapping[str, StoredFile]) -> dict[str, tuple[str, int, str]]:
        return {path: (file.sha256, file.mode, file.link) for path, file in files.items()}

    return content(one) == content(other)


def parents_of(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents][:-1]


def worth_uploading(waiting: Sequence[Label]) -> list[Label]:
    """Which labels to keep when uploads fall behind: the newest, and the one that other machines are likeliest to keep.

    Machines fall behind by different amounts. If each kept just its newest, they might never upload the same one. A
    number that is divisible by a high power of two is kept by them all.
    """
    ends = [label for label in waiting if label.kind == END]
    earlier = [label for label in waiting if label.kind != END]
    earlier = [label for label in earlier if label.kind == earlier[-1].kind]
    if not earlier:
        return ends[-1:]
    if ends:
        # A stop has little time. The newest commit still matters, since another machine may have no last part.
        return [*([earlier[-1]] if earlier[-1].kind == COMMIT else []), ends[-1]]
    roundest = max(reversed(earlier), key=lambda one: [n & -n for n in divmod(one.number, COMMITS_PER_PROCESS)][::-1])
    return list(dict.fromkeys([roundest, earlier[-1]]))
