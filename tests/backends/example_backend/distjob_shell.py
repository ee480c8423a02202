"""A small backend from another package: each node is a shell in the background, and each job a folder.

It uses only the provider's public names. It runs commands, one process to a node, and ships no code.
"""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from airflow_provider_distjob.backends.api import Backend, BackendStatus, Capability, LogChunk, Placement, Request, Stop
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import JobRef, JobState, ReplicaStatus

# The shell signals its own process group when the job is cancelled, or when a node has failed. It does so repeatedly,
# since the command may not have started yet, and it ignores the signal while it records the exit code.
_RUN_NODE = """
name=$1; shift
trap : TERM
(trap '' TERM; until [ -e $name.exit ]; do if [ -e stop.json ] || [ -e failed ]; then kill 0; fi; sleep 0.1; done) &
"$@" >$name.log 2>&1
code=$?
trap '' TERM
[ $code = 0 ] || [ -e failed ] || echo $name >failed
echo $code >$name.tmp && mv $name.tmp $name.exit
"""


def create(conn_id, connection):
    return ShellBackend(Path(connection["folder"]))


class ShellBackend(Backend):
    name = "shell"
    title = "a shell"
    capabilities = frozenset({Capability.MASTER_ADDRESS, Capability.TF_CONFIG, Capability.PEER_ADDRESSES})

    def __init__(self, root):
        self._root = root

    async def check(self, spec, *, offline=False):
        if spec.function or spec.code or any(role.processes > 1 for role in spec.roles):
            raise InvalidJobError("A shell runs only commands, one to a node. Use another connection.")
        return Placement({"folder": str(self._root)})

    async def render(self, submission):
        checkpoint_dir = str(self._root / "checkpoints" / submission.checkpoint_key)
        roles, ports = {role.name: role for role in submission.spec.roles}, iter(range(29500, 30000))
        plan = submission.plan("python", "")
        plan = plan.with_addresses(lambda replica: ("127.0.0.1", next(ports)))
        nodes = [
            {
                "name": replica.name,
                "ranks": list(plan.ranks(replica)),
                "argv": list(process.argv),
                "env": {
                    **submission.env(roles[replica.role.name], checkpoint_dir),
                    **submission.secrets,
                    **process.env,
                },
            }
            for replica in plan.replicas
            for process in plan.processes(replica)
        ]
        return Request(submission, nodes, checkpoint_dir)

    async def submit(self, request):
        await asyncio.to_thread(_start, request)

    async def status(self, ref):
        return await asyncio.to_thread(_status, _folder(ref))

    async def logs(self, ref, replica, cursor):
        path, count = _folder(ref) / f"{replica}.log", int(cursor or 0)
        while True:
            has_ended = (await self.status(ref)).state.is_finished
            lines = path.read_bytes().splitlines(keepends=True)[count:] if path.exists() else []
            for line in (line for line in lines if has_ended or line.endswith(b"\n")):
                count += 1
                yield LogChunk([line], str(count))
            if has_ended:
                return
            await asyncio.sleep(0.2)

    async def cancel(self, ref, stop):
        path = _folder(ref) / "stop.json"
        if not (await self.status(ref)).state.is_finished and not path.exists():
            path.with_suffix(".tmp").write_text(json.dumps(stop.to_dict()))
            path.with_suffix(".tmp").rename(path)

    async def list_jobs(self, name=None, location=None):
        paths = sorted(self._root.glob("*/job.json"), key=os.path.getmtime, reverse=True)
        return [JobRef.from_dict(json.loads(path.read_text())["ref"]) for path in paths]


def _folder(ref):
    return Path(ref.location["folder"], ref.submission)


def _start(request):
    folder = _folder(request.submission.ref)
    if folder.exists():
        return
    folder.mkdir(parents=True)
    nodes = [{"name": node["name"], "ranks": node["ranks"]} for node in request.documents]
    (folder / "job.json").write_text(json.dumps({"ref": request.submission.ref.to_dict(), "nodes": nodes}))
    for node in request.documents:
        command = ["sh", "-c", 'setsid sh -c "$0" sh "$@" &', _RUN_NODE, node["name"], *node["argv"]]
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"], **node["env"]}, check=True, **quiet)


def _status(folder):
    if not (folder / "job.json").exists():
        return BackendStatus(state=JobState.MISSING)
    codes = {path.stem: int(path.read_text()) for path in folder.glob("*.exit")}
    first_failure = (folder / "failed").read_text().strip() if (folder / "failed").exists() else None
    replicas = [
        ReplicaStatus(
            **node,
            has_output=True,
            exit_code=codes.get(node["name"]),
            stopped=first_failure not in (None, node["name"]),
        )
        for node in json.loads((folder / "job.json").read_text())["nodes"]
    ]
    if len(codes) < len(replicas):
        return BackendStatus(state=JobState.RUNNING, replicas=replicas)
    status = BackendStatus(state=JobState.FAILED if any(codes.values()) else JobState.SUCCEEDED, replicas=replicas)
    if (folder / "stop.json").exists():
        return status.stopped_by(Stop.from_dict(json.loads((folder / "stop.json").read_text())))
    return status
