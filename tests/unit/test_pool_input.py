import csv
import datetime
import gzip
import io
import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_distjob.exceptions import InvalidJobError, JobFailedError
from airflow_provider_distjob.runtime.data import text_files
from airflow_provider_distjob.runtime.data.filesystems import Disk
from airflow_provider_distjob.runtime.pool.chunks import Chunks
from tests.support.pool_data import items_of, rows_of

CLEAN = (
    'id,text,price,day,zip\n1,"a, b; c",1.5,2026-01-02,01234\n2,"two\nlines ""quoted""",,2026-01-03,99999\n3,é,2,,\n'
)
ROWS = [
    {"id": 1, "text": "a, b; c", "price": 1.5, "day": datetime.date(2026, 1, 2), "zip": "01234"},
    {"id": 2, "text": 'two\nlines "quoted"', "price": None, "day": datetime.date(2026, 1, 3), "zip": "99999"},
    {"id": 3, "text": "é", "price": 2.0, "day": None, "zip": ""},
]


def rewritten(**dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": rewritten(delimiter="\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "no last line break": CLEAN.rstrip("\n").encode(),
    "semicolons": rewritten(delimiter=";").encode(),
    "decimal commas": rewritten(delimiter=";").replace("1.5", "1,5").encode(),
    "sep line": f"sep=|\n{rewritten(delimiter='|')}".encode(),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL).encode(),
    "empty rows": ("\n,,,,\n" + CLEAN.replace("\n3,", "\n\n,,,,\n  \n3,") + ",,,,\n\n").encode(),
    "spaces in the header": CLEAN.replace("id,text,", " id, text ,").encode(),
    "unused columns": re.sub(r"(?<!two)\n", ",,\n", CLEAN).encode(),
}


@pytest.mark.parametrize("block_bytes", [64, 2**20])
@pytest.mark.parametrize("how", SAVED)
def test_a_csv_as_people_save_it_gives_the_clean_files_rows(tmp_path, monkeypatch, how, block_bytes):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", block_bytes)
    (tmp_path / "IN.CSV").write_bytes(SAVED[how])
    assert rows_of(tmp_path / "IN.CSV") == ROWS


@given(
    st.lists(st.tuples(st.text('a,;"\n é'), st.text('b"\n')), max_size=12),
    st.sampled_from(",;\t"),
    st.integers(16, 60),
    st.data(),
)
def test_any_range_of_a_csv_can_be_read_wherever_its_blocks_end(tmp_path_factory, cells, delimiter, size, data):
    rows = [{"n": number, "x": f"x{first}", "y": second} for number, (first, second) in enumerate(cells)]
    path = tmp_path_factory.mktemp("csv") / "in.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["n", "x", "y"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_BYTES", size)
        items = items_of(path)
    assert items.count == len(rows)
    for _ in range(3 * bool(rows)):
        start = data.draw(st.integers(0, len(rows) - 1))
        stop = data.draw(st.integers(start + 1, len(rows)))
        assert items.read(start, stop).to_pylist() == rows[start:stop]


def test_a_csv_columns_type_is_decided_by_all_of_its_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 64)
    (tmp_path / "a.csv").write_text("a,b,c,d,e,f\n" + "1,1,NA,TRUE,2026-02-01 10:00,1\n" * 50)
    (tmp_path / "b.csv").write_text('f,e,d,c,b,a\n12345678901234567890,2026-02-01,false,3,5" disk,1.5\n')
    types = items_of(tmp_path).schema.types
    assert types == [pa.float64(), pa.string(), pa.int64(), pa.bool_(), pa.timestamp("us"), pa.string()]
    assert rows_of(tmp_path, columns=["b", "c"])[-2:] == [{"b": "1", "c": None}, {"b": '5" disk', "c": 3}]


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("in.csv", "a,b\n1,2\n\n3,4,5\n", r"line 4 of .*in.csv has 3 cell\(s\), but its header has 2"),
        ("in.csv", 'a,b\n1,"open\n2,3\n', "line 2 of .* opens a quote that is not closed"),
        ("in.csv", 'a,b\n1,"open\n2,"shut"\n', "line 2 of .* opens a quote that is not closed"),
        ("in.csv", 'a,b\n1,"Hello" she said\n', "line 2 of .* opens a quote that is not closed at the end of its cell"),
        ("in.csv", "a,b,a\n1,2,3\n", "has 2 columns named 'a'"),
        ("in.csv", "a\ncafé x\n".encode("cp1252"), r"in\.csv is not valid utf-8 .*in line 2.*Save the file as UTF-8"),
        ("in.jsonl", '1\n"café"\n'.encode("cp1252"), r"in\.jsonl is not valid utf-8 .*invalid continuation byte"),
        ("in", "1\n\n{oops}\n".encode("utf-16"), "line 3 of"),
        ("in.json", '[{"a": 1}, {"a": 2}]', "is one JSON array, and not one row on each line"),
        ("in.jsonl.gz", "1\n", "is not a whole gzip file"),
        ("in.parquet", "PAR1 and no more", r"in\.parquet is not a whole Parquet file"),
        ("in.parquet", "", r"in\.parquet is not a whole Parquet file"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InvalidJobError, match=complaint):
        items_of(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_lines_load_in_every_unicode_encoding(tmp_path, monkeypatch, encoding, byte_order_mark, newline):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 7)
    lines = ['{"a":\t"café\u2028"}', "", '"\\ud83d\\ude00"', "1"]
    (tmp_path / "in").write_bytes((byte_order_mark + newline.join(lines)).encode(encoding))
    assert rows_of(tmp_path / "in") == [{"a": "café\u2028"}, "😀", 1]


def test_json_lines_as_columns_have_one_schema_and_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 16)
    rows = [{"n": 1, "day": "2026-01-02", "tags": []}, {"n": 2.5, "tags": ["x"], "late": {"a": None}}]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    table = items_of(tmp_path / "in.jsonl.gz", batch_format="arrow").read(0, 1)
    assert table.to_pylist() == [{"n": 1.0, "day": "2026-01-02", "tags": [], "late": None}]
    assert table.schema.field("tags").type == pa.list_(pa.string())


def test_what_a_csv_leaves_open_can_be_said_or_is_refused(tmp_path):
    (path := tmp_path / "in.csv").write_text("version;price, EUR;weight\n1.10;1,5;1.000\n2.0;2;999\n")
    with pytest.raises(InvalidJobError, match=r"the column 'weight' of .* may mark decimals or thousands"):
        items_of(path)
    types = {"version": "text", "weight": "number"}
    assert rows_of(path, column_types=types)[0] == {"version": "1.10", "price, EUR": 1.5, "weight": 1.0}
    with pytest.raises(InvalidJobError, match=r"'version' is integer, but not every cell of it in .*in\.csv is"):
        items_of(path, column_types={"version": "integer"})
    path.write_text("name;price, EUR\nfoo;1,5\n")
    assert rows_of(path) == [{"name": "foo", "price, EUR": 1.5}]
    (tmp_path / "in.tsv").write_text("a,b\n1,2\n")
    assert rows_of(tmp_path / "in.tsv") == [{"a,b": "1,2"}]


def test_repeated_values_are_read_a_few_at_a_time(tmp_path):
    write(tmp_path / "texts.parquet", text=["x" * 20_000] * 2000)
    assert max(rows.nbytes for rows in items_of(tmp_path / "texts.parquet").dataset.rows_from(0)) < 3_000_000
    write(tmp_path / "numbers.parquet", n=range(100_000))
    assert len(list(items_of(tmp_path / "numbers.parquet").dataset.rows_from(0))) < 20


def test_a_file_that_looks_like_data_is_not_left_out(tmp_path):
    (tmp_path / "a.jsonl").write_text("1")
    (tmp_path / "b.jsonl.zst").write_text("2")
    with pytest.raises(InvalidJobError, match=r"b\.jsonl\.zst, which looks like data"):
        items_of(tmp_path)


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_a_folder_or_a_glob_is_read_in_order_without_hidden_files_or_the_output(tmp_path):
    for number, name in enumerate(["a.parquet", "b[1]/c.parquet", "d.parquet", "_temporary/e.parquet", "out.parquet"]):
        write(tmp_path / name, n=[number])
    (tmp_path / "README.md").write_text("Not data.")
    (tmp_path / "_SUCCESS").touch()
    expected = {
        "": [0, 1, 2],
        "*.parquet": [0, 2],
        "**/*.parquet": [0, 1, 2],
        "b*": [1],
        "b[1]": [1],
        "[ad].parquet": [0, 2],
    }
    for pattern, numbers in expected.items():
        assert [row["n"] for row in rows_of(tmp_path / pattern, output=str(tmp_path / "out.parquet"))] == numbers
    with pytest.raises(InvalidJobError, match=r"items is '.*/\*\.csv', which matches no file"):
        items_of(tmp_path / "*.csv")
    (tmp_path / "more.csv").write_text("n\n7\n")
    with pytest.raises(InvalidJobError, match=r"several formats, such as .*a\.parquet and .*more\.csv"):
        items_of(tmp_path)
    assert rows_of(tmp_path, items_format="csv") == [{"n": 7}]


def test_what_pandas_writes_keeps_its_index_and_its_nanoseconds(tmp_path):
    frame = pd.DataFrame({"text": list("abcde")}, pd.RangeIndex(10, 20, 2, name="id"))
    frame.to_parquet(tmp_path / "in.parquet", row_group_size=2)
    assert items_of(tmp_path / "in.parquet").read(3, 5).to_pylist() == [
        {"text": "d", "id": 16},
        {"text": "e", "id": 18},
    ]
    when = pd.Timestamp("2026-01-01 00:00:00.123456789+01:00")
    pd.DataFrame({"when": [when]}).to_csv(tmp_path / "in.csv")
    assert rows_of(tmp_path / "in.csv") == [{"column_1": 0, "when": when}]


def test_a_partitioned_table_has_the_columns_that_its_folders_name(tmp_path):
    table = pa.table({"n": [1, 2], "year": [2025, 2026], "city": ["São Paulo", None]})
    pq.write_to_dataset(table, tmp_path, partition_cols=["year", "city"])
    assert rows_of(tmp_path) == table.to_pylist()
    assert rows_of(tmp_path, columns=["year"]) == [{"year": 2025}, {"year": 2026}]


def test_files_that_disagree_are_refused_by_name_unless_the_chosen_columns_agree(tmp_path):
    write(tmp_path / "a.parquet", text=["x"], n=[1], gap=[None])
    write(tmp_path / "b.parquet", n=["2"], text=pa.array(["y"], pa.large_string()), gap=[1.5])
    with pytest.raises(InvalidJobError, match=r"a\.parquet and .*b\.parquet disagree: the column 'n' is int64 in one"):
        items_of(tmp_path)
    assert rows_of(tmp_path, columns=["gap", "text"]) == [{"gap": None, "text": "x"}, {"gap": 1.5, "text": "y"}]
    with pytest.raises(InvalidJobError, match=r"columns names 'Text', but .*a\.parquet has no such.*mean 'text'"):
        items_of(tmp_path, columns=["Text"])


@pytest.mark.parametrize(
    ("extension", "first", "second", "difference"),
    [
        ("csv", "a,b\n1,2", "a,c\n1,2", r"only .*1\.csv has the column 'b'"),
        ("jsonl", '{"a": 1}', '{"a": 1, "b": 2}', r"only .*2\.jsonl has the column 'b'"),
        ("jsonl", '{"a": 1}', '{"a": "1"}', "the column 'a' has numbers in"),
    ],
)
def test_text_files_that_disagree_are_refused_by_name(tmp_path, extension, first, second, difference):
    (tmp_path / f"1.{extension}").write_text(first)
    (tmp_path / f"2.{extension}").write_text(second)
    with pytest.raises(InvalidJobError, match=rf"1\.{extension} and .*2\.{extension} disagree: {difference}"):
        items_of(tmp_path)


def test_a_file_that_changes_while_it_is_in_use_is_noticed(tmp_path):
    write(tmp_path / "in.parquet", n=[1, 2])
    items = items_of(tmp_path / "in.parquet")
    write(tmp_path / "in.parquet", n=[2, 1, 3])
    for use in (lambda: items.read(0, 2), items.dataset.check_unchanged):
        with pytest.raises(JobFailedError, match=r"in\.parquet was changed or deleted while the pool was running"):
            use()


def test_the_driver_reads_only_the_footer_of_a_parquet_file(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(10**6)}), tmp_path / "in.parquet", compression="none", use_dictionary=False)
    sizes, read = [], Disk.read
    monkeypatch.setattr(
        Disk, "read", lambda self, file, start, stop: sizes.append(stop - start) or read(self, file, start, stop)
    )
    assert items_of(tmp_path / "in.parquet").count == 10**6
    assert 0 < sum(sizes) < 100_000


@given(st.integers(1, 400), st.integers(1, 7), st.integers(1, 60), st.lists(st.integers(0, 3), min_size=1))
def test_chunks_are_whole_batches_and_cover_every_item_once_whoever_asks(count, batch_size, block, turns):
    chunks, reaches, taken = Chunks([range(count)], batch_size, range(0, count, block)), [range(0)] * 4, []
    while chunk := chunks.take(reaches[actor := turns[len(taken) % len(turns)]], reaches):
        reaches[actor] = range(chunk.start, chunk.stop + 1)
        chunks.adapt_size(chunk.size, 0.001, 1, 20, was_cut_short=False)
        taken.append(range(chunk.start, chunk.stop))
    assert sorted(item for span in taken for item in span) == list(range(count))
    assert all(span.start % batch_size == 0 for span in taken)


def test_actors_keep_to_row_groups_of_their_own():
    chunks, reaches, readers = Chunks([range(100_000)], 10, range(0, 100_000, 1000)), [range(0)] * 4, set()
    for turn in range(10_000):
        chunk = chunks.take(reaches[turn % 4], reaches)
        reaches[turn % 4] = range(chunk.start, chunk.stop + 1)
        readers.add((turn % 4, chunk.start // 1000))
    assert len(readers) < 110
