"""How a job is named and found again."""

import contextlib
import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import Field

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec.base import Stored, Value

# Together with the hash, a generation, a role and a replica's number, this keeps a host name under 64 characters.
_STEM_LENGTH = 28
_HASH_LENGTH = 10
_Item = TypeVar("_Item")


class Owner(Value):
    """The task instance that submitted a job."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int
    try_id: str
    """The UUID of the try, which is unique across Airflow installations."""
    max_tries: int
    """Airflow changes this only when the task is cleared."""

    @property
    def task_key(self) -> dict[str, str | int]:
        """The fields that identify the task instance across its tries."""
        return self.model_dump(exclude={"try_id", "max_tries"})


class GpuRequest(Value):
    """A job with ``n`` workers has ``fixed + n * per_worker`` GPUs."""

    fixed: int = 0
    per_worker: int = 0
    """Zero unless the job can be resized."""


class JobRef(Stored):
    """Names a job, wherever it runs. Tasks pass it on as a dict: the XCom ``job_ref``. It holds no secret.

    Public are ``name``, ``backend``, ``conn_id``, ``generation`` and ``submission``. Pass the rest on as it is.
    """

    described_as: ClassVar[str] = "job reference"
    SAME_EVERYWHERE: ClassVar[tuple[str, ...]] = (
        *("name", "nonce", "generation", "max_generation", "moves", "may_move", "detached", "owner"),
    )
    """The fields that do not depend on the place."""

    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")]
    backend: str
    conn_id: str | None = None
    """None for this machine."""
    location: dict[str, str] = {}
    """Where the backend put it: a host and a folder, or a namespace."""
    nonce: Annotated[str, Field(pattern=r"^[0-9a-f]+$")]
    """Marks the job's messages in its output."""
    generation: int = 0
    """How often the job has been submitted again, after a preemption or to move."""
    max_generation: int = 0
    moves: int = 0
    """How many of its generations were withdrawn, or refused by a place. Each has raised ``max_generation`` too."""
    may_move: bool = False
    """Whether a later generation may be at another connection."""
    detached: bool = False
    """Whether it was submitted with ``wait_for_completion=False``."""
    is_function: bool = False
    secrets: tuple[str, ...] = ()
    """The references of its ``secret_envs``, so that whoever shows its output can mask their values."""
    gpus: GpuRequest | None = None
    """None if it is not known how many the job uses."""
    owner: Owner | None = None
    """None for a job that was submitted through the hook or the command line."""

    @property
    def submission(self) -> str:
        """The backend's name for this generation."""
        return f"{self.name}-r{self.generation}" if self.generation else self.name

    @property
    def preemptions(self) -> int:
        return self.generation - self.moves

    @property
    def max_preemptions(self) -> int:
        return self.max_generation - self.moves

    def after_move(self) -> Self:
        counts = {name: getattr(self, name) + 1 for name in ("generation", "max_generation", "moves")}
        return self.model_copy(update=counts)

    def next_generation(self) -> Self:
        return self.model_copy(update={"generation": self.generation + 1})

    def previous_generation(self) -> Self:
        return self.model_copy(update={"generation": self.generation - 1})


def readable_refs(stored: Iterable[_Item], read: Callable[[_Item], JobRef | None]) -> list[JobRef]:
    """Read the references that can be read. A later release's job on a shared cluster must not hide the others."""
    refs = []
    for item in stored:
        with contextlib.suppress(InvalidJobError, ValueError):
            refs.append(read(item))
    return list(filter(None, refs))


def slug(text: str, length: int) -> str:
    """Reduce text to lower-case letters, digits and hyphens. The result may be empty."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:length].rstrip("-")


def digest(text: str, length: int = _HASH_LENGTH) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:length]


def name_stem(wanted: str) -> str:
    stem = slug(wanted, _STEM_LENGTH)
    return stem if stem[:1].isalpha() else slug(f"job-{stem}", _STEM_LENGTH)


def job_name(wanted: str, seed: str, longest: int | None = None, *, may_move: bool = False) -> str:
    """A name that is valid on every backend, and distinct for each ``seed``. ``longest`` counts a generation too."""
    room = _STEM_LENGTH if longest is None else max(1, longest - len(f"-{digest(seed)}-r99"))
    if may_move and longest is not None:
        room = max(1, room - 2)  # A job that goes round for days can have thousands of generations.
    return f"{slug(name_stem(wanted), room)}-{digest(seed)}"


def stem_of(name: str) -> str:
    """A job's full name without its hash and generation. Empty if the text is not a full name."""
    found = re.fullmatch(rf"([a-z][a-z0-9-]*)-[0-9a-f]{{{_HASH_LENGTH}}}(-r\d+)?", name)
    return found[1] if found else ""


def matches_name(ref: JobRef, name: str) -> bool:
    """Whether ``name`` is the job's full name in any generation, or the name that its user gave it."""
    return name == ref.name or bool(re.fullmatch(rf"{ref.name}-r\d+", name)) or name_stem(name) == stem_of(ref.name)
