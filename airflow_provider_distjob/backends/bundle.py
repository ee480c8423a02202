"""Collects the files that are shipped with a job."""

import io
import json
import os
import secrets
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import airflow_provider_distjob
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.ranks.function_runner import CALL_FILE, MODULE
from airflow_provider_distjob.spec.job import JobSpec

MAX_CODE_BYTES = 100 * 1024 * 1024
IGNORE_FILE = ".distjobignore"
_ALWAYS_IGNORED = [".git", ".env", ".env.*", "__pycache__", ".mypy_cache", ".ruff_cache", ".pytest_cache", ".DS_Store"]
# provider_info is included because this copy hides the installed package from a job that imports Airflow.
_SHIPPED = ["__init__.py", "exceptions.py", "provider_info.py", "frameworks/*.py", "runtime/**/*.py", "sizing/*.py"]
_SCRIPTS = ["frameworks/*.sh", "runtime/**/*.sh"]


def library_files(spec: JobSpec) -> dict[str, bytes]:
    """The files that go on the job's ``PYTHONPATH``, by relative path.

    They are the in-job part of this package, the user's function, and a key with which the nodes authenticate.
    """
    package = Path(airflow_provider_distjob.__file__).parent
    paths = [path for pattern in _SHIPPED for path in sorted(package.glob(pattern))]
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    files["sitecustomize.py"] = files.pop(f"{package.name}/runtime/ranks/sitecustomize.py")
    files.update({path.name: path.read_bytes() for pattern in _SCRIPTS for path in sorted(package.glob(pattern))})
    files["job-key"] = secrets.token_hex(32).encode()
    if spec.function:
        files[f"{MODULE}.py"] = spec.function.source.encode()
        files[CALL_FILE] = json.dumps(spec.function.model_dump(exclude={"source"})).encode()
    return files


def with_package_zipped(library: Mapping[str, bytes]) -> dict[str, bytes]:
    """Pack the package into one zip file, for a backend that cannot ship folders or many files."""
    package = zipped({name: (content, 0o600) for name, content in library.items() if "/" in name})
    return {"library.zip": package, **{name: content for name, content in library.items() if "/" not in name}}


def zipped(files: Mapping[str, tuple[bytes, int]]) -> bytes:
    """A zip archive of files that are each given as their content and their mode."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, (content, mode) in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def code_files(spec: JobSpec, *other_ignore_files: str) -> dict[str, Path]:
    """The files of the ``code`` folder, by relative path. Links are followed."""
    if spec.code is None:
        return {}
    files, total = {}, 0
    try:
        for name, path in _walk(spec.code, [IGNORE_FILE, *other_ignore_files]):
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


def _walk(root: Path, ignore_files: list[str]) -> Iterator[tuple[str, Path]]:
    from pathspec import GitIgnoreSpec

    paths = filter(Path.is_file, (root / name for name in ignore_files))
    own_rules = [line for path in paths for line in path.read_text("utf-8-sig", errors="replace").splitlines()]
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
