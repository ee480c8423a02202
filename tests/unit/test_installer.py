"""What the installer of a job's requirements is given."""

from airflow_provider_distjob.runtime.packages.cache import PackageCache
from airflow_provider_distjob.runtime.packages.interpreter import Interpreter
from airflow_provider_distjob.runtime.packages.uv import Uv
from airflow_provider_distjob.runtime.protocol import environment


def test_a_build_sees_the_keys_of_no_object_store(tmp_path, monkeypatch, capsys):
    for name in (*environment.STORES, *environment.DATA_STORES):
        monkeypatch.setenv(name, "a store's keys")
    monkeypatch.setenv("INDEX_TOKEN", "for the index")
    (tmp_path / "uv").write_text("#!/bin/sh\nenv | grep -e _STORE= -e ^INDEX_TOKEN=\n")
    (tmp_path / "uv").chmod(0o755)
    interpreter = Interpreter("python", "3", package_folders=[], script_folders=[str(tmp_path)])
    Uv(interpreter, PackageCache(tmp_path / "cache", 0), tmp_path).run("sync", folder=tmp_path)
    seen = capsys.readouterr().out
    assert "for the index" in seen
    assert "a store's keys" not in seen
