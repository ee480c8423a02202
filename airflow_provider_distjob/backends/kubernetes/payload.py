"""The files that a job's pods mount from its Secret."""

from __future__ import annotations

import dataclasses
import gzip
import io
import shlex
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_provider_distjob.backends.base import Submission
from airflow_provider_distjob.backends.bundle import code_files, library_files
from airflow_provider_distjob.backends.kubernetes import names, pod
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.base import Address
from airflow_provider_distjob.runtime.plan import Plan
from airflow_provider_distjob.spec.job import JobSpec

MAX_BYTES = 1024 * 1024
PORT = 29500
DEFAULT_PYTHON = "python3"
_MOST_PEERS_AWAITED = 64


def placed_plan(submission: Submission) -> Plan:
    plan = submission.plan(submission.spec.python or DEFAULT_PYTHON)
    addresses = {
        role.name: [Address(names.host(submission.ref, role.name, number), PORT) for number in range(role.replicas)]
        for role in plan.roles
    }
    if len(plan.replicas) == 1:
        addresses = {role: [Address("127.0.0.1", PORT)] for role in addresses}
    return dataclasses.replace(plan, addresses=addresses)


def files(submission: Submission) -> dict[str, bytes]:
    """Reads the DAG's folder, so call it off the event loop."""
    spec, plan = submission.spec, placed_plan(submission)
    library = library_files(spec)
    found = {
        "start.sh": Path(__file__).with_name("start.sh").read_bytes(),
        "job.sh": _job_script(spec, plan).encode(),
        "plan.json": plan.to_json().encode(),
        "library.zip": _zip({name: content for name, content in library.items() if "/" in name}),
        **{name: content for name, content in library.items() if "/" not in name},
        **{f"config-{number}": _read(spec, path) for number, path in enumerate(spec.options.config_files)},
        **({"code.tar.gz": _archive(code_files(spec))} if spec.code else {}),
    }
    if sum(map(len, [*found.values(), *submission.secrets.values()])) > MAX_BYTES:
        largest = max(found, key=lambda name: len(found[name]))
        culprit = {"code": "code", "conf": "config_files", "dist": "the function's source and arguments"}
        raise _too_large(culprit.get(largest[:4], "the list of its nodes"))
    return found


def _too_large(culprit: str) -> InvalidJobError:
    return InvalidJobError(
        f"{culprit} takes the job past the 1 MB that Kubernetes can ship with it. List data in a .distjobignore file, "
        "put large files in the image or on a volume (datas), or fetch code in an init container (pod_template)."
    )


def _read(spec: JobSpec, path: str) -> bytes:
    try:
        with (spec.base_folder / Path(path).expanduser()).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidJobError(f"config_files names {path!r}: {error.strerror}. It is relative to the DAG.") from None


def _zip(contents: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _archive(paths: Mapping[str, Path]) -> bytes:
    class Bounded(io.BytesIO):
        def write(self, data: bytes, /) -> int:  # type: ignore[override]
            if self.tell() > MAX_BYTES:
                raise _too_large("code")
            return super().write(data)

    buffer = Bounded()
    with gzip.GzipFile(fileobj=buffer, mode="wb", mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for name, path in paths.items():
            entry, details = tarfile.TarInfo(name), path.stat()
            entry.size, entry.mtime = details.st_size, int(details.st_mtime)
            entry.mode = 0o755 if details.st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)
    return buffer.getvalue()


def _job_script(spec: JobSpec, plan: Plan) -> str:
    """What start.sh needs to know of this job."""
    every_peer = [address.host for addresses in plan.addresses.values() for address in addresses]
    if len(every_peer) == 1:
        every_peer = []
    ends = [address.host for addresses in plan.addresses.values() for address in (addresses[0], addresses[-1])]
    needs_python = ""
    if spec.function:
        needs_python = "a function"
    elif any(role.processes > 1 for role in plan.roles):
        needs_python = "a node with several processes"
    elif spec.python:
        needs_python = "this job"
    settings = {
        "python": spec.python or DEFAULT_PYTHON,
        "needs_python": needs_python,
        "started": pod.STARTED_FILE,
        "peers": " ".join(every_peer if len(every_peer) <= _MOST_PEERS_AWAITED else ends),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    lines += ['replica="$DISTJOB_ROLE-$DISTJOB_INDEX"', "stopped=", "wire() {", "  case $DISTJOB_ROLE in"]
    for role in () if needs_python else plan.roles:
        envs = [plan.processes(replica)[0].env for replica in plan.replicas if replica.role is role]
        lines += [
            f"  {role.name})",
            *(f"    {_export(name, [env[name] for env in envs])}" for name in envs[0]),
            "    ;;",
        ]
    return "\n".join([*lines, "  esac", "}", ""])


def _export(name: str, values: Sequence[str]) -> str:
    """Sets a variable from the pod's index, given its value in each replica of a role."""
    if len(set(values)) == 1:
        return f"export {name}={shlex.quote(values[0])}"
    if list(values) == [str(index) for index in range(len(values))]:
        return f'export {name}="$DISTJOB_INDEX"'
    cases = " ".join(f"{index}) export {name}={shlex.quote(value)} ;;" for index, value in enumerate(values))
    return f"case $DISTJOB_INDEX in {cases} esac"
