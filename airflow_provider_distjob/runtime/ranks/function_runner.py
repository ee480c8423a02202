"""Calls a shipped function as one rank.

Usage: ``python -m airflow_provider_distjob.runtime.ranks.function_runner``, with the function's files on the path.
"""

from __future__ import annotations

import faulthandler
import importlib
import importlib.util
import inspect
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from airflow_provider_distjob.exceptions import DistJobError, InvalidJobError
from airflow_provider_distjob.runtime.protocol import environment, exit_codes
from airflow_provider_distjob.runtime.protocol.errors import describe_exception
from airflow_provider_distjob.runtime.protocol.placeholders import filled
from airflow_provider_distjob.runtime.ranks import api, log_level, shutdown
from airflow_provider_distjob.runtime.ranks.process_group import has_process_group
from airflow_provider_distjob.runtime.ranks.shutdown import StopRequested

MODULE = "distjob_function"
CALL_FILE = "distjob_call.json"

_POLL_SECONDS = 0.1
_SLOW_UNWINDING_SECONDS = 0.3
_JOIN_SECONDS = 30
_SEEN_AT = "_distjob_seen_at"
_exceptions_by_thread: Any = getattr(sys, "_current_exceptions", dict)  # New in Python 3.10.


class _ExceptionMonitor(threading.Thread):
    """Reports the main thread's exception when that thread cannot do so itself, because it is still handling it."""

    def __init__(self, runner: FunctionRunner) -> None:
        super().__init__(name="distjob-monitor", daemon=True)
        self.finished = threading.Event()
        self._runner = runner
        self._main = threading.get_ident()
        self._handling_since: float | None = None
        self._announced = False

    def raised_at(self, error: BaseException) -> float:
        return float(vars(error).get(_SEEN_AT, time.time()))

    def run(self) -> None:
        while not self.finished.wait(_POLL_SECONDS):
            self._report_slow_unwinding()

    def _report_slow_unwinding(self) -> None:
        """Report an exception early. A rank with a slow ``finally`` may be stopped before its exception gets out."""
        current = _exceptions_by_thread().get(self._main)
        if isinstance(current, tuple):
            current = current[1]
        # Store the time on the exception. A reference to the exception would keep its frames, and their GPU memory,
        # alive.
        since = None if current is None else vars(current).setdefault(_SEEN_AT, time.time())
        if since != self._handling_since:
            if self._announced:
                api.send("recovered")
            self._handling_since, self._announced = since, False
        elif since and not self._announced and time.time() - since > _SLOW_UNWINDING_SECONDS:
            self._announced, described, current = True, self._runner.describe(current), None
            api.send("unwinding", **described, time=since)


class FunctionRunner:
    def __init__(self) -> None:
        found = importlib.util.find_spec(MODULE)
        if not found or not found.origin:
            raise ModuleNotFoundError(f"{MODULE} is not on PYTHONPATH, which something in the job has replaced")
        self._source_path = found.origin
        self._call = json.loads(Path(found.origin).with_name(CALL_FILE).read_bytes())

    def run(self) -> int:
        faulthandler.enable()
        log_level.default_to_info(MODULE)
        monitor = _ExceptionMonitor(self)
        monitor.start()
        api.step_monitor().rewrite_stack = self.with_user_paths
        api.step_monitor().start()
        try:
            self._call_function()
        except StopRequested:
            exit_code = exit_codes.STOPPED
        except BaseException as error:
            described, exit_code = self.describe(error), 1
            api.send("error", **described, time=monitor.raised_at(error))
            print(described["detail"], file=sys.stderr, flush=True)
        else:
            exit_code = 0
        monitor.finished.set()
        monitor.join()
        shutdown.begin(exit_code)
        return exit_code

    def describe(self, error: BaseException) -> dict[str, str]:
        return {part: self.with_user_paths(text) for part, text in describe_exception(error).items()}

    def with_user_paths(self, text: str) -> str:
        """Name the user's file in a traceback. The shipped copy has the same line numbers."""
        return text.replace(self._source_path, self._call["file"]).replace(f"{DistJobError.__module__}.", "")

    def _call_function(self) -> None:
        if self._call["pool"]:
            self._drive_pool()
            return
        function = getattr(importlib.import_module(MODULE), self._call["name"])
        _announce_start()
        if environment.SIZE_FILE in os.environ:
            threading.Thread(target=_announce_when_joined, daemon=True).start()
        try:
            value = function(*filled(self._call["arguments"]), **filled(self._call["keywords"]))
            if inspect.iscoroutine(value):
                import asyncio

                value = asyncio.run(value)
        except SystemExit as request:
            if request.code:
                raise
            value = None
        if value is not None:
            api.set_result(value)
        elif api.is_master():
            api.send("returned")

    def _drive_pool(self) -> None:
        """Run an actor pool's driver. Only the actors import the user's module."""
        from airflow_provider_distjob.runtime.pool.driver import Pool
        from airflow_provider_distjob.runtime.pool.settings import PoolSettings

        _announce_start()
        try:
            pool = Pool(PoolSettings(**self._call["pool"]), MODULE, self._call["name"], self._call["keywords"])
        except InvalidJobError as error:
            raise error.with_traceback(None) from None  # It is about the user's files, and none of the code is theirs.
        api.send("result", value=pool.run())


def _announce_start() -> None:
    if environment.READY_DIR in os.environ and api.rank() >= 0:
        Path(os.environ[environment.READY_DIR], str(api.rank())).touch()


def _announce_when_joined() -> None:
    """Tell the node agent when this rank of an elastic job is at work. A resize is complete only when all ranks are.

    Forming a process group or sending a report shows that. Some functions do neither, so how long to wait depends on
    what the function did before the resize, which is noted in the node's scratch folder.
    """
    scratch, began, has_joined = Path(os.environ[environment.SCRATCH]), time.monotonic(), False
    scratch.mkdir(parents=True, exist_ok=True)
    formed_group, reported, modules = scratch / "formed-group", scratch / "reported", len(sys.modules)
    while True:
        # A rank that is still loading its libraries is not at work, however long that takes on a busy machine.
        if len(sys.modules) != modules:
            began, modules = time.monotonic(), len(sys.modules)
        has_group, has_reported = has_process_group(), api.has_reported()
        if has_group or has_reported:
            (formed_group if has_group else reported).touch()
        timeout = _JOIN_SECONDS if reported.exists() or "torch" in sys.modules else 1
        has_waited_enough = not formed_group.exists() and time.monotonic() - began > timeout
        if not has_joined and (has_group or has_reported or has_waited_enough):
            has_joined = True
            api.send("joined")
        if has_group:
            return
        time.sleep(1 if has_joined else _POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(FunctionRunner().run())
