"""Sets a node up before its ranks start, and has their last checkpoint uploaded when they end."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.layout import Process, RoleReplica, replicas_of
from airflow_provider_distjob.runtime.agent.child import ChildProcess
from airflow_provider_distjob.runtime.agent.commands import library_folder, module_command
from airflow_provider_distjob.runtime.agent.process_tree import owner_mark
from airflow_provider_distjob.runtime.agent.setup_hooks import SetupError, SetupHooks, SetupHost
from airflow_provider_distjob.runtime.packages.environments import Environment, Versions
from airflow_provider_distjob.runtime.packages.job_environment import activate
from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.redaction import job_redactor
from airflow_provider_distjob.runtime.protocol.setup import Setup
from airflow_provider_distjob.runtime.setup import ray_worker
from airflow_provider_distjob.runtime.setup.prepare import Prepared, cache_of
from airflow_provider_distjob.runtime.setup.uploader_client import UploaderClient
from airflow_provider_distjob.runtime.storage.exits import ExitKind
from airflow_provider_distjob.runtime.storage.manifests import Member

_PROGRESS_SECONDS = 30
_BACKEND_FIRST_SECONDS = 5
"""A backend that enforces ``startup_timeout`` gets this head start, since only it can report a timeout as one."""


class NodeSetup(SetupHooks):
    def __init__(
        self,
        host: SetupHost,
        plan: Plan,
        setup: Setup,
        members_of: Callable[[Plan], list[Member]],
    ) -> None:
        self._host = host
        self._plan = plan
        self._setup = setup
        self._members_of = members_of
        # The ranks do not inherit the stores' credentials.
        self._credentials = {one: os.environ.pop(one) for one in environment.STORES if one in os.environ}
        self._time_left = (setup.timeout or math.inf) + _BACKEND_FIRST_SECONDS
        """Only this node's own work counts. Its peers may still be waiting for their machines."""
        self._prepared = Prepared()
        self._folder: Path | None = None
        self._python = plan.python
        self._attempt = ""
        self._round = 0
        self._uploader: UploaderClient | None = None
        self._member: Member | None = None
        """This node, from the beginning of a round until its checkpoint folder has been dealt with."""

    def prepare(self) -> dict[str, Any]:
        staging = {name: value for name, value in self._credentials.items() if name == environment.STAGING_STORE}
        self._prepared = self._run_step(staging)
        installed = self._prepared.environment
        attempt = os.urandom(4).hex() if self._plan.rendezvous_address or self._plan.elastic else ""
        return {"attempt": attempt, "versions": Environment(Path(installed)).versions if installed else None}

    def follow(self, leader: Mapping[str, Any]) -> None:
        self._attempt = leader["attempt"]
        if not self._prepared.environment:
            return
        installed = Environment(Path(self._prepared.environment))
        if leader["versions"] and installed.versions.needed_to_match(Versions(*leader["versions"])):
            installed = Environment(
                Path(self._run_step({environment.VERSIONS: json.dumps(leader["versions"])}).environment)
            )
        # A launcher passes its own paths to other pods, so there the environment must have the same path in all.
        folder = Path(os.environ[environment.SCRATCH]) if environment.IP in os.environ else self._own_folder()
        try:
            self._python = activate(installed, folder / "venv")
        except OSError as error:
            raise SetupError(f"The job's environment cannot be made: {error}.") from None
        ray_worker.start_workers_through_this_module(self._prepared.base_python, installed.versions)

    def adapt(self, process: Process) -> Process:
        """A bare name such as ``python`` finds the environment through ``PATH``. A path has to be replaced."""
        replaced = {self._plan.python: self._python} if os.sep in self._plan.python else {}
        env = {name: replaced.get(value, value) for name, value in process.env.items()}
        return dataclasses.replace(process, argv=[replaced.get(word, word) for word in process.argv], env=env)

    def restore(self) -> None:
        self._restore("restore", {})

    def begin_round(self, layout: Plan, place: str, number: int, *, keeps_ranks: bool) -> None:
        members = self._members_of(layout) if self._setup.checkpoints else []
        follows_hosts = bool(layout.elastic and not layout.elastic.restarts)
        arguments = {"node": place, "number": number, "attempt": self._attempt, "members": members}
        self._restore("begin", {**arguments, "keeps_ranks": keeps_ranks, "counts_commits": not follows_hosts})
        self._member, self._round = next((one for one in members if one.name == place), None), number

    def _restore(self, action: str, arguments: Mapping[str, Any]) -> None:
        if not self._setup.checkpoints:
            return
        # The uploader may have died with the lost node that started it.
        if self._uploader is None or self._uploader.has_died:
            folder = os.environ[environment.CHECKPOINT_DIR]
            self._uploader = UploaderClient(Path(folder), self._plan.job_id, self._tell)
            command = module_command(library_folder(), "storage.server", self._prepared.store_python)
            env = {**os.environ, **self._credentials, environment.OWNER: owner_mark(self._plan.nonce, "uploader")}
            self._uploader.connect([*command, str(self._own_folder() / "plan.json"), folder], env, self._wait)
        if problem := self._uploader.request(action, self._saying("restored", self._wait), **arguments):
            raise SetupError(f"The checkpoint folder cannot be restored: {problem}")
        self._time_left = math.inf

    def poll(self) -> None:
        if self._uploader and not self._uploader.has_died:
            self._uploader.poll()
            if self._uploader.has_died:
                self._tell(
                    "warning", "The checkpoint uploader has died, so no checkpoints are saved until another starts."
                )

    def excuses_failure(self) -> bool:
        if not self._uploader or not self._member or self._member.decides:
            return False
        return not self._uploader.request("ask_success", self._wait_while_stopping)

    def note_stop(self) -> None:
        if self._uploader and self._member:
            self._uploader.request("stop", self._wait_while_stopping, node=self._member.name, number=self._round)

    def finish_round(self, children: Sequence[ChildProcess]) -> None:
        if not self._uploader or not (member := self._member):
            return
        self._member = None
        exit_kind = ExitKind.of(children)
        if member.ranks and not member.decides:
            # Only their launcher knows how this node's ranks have ended.
            exit_kind = max(exit_kind, ExitKind.INTERRUPTED)
        wait = self._saying("uploaded", self._wait_while_stopping)
        problem = self._uploader.request("finish", wait, node=member.name, number=self._round, exit_kind=exit_kind)
        if problem and exit_kind is ExitKind.SUCCEEDED:
            raise SetupError(
                f"The ranks have succeeded, but their last checkpoint cannot be uploaded: {problem} "
                f"Its files stay in {os.environ[environment.CHECKPOINT_DIR]} on this node until the next try."
            )
        if problem:
            self._tell("note", f"The last checkpoint cannot be uploaded: {problem}")

    def close(self) -> None:
        if self._uploader:
            self._uploader.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _run_step(self, env: Mapping[str, str]) -> Prepared:
        plan_file, result_file = (self._own_folder() / name for name in ("plan.json", "prepared.json"))
        argv = [*module_command(library_folder(), "setup.prepare"), str(plan_file), str(result_file)]
        while True:
            step = self._host.start_step(Process(argv, env, rank=None))
            while step.exit_code is None:
                self._wait()
            if (prepared := Prepared.read(result_file)).problem:
                raise SetupError(prepared.problem)
            # Another job may have evicted an entry in the moment since the step let go of it.
            entries = filter(None, [prepared.environment, prepared.store_environment])
            if all(cache_of(self._setup).hold(Path(entry)) for entry in entries):
                return prepared

    def _own_folder(self) -> Path:
        if self._folder is None:
            os.makedirs(os.environ[environment.SCRATCH], exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="setup-", dir=os.environ[environment.SCRATCH]))
            (self._folder / "plan.json").write_text(self._plan.to_json())
        return self._folder

    def _wait(self) -> None:
        if self._time_left < 0:
            raise SetupError(
                f"The node was not set up within the startup_timeout of {self._setup.timeout:g} s. "
                "Its log shows the step that it had reached."
            )
        began = time.monotonic()
        self._host.wait()
        self._time_left -= time.monotonic() - began

    def _wait_while_stopping(self) -> None:
        self._host.wait(even_if_stopping=True)

    def _saying(self, what: str, wait: Callable[[], None]) -> Callable[[], None]:
        """Add a line to the log now and then. A job that is silent through a long transfer would count as stalled."""
        seconds, said_at = (
            min(_PROGRESS_SECONDS, float(os.environ.get(environment.STACK_INTERVAL, "inf"))),
            time.monotonic(),
        )

        def wait_and_say() -> None:
            nonlocal said_at
            if time.monotonic() - said_at > seconds:
                said_at = time.monotonic()
                self._tell("note", f"The checkpoint is still being {what}.")
            wait()

        return wait_and_say

    def _tell(self, kind: str, text: str) -> None:
        text = job_redactor()(text)
        frames = messages.encode(self._plan.nonce, "warning", {"text": text}) if kind == "warning" else []
        self._host.output.write(b"".join([f"[distjob] {text}\n".encode(errors="replace"), *frames]))


def members_of(layout: Plan) -> list[Member]:
    """The nodes that run any process, each with its share of the ranks."""
    roles = [role for role in layout.roles if layout.processes(RoleReplica(role, 0))]
    roles = [role for role in roles if role.decides or not layout.definition.has_replaceable_workers]
    # Where a launcher numbers the ranks, they run on its workers, or beside it if those have no process of their own.
    ranked = layout.definition.ranked_roles(roles) or [role for role in roles if not role.decides] or roles
    return [Member(one.name, one.role.processes * (one.role in ranked), one.role.decides) for one in replicas_of(roles)]
