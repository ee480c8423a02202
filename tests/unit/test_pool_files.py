import pytest

from airflow_provider_distjob.runtime.pool import files
from airflow_provider_distjob.runtime.protocol.redaction import Redactor


def test_results_past_the_limit_are_refused_before_the_work_is_done(monkeypatch):
    monkeypatch.setattr(files, "MAX_RESULTS_BYTES", 10_000)
    results = files.Results()
    results.add(0, ["x" * 50, *[0] * 1000])
    with pytest.raises(ValueError, match="Set output_path"):
        results.add(1001, ["x" * 50] * 1000)


def test_a_file_of_results_drops_a_half_written_line_and_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "job_redactor", lambda: Redactor(["planted"]))
    first = files.ResultsFile(str(tmp_path / "out"), "work")
    first.add(1, [{"error": "bad key planted"}])
    first.add(0, [0])
    (draft,) = tmp_path.iterdir()
    draft.write_text(draft.read_text() + '{"half')
    assert files.ResultsFile(str(tmp_path / "out"), "other work").count == 0
    second = files.ResultsFile(str(tmp_path / "out"), "work")
    second.add(second.count, [2])
    assert second.finish()["count"] == 3
    assert (tmp_path / "out").read_text() == '0\n{"error": "bad key ***"}\n2\n'


def test_a_bad_line_of_items_is_named_before_any_work(tmp_path):
    (tmp_path / "in").write_text("1\n\n{oops}\n", encoding="utf-16")
    with pytest.raises(ValueError, match="line 3 of"):
        files.Items(str(tmp_path / "in"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"], ids=["plain", "marked"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_items_load_in_every_unicode_encoding(tmp_path, encoding, byte_order_mark, newline):
    lines = ['{"a":\t"café\u2028"}', "", '"\\ud83d\\ude00"', "1"]
    (tmp_path / "in").write_bytes((byte_order_mark + newline.join(lines)).encode(encoding))
    assert list(files.Items(str(tmp_path / "in")).after(0)) == [{"a": "café\u2028"}, "😀", 1]


def test_an_items_file_that_cannot_be_decoded_is_named_with_the_cause(tmp_path):
    (tmp_path / "in.jsonl").write_text('1\n"café"\n', encoding="cp1252")
    with pytest.raises(ValueError, match=r"in\.jsonl is not valid utf-8 .*invalid continuation byte.*Save the file as"):
        files.Items(str(tmp_path / "in.jsonl"))
