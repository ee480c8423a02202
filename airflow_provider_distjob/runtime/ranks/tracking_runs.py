"""Tells the task of each MLflow or W&B run that a rank starts, and continues that run when the rank resumes.

A rank describes its run in a *token*, which the task hands to the next job that has the same checkpoint folder. It is
not kept in that folder, since many scripts take any file there for a checkpoint.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import sys
import threading
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.ranks import api, identity, import_hooks

MLFLOW, WANDB = "MLflow", "W&B"
_WANDB_OWN_CHOICES = ("id", "run_id", "resume_from", "fork_from", "sweep_id")
_announced: dict[str, dict[str, str]] = {}
"""The message that was sent of each run, by its id."""


class _Token(NamedTuple):
    origin: str
    """A digest of the tool, the rank and the script."""
    name: str
    """A digest of the name that the script has asked for. Empty if it asked for none."""
    run_id: str

    @classmethod
    def of(cls, tool: str, name: str | None, run_id: str = "") -> _Token:
        return cls(
            _digest(f"{tool} {api.rank()} {os.path.basename(sys.argv[0])}"), _digest(name) if name else "", run_id
        )


def install() -> None:
    mlflow, client = _MLflow(), "mlflow.tracking._tracking_service.client"
    import_hooks.intercept(client, "TrackingServiceClient.create_run", mlflow.create_run)
    import_hooks.intercept(client, "TrackingServiceClient.log_param", mlflow.log_param)
    import_hooks.intercept(client, "TrackingServiceClient.log_batch", mlflow.log_batch)
    import_hooks.intercept(client, "TrackingServiceClient.set_terminated", _terminate_mlflow)
    import_hooks.intercept("mlflow.tracking.fluent", "start_run", mlflow.start_run)
    import_hooks.intercept("wandb.sdk.wandb_init", "init", _init_wandb)
    import_hooks.intercept("wandb.sdk.wandb_run", "Run._finish", _finish_wandb)


class _MLflow:
    def __init__(self) -> None:
        self._earlier_params: dict[str, dict[str, str]] = {}
        """By the id of a run that is continued. MLflow raises if a param changes, as the path to resume from does."""

    def create_run(self, create: Callable[..., Any], client: Any, *args: Any, **kwargs: Any) -> Any:
        name, run, is_nested = None, None, True
        # These hooks lean on the libraries' insides. If those change, the link is lost, but never the user's run.
        with contextlib.suppress(Exception):
            given = _by_name(create, client, *args, **kwargs)
            tags = given.get("tags") or {}
            name, is_nested = given.get("run_name") or tags.get("mlflow.runName"), "mlflow.parentRunId" in tags
            if not is_nested and (earlier := _claim_earlier_run(MLFLOW, name)):
                run = self._reopen(client, earlier, str(given["experiment_id"]))
        run = run or create(client, *args, **kwargs)
        with contextlib.suppress(Exception):
            if not is_nested:
                self._announce(run, client.tracking_uri, _Token.of(MLFLOW, name, run.info.run_id))
        return run

    def start_run(self, start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A run whose id the script has chosen is not created, and only needs its link."""
        run = start(*args, **kwargs)
        with contextlib.suppress(Exception):
            if run.info.run_id not in _announced and "mlflow.parentRunId" not in run.data.tags:
                self._announce(run, sys.modules["mlflow"].get_tracking_uri(), None)
        return run

    def log_param(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._earlier_params:
            return log(*args, **kwargs)
        given = _by_name(log, *args, **kwargs)
        return log(**{**given, "value": self._kept_value(given["run_id"], given["key"], given["value"])})

    def log_batch(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._earlier_params:
            return log(*args, **kwargs)
        given = _by_name(log, *args, **kwargs)
        if params := given.get("params"):
            run_id = given["run_id"]
            given["params"] = [type(one)(one.key, self._kept_value(run_id, one.key, one.value)) for one in params]
        return log(**given)

    def _kept_value(self, run_id: str, key: str, value: Any) -> Any:
        earlier = self._earlier_params.get(run_id, {}).get(key)
        if earlier is None or earlier == str(value):
            return value
        messages.say(f"The MLflow run keeps the value that its param {key} had before the job resumed.")
        return earlier

    def _reopen(self, client: Any, run_id: str, experiment_id: str) -> Any:
        try:
            earlier = client.get_run(run_id)
            if (earlier.info.lifecycle_stage, earlier.info.experiment_id) != ("active", experiment_id):
                raise LookupError("it was deleted, or is in another experiment")
            client.update_run(run_id, status="RUNNING")
            self._earlier_params[run_id] = earlier.data.params
            messages.say(f"The job resumes from a checkpoint, so it continues the MLflow run {run_id}.")
            return client.get_run(run_id)
        except Exception as error:
            messages.say(f"The MLflow run {run_id} cannot be continued, so a new one is started: {error}")
            return None

    def _announce(self, run: Any, tracking_uri: str, token: _Token | None) -> None:
        run_id, server = run.info.run_id, urllib.parse.urlsplit(str(tracking_uri))
        # The address may hold a password.
        address = f"{server.scheme}://{server.netloc.rpartition('@')[2]}{server.path.rstrip('/')}"
        _announce(MLFLOW, run_id, f"{address}/#/experiments/{run.info.experiment_id}/runs/{run_id}", token)


def _terminate_mlflow(terminate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(Exception):
        given = _by_name(terminate, *args, **kwargs)
        if given.get("status") in (None, "FINISHED"):
            _note_finished(given["run_id"])
    return terminate(*args, **kwargs)


def _init_wandb(init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    name, earlier, may_resume, run = None, None, False, None
    with contextlib.suppress(Exception):
        given = _by_name(init, *args, **kwargs)
        name, may_resume = given.get("name") or os.environ.get("WANDB_NAME"), _chooses_no_run(given)
        earlier = _claim_earlier_run(WANDB, name) if may_resume else None
    if earlier:
        try:
            # A script often updates its config after init(), which raises if a value differs from the run's.
            run = init(**{**given, "id": earlier, "resume": "allow", "allow_val_change": True})
            messages.say(f"The job resumes from a checkpoint, so it continues the W&B run {earlier}.")
        except Exception as error:
            messages.say(f"The W&B run {earlier} cannot be continued, so a new one is started: {error}")
    run = run or init(*args, **kwargs)
    with contextlib.suppress(Exception):
        if not run.disabled:
            token = _Token.of(WANDB, name, run.id) if may_resume else None
            _announce(WANDB, run.id, "" if run.offline else run.url, token)
    return run


def _chooses_no_run(given: dict[str, Any]) -> bool:
    """Lightning and Trainer pass ``resume="allow"`` with no id, which chooses nothing."""
    settings = given.get("settings") or {}
    chosen = {**(settings if isinstance(settings, dict) else vars(settings)), **{k: v for k, v in given.items() if v}}
    if any(chosen.get(name) or os.environ.get(f"WANDB_{name.upper()}") for name in _WANDB_OWN_CHOICES):
        return False
    return given.get("resume") is not False and (chosen.get("resume") or os.environ.get("WANDB_RESUME")) in (
        None,
        "allow",
    )


def _finish_wandb(finish: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.suppress(Exception):
        if not _by_name(finish, *args, **kwargs).get("exit_code"):
            _note_finished(args[0].id)
    return finish(*args, **kwargs)


def _claim_earlier_run(tool: str, name: str | None) -> str | None:
    """The id of the run that this one continues. To write into a wrong one is far worse than to start a new one."""
    if not identity.job_variable(environment.RANK) or identity.job_variable(environment.NEW_RUNS):
        return None
    wanted = _Token.of(tool, name)
    tokens = {_Token(*text.split(":", 2)) for text in (identity.job_variable(environment.EARLIER_RUNS) or "").split()}
    of_script = [one for one in tokens if one.origin == wanted.origin]
    namesakes = [one.run_id for one in of_script if one.name == wanted.name]
    # Of a script that has started several runs, only a name can tell which one this is.
    if len(namesakes) != 1 or not namesakes[0] or not (wanted.name or len(of_script) == 1):
        return None
    # Only the first run that is started can take its place, also where a shell runs the script again and again.
    claim = Path(identity.job_variable(environment.SCRATCH) or "", f"run-{_digest(namesakes[0] + _start())}")
    try:
        claim.touch(exist_ok=False)
        return namesakes[0] if any(map(Path.is_file, api.checkpoint_dir().rglob("*"))) else None
    except OSError:
        return None


def _announce(tool: str, run_id: str, url: str, token: _Token | None) -> None:
    _announced[run_id] = {"tool": tool, "id": run_id, "url": url, "token": ":".join(token or ()), "start": _start()}
    api.send("run", **_announced[run_id])


def _note_finished(run_id: str) -> None:
    """A run is also ended as a success in a ``finally`` block, or as Python exits, whatever has happened."""
    if run_id in _announced and threading.main_thread().is_alive() and sys.exc_info()[1] is None:
        api.send("run", **_announced[run_id], is_finished=True)


def _start() -> str:
    """Tells apart the times that a node has started this rank, as an elastic job does for each size."""
    return _digest(f"{identity.job_variable(environment.OUTPUT)} {os.environ.get('TORCHELASTIC_RESTART_COUNT')}")


def _by_name(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(function).bind(*args, **kwargs).arguments)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
