"""Tells the machine's uploader when the checkpoint folder is whole: for users' code, and for known trainers."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_provider_distjob.frameworks.layout import LOOPBACK
from airflow_provider_distjob.runtime.protocol import environment, sockets
from airflow_provider_distjob.runtime.protocol.job_folder import read_json
from airflow_provider_distjob.runtime.protocol.setup import uploader_address
from airflow_provider_distjob.runtime.ranks import identity, import_hooks


def connect_to_uploader(checkpoint_dir: str | Path, submission: str | None) -> socket.socket | None:
    with contextlib.suppress(OSError):
        if (address := read_json(uploader_address(checkpoint_dir))) and address["submission"] == submission:
            connection = sockets.connect(LOOPBACK, address["port"], timeout=30)
            connection.sendall(f"{address['token']}\n".encode())
            return connection
    return None


def commit() -> None:
    rank, world_size, _ = identity.current()
    if rank >= 0:
        _request("commit", rank=rank, pid=os.getpid(), world_size=world_size)


def commit_for_all_ranks() -> None:
    _request("commit_alone")


def expect_commits_from_loop() -> None:
    _request("expect_commits", is_loop=True)


def commit_when_trainers_save() -> None:
    """Trainers save from all ranks at once, and one of their checkpoints is useless until its last file is there."""
    if not _uploaded_folder():
        return
    for method, then_commit in (("on_train_begin", False), ("on_save", True)):
        hook = functools.partial(_around_save, _trainer_saves_here, then_commit)
        import_hooks.intercept("transformers.trainer_callback", f"CallbackHandler.{method}", hook)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hook = functools.partial(_around_save, _lightning_saves_here, True)
        import_hooks.intercept(f"{package}.trainer.trainer", "Trainer.save_checkpoint", hook)


def _trainer_saves_here(_: Any, args: Any, *rest: Any, **keywords: Any) -> bool:
    return bool(args.save_strategy != "no") and _is_uploaded(args.output_dir)


def _lightning_saves_here(_: Any, filepath: Any, *rest: Any, **keywords: Any) -> bool:
    return _is_uploaded(filepath)


def _around_save(
    saves_here: Callable[..., bool], then_commit: bool, method: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Any:
    if not saves_here(*arguments, **keywords):
        return method(*arguments, **keywords)
    _request("expect_commits")
    returned = method(*arguments, **keywords)
    if then_commit:
        commit()
    return returned


def _is_uploaded(path: Any) -> bool:
    folder = _uploaded_folder()
    return bool(folder) and Path(str(path)).resolve().is_relative_to(Path(folder).resolve())


def _uploaded_folder() -> str:
    """The checkpoint folder if it is kept in an object store, else an empty string."""
    folder = identity.job_variable(environment.CHECKPOINT_DIR) or ""
    return folder if folder and os.path.exists(uploader_address(folder)) else ""


def _request(action: str, **arguments: Any) -> None:
    if not (folder := _uploaded_folder()):
        return
    answer = b""
    if connection := connect_to_uploader(folder, identity.job_variable(environment.JOB_ID)):
        with connection, connection.makefile("rb") as answers, contextlib.suppress(ConnectionError):
            connection.sendall(json.dumps({"do": action, **arguments}).encode() + b"\n")
            answer = answers.readline()
    if problem := json.loads(answer)["problem"] if answer else "its uploader does not answer":
        print(f"[distjob] This checkpoint is not saved: {problem}.", file=sys.stderr)
