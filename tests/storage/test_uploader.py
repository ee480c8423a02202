"""Several machines, each with an uploader and a folder of its own, against a real S3 server."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.runtime.protocol.setup import CheckpointUpload
from airflow_provider_distjob.runtime.storage.bucket import StoreError
from airflow_provider_distjob.runtime.storage.exits import ExitKind
from airflow_provider_distjob.runtime.storage.manifests import COMMIT, Label, Member, worth_uploading
from airflow_provider_distjob.runtime.storage.uploader import Uploader
from tests.support.object_stores import BUCKET
from tests.support.package_index import write_files
from tests.support.relay import Relay
from tests.support.sites import in_background
from tests.support.waiting import eventually

NEVER = 10**6


class Machine:
    def __init__(self, s3, folder, members, nodes, submission, quiet_seconds):
        self.folder, self.nodes, self.said, self._members = folder / "checkpoints", nodes, [], members
        self.relay = Relay(int(s3.config["endpoint"].rpartition(":")[2]))
        self.copies = folder / "copies"
        self.copies.mkdir(parents=True)
        settings = CheckpointUpload(f"s3://{BUCKET}/{s3.prefix}", 2, quiet_seconds, 5)
        access = {"config": {**s3.config, "endpoint": self.relay.url}}
        self.uploader = Uploader(
            settings, access, self.folder, self.copies, submission, lambda _, text: self.said.append(text)
        )
        for node in nodes:
            self.uploader.begin(f"node-{node}", 1, submission, members, keeps_ranks=False, counts_commits=True)

    def commit(self, files=(), node=None, pid=1):
        write_files(self.folder, dict(files))
        self.uploader.commit(self.nodes[0] if node is None else node, pid, len(self._members))

    def finish(self, exit_kind=ExitKind.SUCCEEDED):
        for node in self.nodes:
            self.uploader.last_upload.note_stop(f"node-{node}", 1)
            self.uploader.last_upload.finish(f"node-{node}", 1, exit_kind)

    def files(self):
        return {
            str(path.relative_to(self.folder)): path.read_bytes() for path in self.folder.rglob("*") if path.is_file()
        }


@pytest.fixture
def job(s3, tmp_path):
    """Starts a submission. Each argument lists the nodes of one machine."""
    started = []

    def start(*layout, quiet_seconds=NEVER):
        members = [Member(f"node-{node}", 1, True) for nodes in layout for node in nodes]
        name = f"try{len(started)}"
        machines = [
            Machine(s3, tmp_path / name / str(nodes[0]), members, nodes, name, quiet_seconds) for nodes in layout
        ]
        started.extend(machines)
        return machines

    yield start
    for machine in started:
        machine.relay.is_away = False
        machine.finish(ExitKind.KILLED)


def saved(s3, files):
    eventually(lambda: s3.newest() == files, f"the newest checkpoint is {sorted(files)}")


def test_a_machine_that_is_lost_in_mid_upload_leaves_the_last_whole_checkpoint(job, s3):
    first, second = job([0], [1])
    first.commit({"a": b"1"})
    second.commit({"b": b"1"})
    saved(s3, {"a": b"1", "b": b"1"})

    second.relay.bytes_per_second, before = 1e6, second.relay.bytes_sent
    first.commit({"a": b"2"})
    second.commit({"b": os.urandom(20_000_000), "small": b"2"})
    eventually(
        lambda: second.relay.bytes_sent > before + 1e6 and any(key.endswith("small") for key in s3.objects()), "half"
    )
    second.relay.is_away, second.relay.bytes_per_second = True, None
    first.finish(ExitKind.HANDLED_STOP)
    assert [machine.files() for machine in job([0], [1], [2])] == [{"a": b"1", "b": b"1"}] * 3


def test_what_is_overwritten_in_place_after_a_commit_does_not_reach_that_checkpoint(job, s3):
    (machine,) = job([0])
    machine.relay.is_away = True
    for step in range(1, 8):
        machine.commit({"model": f"step {step}"})
    write_files(machine.folder, {"model": "step 8, half written"})
    assert len(list(machine.copies.iterdir())) <= 3
    eventually(lambda: any("cannot be used for now" in line for line in machine.said), "the outage is told")
    machine.relay.is_away = False
    saved(s3, {"model": b"step 7"})
    eventually(lambda: not list(machine.copies.iterdir()), "the copies are removed")


def test_ranks_that_share_a_machine_wait_for_each_other(job, s3):
    (machine,) = job([0, 1])

    def run_ahead():
        machine.commit({"a": "1"}, node=0)
        write_files(machine.folder, {"a": "2"})

    ahead = in_background(run_ahead)
    time.sleep(1)
    assert s3.newest() is None
    machine.commit({"b": "1"}, node=1)
    ahead.result()
    saved(s3, {"a": b"1", "b": b"1"})


def test_unchanged_content_is_not_sent_again_and_old_checkpoints_are_pruned(job, s3):
    first, second = job([0], [1])
    frozen = os.urandom(3_000_000)
    for step in range(5):
        shutil.rmtree(first.folder / f"step-{step - 2}", ignore_errors=True)
        first.commit({f"step-{step}/frozen": frozen, f"step-{step}/a": f"a{step}"})
        second.commit({f"step-{step}/b": f"b{step}"})
        eventually(lambda step=step: f"step-{step}/b" in (s3.newest() or ()), "it is saved")
    first.finish()
    second.finish()
    assert first.relay.bytes_sent < 1.2 * len(frozen)
    assert sorted(s3.newest()) == [f"step-{step}/{name}" for step in (3, 4) for name in ("a", "b", "frozen")]
    assert len(s3.checkpoints()) == 2

    (resumed,) = job([0])
    for step in (5, 6):
        resumed.commit({"step-4/a": f"again {step}"})
        eventually(lambda step=step: s3.newest()["step-4/a"] == f"again {step}".encode(), "it is saved")
    resumed.finish()
    assert resumed.relay.bytes_sent < 0.2 * len(frozen)
    listed = [json.loads(bytes(s3.client.get(key).bytes()))["files"] for key in s3.checkpoints()]
    used = {file["key"] for files in listed for file in files.values()}
    assert {key for key in s3.objects() if key.startswith("files/")} == used


def test_a_stale_copy_on_another_machine_neither_wins_nor_comes_back(job, s3):
    (machine,) = job([0])
    machine.commit({"model": "old", "obsolete": "x"})
    machine.finish()
    first, second = job([0], [1])
    (first.folder / "obsolete").unlink()
    first.commit({"model": "new"})
    second.commit()
    saved(s3, {"model": b"new"})


def test_names_modes_links_and_times_come_back(job, s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-another-identity")
    (machine,) = job([0])
    files = {
        "epoch=1 é/a?#%2F*.pt": b"1",
        "empty": b"",
        "run.sh": b"2",
        ".hidden/..x.": b"3",
        os.fsdecode(b"\xff"): b"4",
    }
    write_files(machine.folder, files)
    (machine.folder / "last").symlink_to("run.sh")
    (machine.folder / "run.sh").chmod(0o750)
    os.utime(machine.folder / "run.sh", (1e9, 1e9))
    machine.commit()
    machine.finish()
    (resumed,) = job([0])
    details = (resumed.folder / "run.sh").stat()
    assert (resumed.files(), os.readlink(resumed.folder / "last")) == ({**files, "last": b"2"}, "run.sh")
    assert (details.st_mode & 0o777, details.st_mtime) == (0o750, 1e9)


def test_without_commits_a_folder_is_saved_only_when_all_machines_are_quiet(job, s3):
    first, second = job([0], [1], quiet_seconds=0.3)
    with (first.folder / "output").open("a", buffering=1) as log:
        with (second.folder / "b").open("w") as slow:
            write_files(first.folder, {"a": "1"})
            time.sleep(2)
            assert s3.newest() is None
            slow.write("1")
        eventually(lambda: print("a line", file=log) or s3.newest(), "a log holds nothing up")
        assert [s3.newest()[name] for name in "ab"] == [b"1", b"1"]
        print("another line", file=log)
        time.sleep(1.5)
    assert len(s3.checkpoints()) == 1


@pytest.mark.parametrize(
    ("commits", "is_writing", "exit_kind", "is_saved"),
    [
        (True, False, ExitKind.HANDLED_STOP, True),
        (True, False, ExitKind.INTERRUPTED, False),
        (False, False, ExitKind.INTERRUPTED, True),
        (False, True, ExitKind.INTERRUPTED, False),
        (False, False, ExitKind.KILLED, False),
    ],
)
def test_the_last_changes_are_uploaded_unless_they_may_be_cut_short(job, s3, commits, is_writing, exit_kind, is_saved):
    (machine,) = job([0])
    if commits:
        machine.commit()
    write_files(machine.folder, {"last": "1"})
    with (machine.folder / "last").open("r+" if is_writing else "r"):
        machine.finish(exit_kind)
    assert s3.newest() == ({"last": b"1"} if is_saved else None)
    assert any("are not uploaded, since" in line for line in machine.said) != is_saved


def test_ranks_that_are_restarted_between_their_commits_do_not_pair_different_steps(job, s3):
    first, second = job([0], [1])
    first.commit({"a": "100"})
    second.commit({"b": "100"})
    first.commit({"a": "110"})
    eventually(lambda: len([key for key in s3.objects() if "/commit-2/" in key]) == 1, "half of step 110 is there")
    second.commit({"b": "120"}, pid=2)
    eventually(lambda: not list(second.copies.iterdir()), "it is uploaded")
    time.sleep(0.5)
    assert s3.newest() == {"a": b"100", "b": b"100"}
    first.commit({"a": "120"}, pid=2)
    saved(s3, {"a": b"120", "b": b"120"})


def test_a_new_shard_is_not_paired_with_that_of_a_rank_which_failed_before_its_save(job, s3):
    first, second = job([0], [1], quiet_seconds=0.3)
    write_files(first.folder, {"a": "1"})
    write_files(second.folder, {"b": "1"})
    saved(s3, {"a": b"1", "b": b"1"})
    second.finish(ExitKind.INTERRUPTED)
    write_files(first.folder, {"a": "2"})
    first.finish(ExitKind.INTERRUPTED)
    assert s3.newest() == {"a": b"1", "b": b"1"}


def test_saving_goes_on_when_another_machine_has_finished_early(job, s3):
    first, second = job([0], [1], quiet_seconds=0.3)
    write_files(second.folder, {"evaluation": "1"})
    second.finish()
    write_files(first.folder, {"model": "1"})
    saved(s3, {"evaluation": b"1", "model": b"1"})


def test_a_commit_on_only_one_machine_is_warned_of(job):
    first, _ = job([0], [1])
    for step in range(3):
        first.commit({"model": f"{step}"})
        eventually(lambda: not list(first.copies.iterdir()), "it is uploaded")
    eventually(lambda: any("Call it on all ranks" in line for line in first.said), "the warning comes")


def test_a_damaged_checkpoint_is_named_with_the_way_back(job, s3):
    (machine,) = job([0])
    machine.commit({"model": "1"})
    machine.finish()
    s3.client.put(next(key for key in s3.objects() if key.endswith("/model")), b"2")
    with pytest.raises(StoreError, match=f"does not match its SHA-256 hash. Delete .*{s3.checkpoints()[0]} to resume"):
        job([0])


def test_a_checkpoint_of_the_first_format_is_restored_and_a_later_format_is_refused(job, s3):
    for key, text in json.loads((Path(__file__).parents[1] / "compatibility/v1/checkpoint.json").read_text()).items():
        s3.client.put(key, text.encode())
    assert job([0])[0].files() == {"step-1/model": b"weights", "empty": b"", "last": b"weights"}
    s3.client.put("checkpoints/000002-000000000000001.json", b'{"version": 1000}')
    with pytest.raises(StoreError, match="Upgrade airflow-provider-distjob"):
        job([0])


@given(st.lists(st.lists(st.integers(1, 8), min_size=64, max_size=64), min_size=2, max_size=5))
def test_machines_that_fall_behind_unevenly_still_upload_the_same_commits(commits_during_each_upload):
    for speeds in commits_during_each_upload:
        waiting, uploaded, number = [], set(), 0
        for commits in speeds:
            for _ in range(commits):
                waiting = worth_uploading([*waiting, Label(COMMIT, number := number + 1)])
            uploaded.add(waiting.pop(0).number)
        assert {16, 32, 48} <= uploaded
