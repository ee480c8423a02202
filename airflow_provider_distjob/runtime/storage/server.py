"""The uploader's process. Node agents and ranks on the same machine reach it over loopback, in lines of JSON.

It needs obstore, which the node agent cannot import. It ends when the last agent has disconnected.
Usage: ``python -m <this module> PLAN_FILE CHECKPOINT_DIR``
"""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.protocol import environment, sockets
from airflow_provider_distjob.runtime.protocol.job_folder import write_json
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.runtime.protocol.setup import CheckpointUpload, uploader_address, uploader_folder
from airflow_provider_distjob.runtime.storage.bucket import provide_root_certificates
from airflow_provider_distjob.runtime.storage.exits import ExitKind
from airflow_provider_distjob.runtime.storage.manifests import Member
from airflow_provider_distjob.runtime.storage.uploader import Uploader

_FIRST_AGENT_SECONDS = 60


class UploaderServer:
    def __init__(self, settings: CheckpointUpload, submission: str, folder: Path) -> None:
        self._folder = folder
        self._submission = submission
        self._token = secrets.token_hex(16)
        self._agents: list[socket.socket] = []
        self._lock = threading.Lock()
        self._copies = uploader_folder(folder) / "copies"
        shutil.rmtree(self._copies, ignore_errors=True)
        self._copies.mkdir()
        access = json.loads(os.environ.get(environment.CHECKPOINT_STORE, "{}"))
        self._uploader = Uploader(settings, access, folder, self._copies, submission, self._tell)

    def run(self) -> None:
        listener = sockets.listen(LOOPBACK, 0)
        address = {"port": listener.getsockname()[1], "token": self._token, "submission": self._submission}
        write_json(uploader_address(self._folder), address)
        listener.settimeout(_FIRST_AGENT_SECONDS)
        while True:
            try:
                threading.Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()
            except socket.timeout:
                with self._lock:
                    self._exit_if_unused()

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as lines:
            with contextlib.suppress(OSError, ValueError):
                if hmac.compare_digest(lines.readline(100).strip(), self._token.encode()):
                    for line in lines:
                        # Go on reading, so that an agent which leaves in the middle of a request is noticed.
                        threading.Thread(target=self._answer, args=[connection, json.loads(line)], daemon=True).start()
            with self._lock:
                if connection in self._agents:
                    self._agents.remove(connection)
                    self._exit_if_unused()

    def _answer(self, connection: socket.socket, request: dict[str, Any]) -> None:
        uploader, action, problem = self._uploader, request.pop("do"), ""
        try:
            if action == "attach":
                with self._lock:
                    self._agents.append(connection)
            elif action == "begin":
                uploader.begin(members=[Member(*one) for one in request.pop("members")], **request)
            elif action == "restore":
                uploader.restore()
            elif action == "commit_alone":
                uploader.commit_alone()
            elif action == "commit":
                uploader.commit(**request)
            elif action == "expect_commits":
                uploader.expect_commits(**request)
            elif action == "stop":
                uploader.last_upload.note_stop(**request)
            elif action == "ask_success":
                problem = "" if uploader.last_upload.has_job_succeeded() else "The job has not succeeded."
            else:
                uploader.last_upload.finish(request["node"], request["number"], ExitKind(request["exit_kind"]))
        except Exception as error:
            problem = str(error) or repr(error)
        self._send(connection, {"done": action, "problem": problem})

    def _tell(self, kind: str, text: str) -> None:
        for agent in self._agents[:1]:
            self._send(agent, {kind: text})

    def _send(self, connection: socket.socket, message: dict[str, Any]) -> None:
        with self._lock, contextlib.suppress(OSError):
            connection.sendall(json.dumps(message).encode() + b"\n")

    def _exit_if_unused(self) -> None:
        """The last agent waits for its connection to close, so the clean-up is done before the job ends."""
        if self._agents:
            return
        if not self._uploader.last_upload.holds_unsaved_work:
            shutil.rmtree(self._folder, ignore_errors=True)
        shutil.rmtree(uploader_folder(self._folder), ignore_errors=True)
        os._exit(0)


def main(plan_file: str, folder: str) -> None:
    # A backend may signal every process of a node at once, and the last upload comes after that.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    provide_root_certificates()
    plan = Plan.from_json(Path(plan_file).read_text())
    assert plan.setup
    assert plan.setup.checkpoints
    UploaderServer(plan.setup.checkpoints, plan.job_id, Path(folder)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
