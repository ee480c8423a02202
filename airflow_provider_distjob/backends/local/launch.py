"""Lays out a job's folder and starts its supervisor."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from airflow_provider_distjob.backends.api import Request, Submission, TransientBackendError
from airflow_provider_distjob.backends.bundle import library_files
from airflow_provider_distjob.backends.code import code_files
from airflow_provider_distjob.backends.local.capacity import cpus_of
from airflow_provider_distjob.backends.local.gpus import allocate_gpus
from airflow_provider_distjob.backends.local.root_folder import RootFolder
from airflow_provider_distjob.backends.local.validation import is_url, search_path
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.agent.commands import module_command
from airflow_provider_distjob.runtime.protocol import environment
from airflow_provider_distjob.runtime.protocol.job_folder import JobFolder, try_lock, write_json
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.supervisor.local import SupervisorSettings
from airflow_provider_distjob.spec.job import JobSpec

_START_LOCK_SECONDS = 30
_RESERVED_BYTES = 256 * 1024
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Airflow's variables hold its database password and its connections. The others would describe another job.
_NOT_INHERITED = ("AIRFLOW", "_AIRFLOW", "__AIRFLOW", "DISTJOB_", "PET_", "TORCHELASTIC_", "TF_CONFIG", "DMLC_")


@dataclasses.dataclass(frozen=True, repr=False)
class LocalRequest(Request):
    plan: Plan
    env_by_role: dict[str, dict[str, str]]


def render(root_folder: RootFolder, submission: Submission, python: str) -> LocalRequest:
    """The documents list the processes that will start. Their ports are 0, since free ones are picked at the start."""
    spec, library = submission.spec, str(root_folder.job(submission.ref.submission).library)
    checkpoint_dir = str(_checkpoint_root(root_folder, spec).absolute() / submission.checkpoint_key)
    plan = submission.plan(os.path.abspath(shutil.which(python) or python), library, str(root_folder.cache))
    envs = {role.name: submission.env(role, checkpoint_dir) for role in spec.roles}
    for env in envs.values():
        if "PYTHONPATH" in env:
            env["PYTHONPATH"] = _with_library(library, env["PYTHONPATH"])
    placed = plan.with_addresses(lambda _: (LOOPBACK, 0))
    documents = [
        {
            "node": replica.name,
            "rank": process.rank,
            "command": list(process.argv),
            "env": {**envs[replica.role.name], **submission.secrets, **process.env},
        }
        for replica in placed.replicas
        for process in placed.processes(replica)
    ]
    return LocalRequest(submission, documents, str(submission.checkpoint_url or checkpoint_dir), plan, envs)


def _checkpoint_root(root_folder: RootFolder, spec: JobSpec) -> Path:
    if not spec.checkpoint_root or is_url(spec.checkpoint_root):
        return root_folder.checkpoints
    start = root_folder.checkpoints if spec.is_base_folder_replaced else spec.base_folder
    return start / Path(spec.checkpoint_root).expanduser()


def launch(root_folder: RootFolder, request: LocalRequest) -> None:
    """Start the job's supervisor, unless the job already has a status."""
    submission = request.submission
    folder = root_folder.job(submission.ref.submission)
    root_folder.create()
    folder.path.mkdir(mode=0o700, exist_ok=True)

    wait_until = time.monotonic() + _START_LOCK_SECONDS
    while not folder.status.exists():
        lock = try_lock(folder.lock)
        if lock is None:
            if time.monotonic() > wait_until:
                raise TransientBackendError(f"Another process is still starting {submission.ref.submission}.")
            time.sleep(0.02)
            continue
        try:
            if not folder.status.exists():
                if not submission.checkpoint_url:
                    Path(request.checkpoint_dir).mkdir(parents=True, exist_ok=True)
                work = _working_folder(root_folder, folder, submission.spec)
                shared_env = _write_folder(root_folder, folder, request, work)
                _start_supervisor(folder, lock, {**shared_env, **submission.secrets}, work)
        finally:
            os.close(lock)


def _with_library(library: str, python_path: str | None) -> str:
    return os.pathsep.join(filter(None, [library, python_path]))


def _write_folder(root_folder: RootFolder, folder: JobFolder, request: LocalRequest, work: Path) -> dict[str, str]:
    """Returns the environment that all roles start from. It may hold the worker's secrets, so it is not saved."""
    submission = request.submission
    spec, options = submission.spec, submission.spec.options
    write_json(folder.ref, {"ref": submission.ref.to_dict()})
    folder.reserve.write_bytes(os.urandom(_RESERVED_BYTES))
    folder.ready.mkdir(exist_ok=True)
    for name, content in library_files(spec).items():
        (folder.library / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.library / name).write_bytes(content)
    folder.plan.write_text(request.plan.to_json())

    shared = _shared_environment(folder, submission, request.plan.python)
    log_dir = Path(options.log_dir) if options.given("log_dir") else work / options.log_dir.lstrip("/")
    if options.has_log_dir:
        log_dir.mkdir(parents=True, exist_ok=True)
        shared[environment.LOG_DIR] = str(log_dir)
    if spec.size:
        shared.update({environment.SIZE_FILE: str(folder.size), environment.NODES_FILE: str(folder.nodes)})
    shared["PYTHONPATH"] = _with_library(request.plan.library, shared.get("PYTHONPATH"))

    gpus = allocate_gpus(spec)
    sync = ["/bin/sh", str(folder.library / "sync.sh"), str(options.sync_mode), str(options.sync_source), "code"]
    settings = SupervisorSettings(
        lease_folder=str(root_folder.leases),
        gpus=gpus.devices,
        gpus_by_role=gpus.by_role,
        reserve_gpus=gpus.reserve,
        announces_start=spec.function is not None,
        limits=submission.limits,
        env_by_role=request.env_by_role,
        folder_by_role={role.name: role.working_dir or str(work) for role in spec.roles},
        sync=sync if options.sync_mode else [],
        tensorboard=["tensorboard", "--logdir", str(log_dir)] if options.enable_tensorboard else [],
        cpus_by_role={role.name: cpus_of(role) for role in spec.roles},
        size=spec.size.to_dict() if spec.size else None,
    )
    folder.settings.write_text(json.dumps(dataclasses.asdict(settings)))
    return shared


def _working_folder(root_folder: RootFolder, folder: JobFolder, spec: JobSpec) -> Path:
    if spec.options.working_dir:
        return Path(spec.options.working_dir)
    work = root_folder.work(folder.path.name)
    work.mkdir(mode=0o700, exist_ok=True)
    copied = {}
    for name, source in code_files(spec).items():
        target = work / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copy2(source, target)
        copied[name] = target.stat().st_mtime_ns
    write_json(folder.shipped_files, {"modified": copied})
    return work


def _shared_environment(folder: JobFolder, submission: Submission, python: str) -> dict[str, str]:
    spec = submission.spec
    ranks = sum(role.replicas * role.processes for role in spec.roles if role.decides or role.launched_by)
    return {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // ranks)),
        **spec.definition.default_variables(spec.role_plans()[0]),
        **{name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)},
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"], _LOOPBACK_INTERFACE),
        "PATH": search_path(python),
        environment.JOB_ID: submission.ref.submission,
        environment.READY_DIR: str(folder.ready),
        environment.SCRATCH: str(folder.path / "scratch"),
    }


def _start_supervisor(folder: JobFolder, lock: int, env: dict[str, str], working_folder: Path) -> None:
    # The supervisor gets its own session and no inherited stream, so that it outlives the task and does not block it.
    with folder.supervisor_log.open("ab") as log:
        started = subprocess.run(
            [*module_command(folder.library, "supervisor.local"), str(folder.path), str(lock)],
            env=env,
            cwd=working_folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            pass_fds=[lock],
            check=False,
        )
    if started.returncode:
        output = folder.supervisor_log.read_text(errors="replace")[-2000:]
        raise BackendError(f"The supervisor of {folder.path.name} could not start:\n{output}")
