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
