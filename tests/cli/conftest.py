import json
from typing import NamedTuple

import pytest


class Said(NamedTuple):
    code: object
    out: str
    err: str

    @property
    def rows(self):
        assert not self.code, self
        return json.loads(self.out)


@pytest.fixture
def distjob(database, capsys, monkeypatch):
    """Runs `airflow distjob` through Airflow's own parser, in this process."""
    from airflow.cli.cli_parser import get_parser

    def run(*words):
        capsys.readouterr()
        monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "")  # So that it is undone.
        try:
            args = get_parser().parse_args(["distjob", *map(str, words)])
            code = args.func(args)
        except SystemExit as ending:
            code = ending.code
        return Said(code, *capsys.readouterr())

    return run


@pytest.fixture
def job_file(tmp_path):
    def write(**options):
        (tmp_path / "job.json").write_text(json.dumps({"kind": "pytorch", **options}))
        return tmp_path / "job.json"

    return write
