"""A task's checkpoints in an object store.

Under the task's prefix::

    checkpoints/<session>-<time>.json                   lists a whole checkpoint; writing it is what makes one visible
    files/<session>-<round>-<machine>-<batch>/<path>    the content of a file, which is never overwritten
    parts/<session>-<round>-<attempt>/<label>/<machine>-<coverage>.json     a machine's share of a coming checkpoint
    starts/<attempt>-<round>.json                       names the checkpoint from which all machines begin a round

A *session* numbers a task's submissions: it is one more than that of the checkpoint which the submission resumed from.
An *attempt* is a random name for one start of a submission, since a backend may start one again. A *round* is one start
of its ranks, and a *batch* is one upload of a machine.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from airflow_provider_distjob.runtime.protocol.setup import megabytes
from airflow_provider_distjob.runtime.storage import manifests
from airflow_provider_distjob.runtime.storage.bucket import Bucket, Download, StoreError
from airflow_provider_distjob.runtime.storage.manifests import (
    AUTOSAVE,
    COMMIT,
    END,
    SUCCESS,
    Coverage,
    Label,
    Member,
    Part,
    StoredFile,
)

_CHECKPOINT_KEY = re.compile(r"checkpoints/(\d+)-(\d+)\.json")
_FILE_KEY = re.compile(r"files/(\d+)-(\d+)-(\w+)-(\d+)/")
_PART_KEY = re.compile(r"parts/(\d+)-(\d+)-\w+/([a-z]+)-(\d+)/(\w+)-(\d+)-(\d+)-(\d+)\.json")


class Checkpoint(NamedTuple):
    key: str
    session: int
    milliseconds: int
    submission: str
    files: Mapping[str, StoredFile]

    def __str__(self) -> str:
        return f"{len(self.files):,} file(s), {megabytes(sum(file.size for file in self.files.values()))}"


def checkpoint_keys(bucket: Bucket) -> list[str]:
    """Oldest first."""
    return sorted(filter(_CHECKPOINT_KEY.fullmatch, bucket.sizes("checkpoints")))


def read_checkpoint(bucket: Bucket, key: str) -> Checkpoint:
    data = bucket.get_json(key)
    if data["version"] > manifests.VERSION:
        raise StoreError(
            f"{bucket.url}/{key} has format version {data['version']}, and this release reads up to "
            f"{manifests.VERSION}. Upgrade airflow-provider-distjob."
        )
    session, milliseconds = map(int, re.findall(r"\d+", key))
    return Checkpoint(key, session, milliseconds, data["submission"], manifests.files_from_dict(data["files"]))


def newest_checkpoint(bucket: Bucket) -> Checkpoint | None:
    gone = None
    while keys := checkpoint_keys(bucket):
        try:
            return read_checkpoint(bucket, keys[-1])
        except StoreError as error:
            # A running job may have pruned it since it was listed.
            if not error.lacks_object or gone == keys[-1]:
                raise
            gone = keys[-1]
    return None


def checkpoint_to_resume(bucket: Bucket, attempt: str, round_number: int) -> Checkpoint | None:
    """The newest checkpoint when the first machine looked. A late upload must not give the others a different one."""
    key = f"starts/{attempt}-{round_number}.json"
    if key not in bucket.sizes("starts"):
        newest = checkpoint_keys(bucket)[-1:]
        if key not in (starts := bucket.sizes("starts")):
            bucket.put_json(key, {"version": manifests.VERSION, "checkpoint": newest[0] if newest else None})
            bucket.delete(one for one in starts if not one.startswith(f"starts/{attempt}-"))
    chosen = bucket.get_json(key)["checkpoint"]
    return read_checkpoint(bucket, chosen) if chosen else None


def download(bucket: Bucket, files: Mapping[str, StoredFile], folder: Path) -> None:
    links = {path for path, file in files.items() if file.link}
    for path in files:
        if path.startswith("/") or ".." in PurePosixPath(path).parts or links.intersection(manifests.parents_of(path)):
            raise StoreError(f"A checkpoint in {bucket.url} lists {path!r}, which is outside its folder.")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).unlink(missing_ok=True)
    plain = {path: file for path, file in files.items() if path not in links}
    bucket.get_files(Download(file.key, file.size, file.sha256, folder / path) for path, file in plain.items())
    for path, file in plain.items():
        os.utime(folder / path, (file.modified, file.modified))
        (folder / path).chmod(file.mode)
    for path in links:
        (folder / path).symlink_to(files[path].link)


class RoundWriter:
    """Writes one machine's parts during one round of a job, and completes a checkpoint once all parts are there."""

    def __init__(
        self,
        bucket: Bucket,
        resumed_from: Checkpoint | None,
        *,
        submission: str,
        attempt: str,
        number: int,
        members: Sequence[Member],
        machine: str,
        kept: int,
        adds_to_newest: bool = False,
    ) -> None:
        """``adds_to_newest`` is for a round that began with no restore, so that each folder lacks the others' files."""
        self._adds_to_newest = adds_to_newest
        self.number = number
        self.members = members
        self._bucket = bucket
        self._submission = submission
        self._machine = machine
        self._kept = kept
        self._session, self._earliest = 1, 0
        if resumed_from:
            self._session = resumed_from.session + (resumed_from.submission != submission)
            self._earliest = resumed_from.milliseconds + 1
        self._parts = f"parts/{self._session:06}-{number:05}-{attempt}"

    def file_key(self, batch: int, path: str) -> str:
        # The path is there only for people who browse the bucket, so it is reduced to what every store accepts.
        plain = re.sub(r"(?a)[^\w./=-]|\.(?=/|$)", "_", path)
        name = plain if plain == path and len(path) < 500 else f"{os.urandom(8).hex()}-{plain[-100:].replace('/', '_')}"
        return f"files/{self._session:06}-{self.number:05}-{self._machine}-{batch:06}/{name}"

    def publish(self, label: Label, part: Part, coverage: Coverage) -> None:
        name = "-".join(map(str, [self._machine, *coverage]))
        self._bucket.put_json(f"{self._folder_of(label)}/{name}.json", part.to_dict())

    def publish_success(self, deciders: int) -> None:
        """Say how many of this machine's deciding nodes have succeeded, before their files have been uploaded."""
        self.publish(Label(SUCCESS), Part(0, 0, {}, {}, {}), Coverage(succeeded=deciders))

    def has_job_succeeded(self) -> bool:
        return self.coverage(Label(SUCCESS)).succeeded == len([one for one in self.members if one.decides])

    def coverage(self, label: Label) -> Coverage:
        return _total(coverage for coverage, _ in self._published(label).values())

    def complete(self, label: Label, *, without_missing: bool = False) -> Checkpoint | None:
        """Make the checkpoint if all of its parts are there and it is new. Machines that race write the same one."""
        published = self._published(label)
        if label.kind == AUTOSAVE and published:
            # A machine whose nodes have ended early writes nothing more, so its last part stands for it.
            published = {**self._published(Label(END)), **published}
        coverage = _total(coverage for coverage, _ in published.values())
        if not published or not (without_missing or coverage.is_complete(label, self.members)):
            return None
        try:
            parts = {machine: Part.from_dict(self._bucket.get_json(key)) for machine, (_, key) in published.items()}
        except StoreError as error:
            if not error.lacks_object:
                raise
            return None  # Another machine has completed it, and has deleted the parts.
        newest = newest_checkpoint(self._bucket)
        if newest and self._adds_to_newest:
            files = manifests.added_to(newest.files, list(parts.values()))
        else:
            files = manifests.merge(list(parts.values()))
        milliseconds = max(self._earliest, *(int(part.time * 1000) for part in parts.values()))
        key = f"checkpoints/{self._session:06}-{milliseconds:015}.json"
        made = None
        if key > (newest.key if newest else "") and not manifests.have_same_content(
            files, newest.files if newest else {}
        ):
            made = Checkpoint(key, self._session, milliseconds, self._submission, files)
            listing = manifests.files_to_dict(files)
            self._bucket.put_json(key, {"version": manifests.VERSION, "submission": self._submission, "files": listing})
            self._prune(made, parts, is_last=label.kind == END)
        self._delete_parts(label)
        return made

    def _prune(self, made: Checkpoint, parts: Mapping[str, Part], *, is_last: bool) -> None:
        """Delete old checkpoints, then every object that no checkpoint uses and that no coming one can use."""
        keys = checkpoint_keys(self._bucket)
        if keys[-1:] != [made.key]:
            return
        self._bucket.delete(keys[: -self._kept])
        try:
            kept = [read_checkpoint(self._bucket, key).files for key in keys[-self._kept : -1]]
        except StoreError as error:
            if not error.lacks_object:
                raise
            return  # A machine with a newer checkpoint is pruning.
        listings = [*kept, made.files, *(part.files for part in parts.values())]
        used = {file.key for files in listings for file in files.values()}

        def is_garbage(key: str) -> bool:
            if key in used or not (found := _FILE_KEY.match(key)):
                return False
            age, now = (int(found[1]), int(found[2])), (self._session, self.number)
            is_settled = found[3] in parts and int(found[4]) <= parts[found[3]].batch
            return age < now or (age == now and (is_last or is_settled))

        self._bucket.delete(filter(is_garbage, self._bucket.sizes("files")))

    def _delete_parts(self, completed: Label) -> None:
        """The parts of an end stay until a later round, because a node may still be waiting to see them all."""

        def is_obsolete(key: str) -> bool:
            if not (found := _PART_KEY.fullmatch(key)):
                return False
            if not key.startswith(f"{self._parts}/"):
                return (int(found[1]), int(found[2])) < (self._session, self.number)
            is_earlier = found[3] == completed.kind and int(found[4]) <= completed.number
            if found[3] == AUTOSAVE and completed.kind == COMMIT:
                return True  # A machine without ranks cannot know that the job commits, and goes on with these.
            return found[3] in (AUTOSAVE, COMMIT) and (is_earlier or completed.kind == END)

        self._bucket.delete(filter(is_obsolete, self._bucket.sizes("parts")))

    def _published(self, label: Label) -> dict[str, tuple[Coverage, str]]:
        """The coverage and the key of each machine's part. Of two from one machine, the one for more nodes counts."""
        found = filter(None, map(_PART_KEY.fullmatch, self._bucket.sizes(self._folder_of(label))))
        parts = sorted((one[5], Coverage(*map(int, one.groups()[5:])), one[0]) for one in found)
        return {machine: (coverage, key) for machine, coverage, key in parts}

    def _folder_of(self, label: Label) -> str:
        return f"{self._parts}/{label.kind}-{label.number}"


def _total(coverages: Iterable[Coverage]) -> Coverage:
    return Coverage(*map(sum, zip(*coverages)))
