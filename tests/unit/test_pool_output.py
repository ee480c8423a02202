import csv
import datetime
import decimal
import hashlib
import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.data import output, partial_file, pieces
from airflow_provider_distjob.runtime.pool import results
from airflow_provider_distjob.runtime.protocol.redaction import Redactor
from tests.support.pool_data import Try, rows_of

NOON = datetime.datetime(2026, 1, 2, 12)
TYPED = pa.table(
    {
        "small": pa.array([1, None, 3], pa.int16()),
        "large": pa.array([2**63 + 1, 1, None], pa.uint64()),
        "ratio": pa.array([0.1, None, 2], pa.float32()),
        "flag": [True, None, False],
        "text": ["a", None, "=c"],
        "bytes": [b"\0\xff", b"", None],
        "tags": pa.array([[], ["x"], None], pa.list_(pa.string())),
        "scores": pa.array([[0.1], [], None], pa.list_(pa.float32())),
        "embedding": pa.array([[0.1, 0.2], [1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "when": pa.array([NOON, None, NOON], pa.timestamp("ms", "Europe/Paris")),
        "precise": pa.array([1, 2, None], pa.timestamp("ns")),
        "day": [NOON.date(), None, NOON.date()],
        "price": pa.array([decimal.Decimal("1.50"), None, decimal.Decimal(2)], pa.decimal128(9, 2)),
        "point": pa.array(
            [{"x": 1, "y": "a"}, None, {"x": 2, "y": None}], pa.struct({"x": pa.int8(), "y": pa.string()})
        ),
        "labels": pa.array([[("a", "b")], [], None], pa.map_(pa.string(), pa.string())),
    }
)


@pytest.mark.parametrize("cuts", [(), (1, 2)])
@pytest.mark.parametrize("batch_format", ["rows", "arrow", "pandas", "numpy"])
def test_columns_that_are_passed_on_keep_their_types(tmp_path, batch_format, cuts):
    pq.write_table(TYPED, tmp_path / "in.parquet")
    Try(tmp_path / "in.parquet", tmp_path / "out.parquet", batch_format=batch_format).finish(cuts=cuts)
    written, given_table = (pq.read_table(tmp_path / name) for name in ("out.parquet", "in.parquet"))
    assert written.schema == given_table.schema
    assert written.to_pylist() == given_table.to_pylist()
    assert sorted(os.listdir(tmp_path)) == ["in.parquet", "out.parquet"]


def test_a_numpy_batch_has_a_matrix_for_an_embedding_and_takes_tensors_back(tmp_path):
    def embed(batch):
        batch["embedding"] *= 2
        return {"vector": torch.from_numpy(batch["embedding"]), "image": np.zeros((len(batch["small"]), 2, 3), "uint8")}

    pq.write_table(TYPED, tmp_path / "in.parquet")
    Try(tmp_path / "in.parquet", tmp_path / "out.parquet", batch_format="numpy", columns=["embedding", "small"]).finish(
        embed
    )
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.schema.types == [pa.list_(pa.float32(), 2), pa.list_(pa.list_(pa.uint8(), 3), 2)]
    assert written["vector"].to_pylist()[1:] == [[2, 4], [6, 8]]


NUMBERS = st.none() | st.integers(-5, 5) | st.sampled_from([0.5, np.float32(1.5), np.int8(2)])
ZONES = st.sampled_from([datetime.UTC, datetime.timezone(datetime.timedelta(hours=2))])
RESULTS = st.none() | st.fixed_dictionaries(
    {},
    optional={
        "n": NUMBERS | st.just(2**40),
        "list": st.none() | st.lists(st.integers(0, 2) | st.just(0.5), max_size=2),
        "vector": st.sampled_from([None, np.ones(2, "float32"), np.ones(1, "float64"), [0.5]]),
        "nested": st.fixed_dictionaries({}, optional={"a": st.integers(0, 1) | st.just(0.5), "b": st.text("x")}).filter(
            bool
        ),
        "text": st.sampled_from([None, "x", b"\xff"]),
        "when": ZONES.map(lambda zone: NOON.replace(tzinfo=zone)),
    },
)


@given(st.lists(RESULTS, min_size=1, max_size=6), st.sets(st.integers(1, 5)))
def test_the_output_does_not_depend_on_where_chunks_end(tmp_path_factory, values, cuts):
    folder, written = tmp_path_factory.mktemp("split"), []
    pq.write_table(pa.table({"n": pa.array(range(len(values)), pa.int32())}), folder / "in.parquet")
    for some_cuts in (cuts, (), range(6)):
        Try(folder / "in.parquet", folder / "out.parquet").finish(lambda row: values[row["n"]], some_cuts)
        written.append(pq.read_table(folder / "out.parquet"))
    assert len(written[0]) == len(values)
    assert written[0].schema == written[1].schema == written[2].schema
    assert written[0] == written[1] == written[2]


@pytest.mark.parametrize("cuts", [(), (1,)])
@pytest.mark.parametrize(
    "values",
    [
        [1, "one"],
        [{"a": NOON.date()}, {"a": NOON}],
        [[1.5], [True]],
        [True, 2],
        [NOON.date(), NOON],
        [NOON, NOON.astimezone()],
    ],
)
def test_results_that_no_column_can_hold_are_refused_at_once_and_the_others_are_kept(tmp_path, values, cuts):
    with pytest.raises(InvalidJobError, match=r"no one type.*Give a column one type"):
        Try([0, 1], tmp_path / "out.parquet").finish(lambda number: {"value": values[number]}, cuts)
    assert Try([0, 1], tmp_path / "out.parquet").output.missing() == [range(len(cuts), 2)]


@pytest.mark.parametrize("cuts", [(), (1, 2)])
def test_a_gap_does_not_give_a_column_the_inputs_type_unless_it_has_nothing_else(tmp_path, cuts):
    texts = pa.table({"x": [None, "2", None], "list": [[], ["2"], []], "none": pa.array([None] * 3, pa.int8())})
    pq.write_table(texts, tmp_path / "in.parquet")

    def parse(row):
        return {**row, "x": row["x"] and int(row["x"]), "list": list(map(int, row["list"])), "empty": {}}

    Try(tmp_path / "in.parquet", tmp_path / "out.parquet").finish(parse, cuts)
    assert pq.read_schema(tmp_path / "out.parquet").types == [pa.int64(), pa.list_(pa.int64()), pa.int8(), pa.null()]


@pytest.mark.parametrize("batch_format", ["rows", "arrow", "pandas", "numpy"])
def test_categories_that_differ_between_files_are_written_as_their_values(tmp_path, batch_format):
    names = [f"name {number}" for number in range(300)]
    for start in (0, 100, 200):
        pd.DataFrame({"name": pd.Categorical(names[start : start + 100])}).to_parquet(tmp_path / f"{start:03}.parquet")
    Try(tmp_path, tmp_path / "out.parquet", batch_format=batch_format).finish(cuts=(1, 150))
    assert pq.read_table(tmp_path / "out.parquet") == pa.table({"name": names})


def test_a_named_index_and_bytes_with_a_zero_are_kept(tmp_path):
    rows = [{"id": 7, "n": 1}]
    Try(rows, tmp_path / "index.parquet", batch_format="pandas").finish(lambda frame: frame.set_index("id"))
    assert pq.read_table(tmp_path / "index.parquet").to_pylist() == rows
    Try(rows, tmp_path / "bytes.parquet", batch_format="numpy").finish(lambda _: np.array([b"a\0b"]))
    assert pq.read_table(tmp_path / "bytes.parquet").to_pylist() == [{"result": b"a\0b"}]


def test_a_value_that_does_not_fit_the_rest_is_named_and_done_again(tmp_path):
    values = [2**60 + 1, 0.5]
    with pytest.raises(InvalidJobError, match="items 0 to 0, the column 'result' cannot be double like the rest"):
        Try([0, 1], tmp_path / "out.parquet").finish(values.__getitem__, (1,))
    Try([0, 1], tmp_path / "out.parquet").finish(lambda _: 2)
    assert pq.read_table(tmp_path / "out.parquet")["result"].to_pylist() == [2, 0.5]


def test_the_output_is_never_an_input(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    pq.write_table(pa.table({"n": [1]}), source := tmp_path / "real/part-00000.parquet")
    for _ in range(2):
        Try(f"{tmp_path}/link/./*.parquet", f"{tmp_path}/real//out.parquet").finish()
    assert read_back(tmp_path / "real/out.parquet") == [1]
    for path in (source, f"{tmp_path}/link/"):
        with pytest.raises(InvalidJobError, match="which would replace items"):
            Try(source, path)


def test_text_stays_text_in_a_csv_and_every_item_has_a_row(tmp_path):
    texts = ["=1+1", "+x", "-x", "@x", " =x", "\tx", "007", 'a,"b"\nc', ""]
    Try(texts, tmp_path / "out.csv").finish(lambda text: {"=head": text, "n": -1, "list": [text]})
    header, *rows = csv.reader((tmp_path / "out.csv").open(newline=""))
    assert header == ["'=head", "n", "list"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts[:6]), *texts[6:]]
    assert [(int(number), json.loads(cell)) for _, number, cell in rows] == [(-1, [text]) for text in texts]
    assert '"007"' in (tmp_path / "out.csv").read_text()
    Try([1, None, 3], tmp_path / "one.csv").finish()
    assert list(csv.reader((tmp_path / "one.csv").open())) == [["result"], ["1"], [""], ["3"]]
    assert [row["result"] for row in rows_of(tmp_path / "one.csv")] == [1, None, 3]
    with pytest.raises(InvalidJobError, match="cannot hold the bytes of the column 'result'"):
        Try([1], tmp_path / "bytes.csv").finish(lambda _: b"x")


def read_back(path):
    if path.suffix == ".jsonl":
        return [json.loads(line)["n"] for line in path.read_text().splitlines()]
    return pq.read_table(path)["n"].to_pylist()


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet", "folder"])
def test_a_retry_does_only_what_is_missing_and_nothing_is_doubled(tmp_path, name):
    rows, path, called = [{"n": number} for number in range(20)], tmp_path / name, []
    arguments = {"output_format": "parquet" if name == "folder" else None}
    first = Try(rows, path, **arguments)
    # The overlaps are those of an actor that was given up for lost, and still wrote.
    for start, stop in [(0, 5), (3, 8), (4, 6), (12, 15), (15, 17)]:
        first.work(dict, start, stop)
    os.truncate(max(first.output.pieces.pieces()).path, 3)
    assert not path.exists()
    Try(rows, path, **arguments).finish(lambda row: called.append(row["n"]) or row)
    assert called == [8, 9, 10, 11, 15, 16, 17, 18, 19]
    assert read_back(path) == list(range(20))


def test_changed_input_starts_over_and_a_clear_does_too(tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("n\n1\n2\n")
    Try(tmp_path / "in.csv", tmp_path / "out.jsonl").work(dict, 0, 1)
    (tmp_path / "in.csv").write_text("n\n1\n2\n")
    assert Try(tmp_path / "in.csv", tmp_path / "out.jsonl").output.missing() == [range(1, 2)]
    with monkeypatch.context() as cleared:
        cleared.setenv("DISTJOB_CHECKPOINT_KEY", "another")
        assert Try(tmp_path / "in.csv", tmp_path / "out.jsonl").output.missing() == [range(2)]
    (tmp_path / "in.csv").write_text("n\n3\n2\n")
    (changed := Try(tmp_path / "in.csv", tmp_path / "out.jsonl")).finish()
    assert changed.found_other_work
    assert read_back(tmp_path / "out.jsonl") == [3, 2]


def test_a_try_that_is_killed_after_the_output_is_whole_leaves_nothing_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTJOB_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    Try([1], tmp_path / "out.jsonl").finish()
    assert Try([1], tmp_path / "out.jsonl").output.published_failures() == 0
    assert Try([2], tmp_path / "out.jsonl").output.published_failures() is None
    (tmp_path / "out.jsonl").write_text("another task's\n")
    assert Try([1], tmp_path / "out.jsonl").output.published_failures() is None


def test_a_folder_gets_parts_of_one_schema_and_replaces_only_a_pools_own(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_PART_BYTES", (1, 1))
    pq.write_table(pa.table({"n": range(4)}), tmp_path / "in.parquet")
    Try(tmp_path / "in.parquet", tmp_path / "out").finish(cuts=(1, 2, 3))
    second = Try(tmp_path / "in.parquet", tmp_path / "out")
    second.work(lambda row: {"n": None}, 0, 2)
    second.work(dict, 2, 4)
    second.assemble()
    assert read_back(tmp_path / "out") == [0, 1, 2, 3]
    assert Try(tmp_path / "in.parquet", tmp_path / "out").output.parts_to_write() == []
    second.finish()
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", "part-00000.parquet", "part-00001.parquet"]
    assert pq.read_schema(tmp_path / "out/part-00000.parquet").types == [pa.int64()]
    (tmp_path / "out/notes.txt").touch()
    with pytest.raises(InvalidJobError, match=r"has other files than a pool's parts, such as .*notes\.txt"):
        Try(tmp_path / "in.parquet", tmp_path / "out")


def test_a_name_without_an_extension_is_still_one_file_for_a_list(tmp_path):
    Try([1, {"a": 2}], tmp_path / "out").finish()
    assert (tmp_path / "out").read_text() == '1\n{"a": 2}\n'


def test_a_failed_item_is_a_row_and_no_row_holds_a_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "job_redactor", lambda: Redactor(["planted"]))
    attempt = Try([0.5, 1.5], tmp_path / "out.parquet", on_error="collect")
    attempt.output.add(attempt.output.pieces.save_json(0, [{"error": "bad key planted", "index": 0}], pieces.FAILED))
    attempt.finish(lambda value: {"error": value, "keys": ["a planted one"]})
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [
        {"error": None, "keys": None, "_error": "bad key ***", "index": 0},
        {"error": 1.5, "keys": ["a *** one"], "_error": None, "index": None},
    ]


def test_the_partial_file_of_the_first_release_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTJOB_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    work = f"{tmp_path}/checkpoints {hashlib.sha256(b'[1, 2, 3]').hexdigest()} {{}}"
    (tmp_path / f"out.{hashlib.sha256(work.encode()).hexdigest()[:12]}.partial").write_text('"old"\n"old"\n"ha')
    attempt = Try([1, 2, 3], tmp_path / "out")
    partial_file.take_over(attempt.output, 3, attempt.items.read, {})
    attempt.finish()
    assert (tmp_path / "out").read_text() == '"old"\n"old"\n3\n'
    assert not list(tmp_path.glob("*.partial"))


def test_results_past_the_limit_are_refused_before_the_work_is_done(monkeypatch):
    monkeypatch.setattr(results, "MAX_RESULTS_BYTES", 10_000)
    collected = results.Results()
    collected.add(0, ["x" * 50, *[0] * 1000])
    with pytest.raises(ValueError, match="Set output_path"):
        collected.add(1001, ["x" * 50] * 1000)
