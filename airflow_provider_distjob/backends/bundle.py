"""The files that travel with a job."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import airflow_provider_distjob
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.function_runner import CALL_FILE, MODULE
from airflow_provider_distjob.spec.job import JobSpec

MAX_CODE_BYTES = 100 * 1024 * 1024
IGNORE_FILE = ".distjobignore"
_ALWAYS_IGNORED = [".git", ".env", ".env.*", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache", ".DS_Store"]
_SHIPPED = ["__init__.py", "exceptions.py", "frameworks/*.py", "runtime/**/*.py", "sizing/*.py"]
_SCRIPTS = ["frameworks/*.sh", "runtime/*.sh"]


def library_files(spec: JobSpec) -> dict[str, bytes]:
    """What goes on the job's ``PYTHONPATH``, by relative path.

    That is the in-job part of this package, the function, and a password with which the nodes may know each other.
    """
    package = Path(airflow_provider_distjob.__file__).parent
    paths = [path for pattern in _SHIPPED for path in sorted(package.glob(pattern))]
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    files["sitecustomize.py"] = files.pop(f"{package.name}/runtime/sitecustomize.py")
    files.update({path.name: path.read_bytes() for pattern in _SCRIPTS for path in sorted(package.glob(pattern))})
    files["job-key"] = secrets.token_hex(32).encode()
    if spec.function:
        files[f"{MODULE}.py"] = spec.function.source.encode()
        files[CALL_FILE] = json.dumps(spec.function.model_dump(exclude={"source"})).encode()
    return files


def code_files(spec: JobSpec) -> dict[str, Path]:
    """The files of the ``code`` folder, by relative path. Links are followed."""
    if spec.code is None:
        return {}
    files, total = {}, 0
    try:
        for name, path in _walk(spec.code):
            if not os.access(path, os.R_OK):
                raise InvalidJobError(f"code: {path} cannot be read. Allow it, or list it in {IGNORE_FILE}.")
            files[name] = path
            total += path.stat().st_size
            if total > MAX_CODE_BYTES:
                raise InvalidJobError(
                    f"code: {spec.code} is larger than the limit of 100 MB, which {name} went past. "
                    f"List data and outputs in a {IGNORE_FILE} file there; it reads like .gitignore."
                )
    except OSError as error:
        raise InvalidJobError(f"code: {error.filename} cannot be read: {error.strerror}.") from None
    return files


def _walk(root: Path) -> Iterator[tuple[str, Path]]:
    from pathspec import GitIgnoreSpec

    rules = root / IGNORE_FILE
    own_rules = rules.read_text(encoding="utf-8-sig", errors="replace").splitlines() if rules.is_file() else []
    ignored = GitIgnoreSpec.from_lines([*_ALWAYS_IGNORED, *own_rules])

    def visit(folder: Path, above: frozenset[Path]) -> Iterator[tuple[str, Path]]:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(root).as_posix()
            if path.is_file() and not ignored.match_file(name):
                yield name, path
            elif path.is_dir() and not ignored.match_file(f"{name}/"):
                is_loop, is_virtualenv = path.resolve() in above, (path / "pyvenv.cfg").exists()
                if not is_loop and not is_virtualenv:
                    yield from visit(path, above | {path.resolve()})

    return visit(root, frozenset([root.resolve()]))
