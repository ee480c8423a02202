"""Collects the files that are shipped with a job."""

import io
import json
import secrets
import zipfile
from collections.abc import Mapping
from pathlib import Path

import airflow_provider_distjob
from airflow_provider_distjob.frameworks.api import Capability
from airflow_provider_distjob.runtime.ranks.function_runner import CALL_FILE, MODULE
from airflow_provider_distjob.spec.job import JobSpec

# provider_info is included because this copy hides the installed package from a job that imports Airflow.
_SHIPPED = ["__init__.py", "exceptions.py", "provider_info.py", "frameworks/*.py", "runtime/**/*.py", "sizing/*.py"]
# These folders of the runtime ship only when needed, since Kubernetes has little room for a job's files.
_FOR_SETUP = {"packages", "setup", "storage"}
_FOR_POOLS = {"packages", "storage", "data", "pool"}
_SCRIPTS = ["frameworks/*.sh", "runtime/**/*.sh"]


def library_files(spec: JobSpec) -> dict[str, bytes]:
    """The files that go on the job's ``PYTHONPATH``, by relative path.

    They are the in-job part of this package, the user's function, and a key with which the nodes authenticate.
    """
    package = Path(airflow_provider_distjob.__file__).parent
    paths = [path for pattern in _SHIPPED for path in sorted(package.glob(pattern))]
    needed = (_FOR_SETUP if spec.needs_setup else set()) | (_FOR_POOLS if spec.needs(Capability.RAY_CLUSTER) else set())
    paths = [path for path in paths if path.parent.name not in (_FOR_SETUP | _FOR_POOLS) - needed]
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
