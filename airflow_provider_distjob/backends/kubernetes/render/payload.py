"""The files that a job's pods mount from its Secret."""

import contextlib
import shlex
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from airflow_provider_distjob.backends.api import NeedsStagingError, Submission
from airflow_provider_distjob.backends.bundle import library_files, with_package_zipped
from airflow_provider_distjob.backends.code import IGNORE_FILE, ArchiveTooLargeError, archive_of, code_files, largest
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, kind_of
from airflow_provider_distjob.backends.kubernetes.render import addresses, pod
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.paths import locate

MAX_BYTES = 1024 * 1024
_PAST_THE_LIMIT = "takes the job past the 1 MB that Kubernetes can ship with it."
_MOST_PEERS_AWAITED = 64


def files(submission: Submission, staging_root: str = "") -> dict[str, bytes]:
    """Reads the DAG's folder, so call it off the event loop."""
    if submission.spec.options.manifest:
        return {}
    spec, plan = submission.spec, addresses.plan_with_addresses(submission)
    found = {
        "start.sh": Path(__file__).with_name("start.sh").read_bytes(),
        "job.sh": _job_script(submission, plan).encode(),
        "passwd": pod.PASSWD.encode(),
        "plan.json": plan.to_json().encode(),
        **with_package_zipped(library_files(spec)),
        **{f"config-{number}": _read(spec, path) for number, path in enumerate(spec.options.config_files)},
        **(_ssh_keys() if spec.uses_ssh else {}),
    }
    found.update(kind_of(submission.ref).secret_files(found))
    room = MAX_BYTES - sum(map(len, [*found.values(), *submission.secrets.values()]))
    if room < 0:
        culprits = {"conf": "config_files", "dist": "items" if spec.pool else "the function's source and arguments"}
        usual = "requirements, or the list of its nodes," if spec.installs_packages else "the list of its nodes"
        raise InvalidJobError(
            f"{culprits.get(max(found, key=lambda name: len(found[name]))[:4], usual)} {_PAST_THE_LIMIT} "
            "Put large files in code, in the image or on a volume (datas)."
        )
    if spec.code and not spec.staged_code:
        found["code.tar.gz"] = _code_archive(submission, room, staging_root)
    if submission.is_dry_run:
        return {name: b"***" if name.endswith(("-key", "_token")) else content for name, content in found.items()}
    return found


def _ssh_keys() -> dict[str, bytes]:
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
    return {"ssh-key": private, "ssh-key.pub": key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)}


def _read(spec: JobSpec, path: str) -> bytes:
    try:
        with locate(spec.base_folder, path).open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidJobError(f"config_files names {path!r}: {error.strerror}. It is relative to the DAG.") from None


def _code_archive(submission: Submission, room: int, staging_root: str) -> bytes:
    paths = code_files(submission.spec)
    with contextlib.suppress(ArchiveTooLargeError):
        if len(archive := archive_of(paths, MAX_BYTES)) <= room:
            return archive
    if staging_root and kind_of(submission.ref).starts_our_script:
        raise NeedsStagingError(staging_root)
    raise InvalidJobError(
        f"code {_PAST_THE_LIMIT} Its largest files are {largest(paths)}. To ship up to 100 MB, set [distjob] "
        "staging_root, or the connection's extra staging_root, to an object store such as s3://conn_id@bucket/prefix. "
        f"Or list what the job does not need in a {IGNORE_FILE} file."
    )


def _job_script(submission: Submission, plan: Plan) -> str:
    """The shell script with this job's settings, which ``start.sh`` sources."""
    spec, kind = submission.spec, kind_of(submission.ref)
    every_peer = [address.host for of_role in plan.addresses.values() for address in of_role]
    ends = [address.host for of_role in plan.addresses.values() for address in (of_role[0], of_role[-1])]
    needs_all = addresses.needs_all_pods(spec) and not spec.definition.has_replaceable_workers
    # A launcher without a DNS name waits for its workers itself, and they do not wait for it.
    awaits_peers = len(every_peer) > 1 and all(every_peer) and needs_all
    needs_python = ""
    if spec.function:
        needs_python = "a function"
    elif any(role.processes > 1 and not role.launched_by for role in spec.roles):
        needs_python = "a node with several processes"
    elif spec.definition.has_replaceable_workers:
        needs_python = spec.definition.title
    elif plan.elastic:
        needs_python = "an elastic job"
    elif plan.has_stages:
        needs_python = "role_sequence"
    elif plan.setup:
        needs_python = "a job with requirements, staged code or an object store"
    elif spec.python:
        needs_python = "this job"
    settings = {
        "python": plan.python,
        "needs_python": needs_python,
        # A gang's pods are scheduled together, so a peer that has no address soon after that has already finished.
        "patience": "30" if kind.is_volcano_gang(spec) else "300",
        "has_rendezvous": "yes" if plan.rendezvous_address else "",
        "peers": " ".join(every_peer if len(every_peer) <= _MOST_PEERS_AWAITED else ends) if awaits_peers else "",
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]

    deciders = [(kind.host(submission.ref.submission, r.name, "#"), r.replicas) for r in spec.roles if r.decides]
    checks = [f"any_resolves {host.replace('#', f' {count} ')}" for host, count in deciders if host]
    can_detect_end = len(checks) == len(deciders) and needs_all and not kind.stops_servers(spec)
    if kind is PLAIN:
        checks = [f"resolves {names.ready_deciders(submission.ref.submission)}"]
    lines += [f"a_decider_lives() {{ {' || '.join(checks) or 'true'}; }}", "case $DISTJOB_ROLE in"]
    for role, role_plan in zip(spec.roles, plan.roles, strict=True):
        env = {} if needs_python else addresses.framework_env(plan, role_plan)
        serves = can_detect_end and not role.decides
        lines += [
            f"  {role.name})",
            f"    serves={'yes' if serves else ''} has_checkpoints={'yes' if role.mounts_claims else ''}",
            f"    set_env() {{ {'; '.join(_export(name, value) for name, value in env.items()) or ':'}; }} ;;",
        ]
    return "\n".join([*lines, "esac", ""])


def _export(name: str, value: str | addresses.IndexedValue) -> str:
    if isinstance(value, str):
        return f"export {name}={shlex.quote(value)}"
    return f"export {name}={shlex.quote(value.before)}$((DISTJOB_INDEX + {value.first})){shlex.quote(value.after)}"
