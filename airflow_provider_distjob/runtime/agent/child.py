"""A process that the node agent started, and what the agent learns of it from its messages."""

from __future__ import annotations

import collections
import os
import subprocess
import time
from typing import Any

from airflow_provider_distjob.frameworks.layout import Process
from airflow_provider_distjob.runtime.agent.exit_watch import ExitWatch
from airflow_provider_distjob.runtime.agent.output import NodeLog
from airflow_provider_distjob.runtime.agent.output_pipe import OutputPipe
from airflow_provider_distjob.runtime.agent.process_tree import ProcessTree
from airflow_provider_distjob.runtime.protocol import environment, messages
from airflow_provider_distjob.runtime.ranks.labelling import Labeller

LAST_LINES = 30
_TRACEBACK_CHARACTERS = 200_000


class ChildProcess:
    def __init__(self, process: Process, nonce: str, output: NodeLog) -> None:
        self.process = process
        self.owner = ""
        self.pipe = OutputPipe()
        self.popen: subprocess.Popen[bytes] | None = None
        self.exit_code: int | None = None
        self.ended_at = 0.0
        self.stopped = False
        self.ranks_joined = 0
        self.traceback = ""
        """The uncaught exceptions of its ranks."""
        self.awaited_launcher = ""
        """The name of a launcher in the command that has yet to say that it is starting the node's ranks."""
        self.run_tokens: collections.deque[str] = collections.deque(maxlen=messages.MAX_RUNS)
        """What lets the ranks that replace its own continue their MLflow and W&B runs."""
        self.labeller = Labeller(nonce, process.rank, self.write)
        self._nonce = nonce
        self._output = output
        self._marker = messages.marker(nonce)
        self._decoder = messages.Decoder(nonce)
        self._result: list[bytes] = []
        self._runs: collections.deque[bytes] = collections.deque(maxlen=messages.MAX_RUNS)
        self._last_lines: collections.deque[bytes] = collections.deque(maxlen=10 * LAST_LINES)
        self._exit_watches: dict[int | None, ExitWatch] = {}
        self._largest_group: int | None = None
        self._failed_ranks: dict[int, dict[str, Any]] = {}

    @property
    def launched_exit_codes(self) -> list[int]:
        """The exit code of each failed rank, if this is a launcher."""
        return [one["code"] for one in self._failed_ranks.values()]

    @property
    def first_exit_code(self) -> int | None:
        """Its own, or that of the first rank to fail if it is a launcher, which then kills the others."""
        first = min(self._failed_ranks.values(), key=lambda one: one["time"], default=None)
        return first["code"] if first else self.exit_code

    def withdraw(self) -> None:
        """Give up this copy of the command, since a launcher in the node's first copy starts all of its ranks."""
        self.exit_code, self.ended_at, self.labeller.rank = 0, time.time(), None
        if self.popen:
            ProcessTree(self.owner).kill()
            self.popen.wait()

    def check_exit(self) -> None:
        for watch in self._exit_watches.values() if self.exit_code is None else ():
            watch.kill_if_hung()

    def note_exit(self, code: int, *, stopped: bool) -> None:
        for watch in self._exit_watches.values():
            code = watch.exit_code(code)
        self.exit_code, self.ended_at, self.stopped = code, time.time(), stopped
        if environment.STACK_INTERVAL in os.environ and self.labeller.rank is not None:
            # A rank that ends with os._exit() says nothing, and would look frozen until the rest of its node ends.
            body = {"rank": self.labeller.rank, "time": self.ended_at}
            self._output.write(b"".join(messages.encode(self._nonce, "rank_ended", body)))

    def announce_exit(self) -> None:
        rank = self.labeller.rank
        body: dict[str, Any] = {"rank": rank, "time": self.ended_at, "code": self.exit_code, "stopped": self.stopped}
        if self.exit_code and not self.stopped:
            # Keep more lines of a launcher, whose own failure report comes after the lines that matter.
            body["last_lines"] = self.last_text_lines(LAST_LINES if rank is not None else 4 * LAST_LINES)
        if self._largest_group is not None:
            body["largest_group"] = self._largest_group
        if warning := self._warning():
            body["warning"] = warning
        launched = [
            {**failure, "stopped": False, "launched": True, "last_lines": self.last_text_lines(LAST_LINES, number)}
            for number, failure in self._failed_ranks.items()
        ]
        exits = [frame for one in (*launched, body) for frame in messages.encode(self._nonce, "exit", one)]
        # Repeat the result and the runs at the very end of the log, where log rotation cannot have removed them.
        self._output.write(b"".join([*self._runs, *self._result, *exits]))

    def _warning(self) -> str:
        if self.awaited_launcher and self.exit_code == 0:
            return (
                f"ran {self.awaited_launcher} without the job's PYTHONPATH, so it did not learn of the job's other "
                "ranks and may have trained alone. Add to that variable, as in PYTHONPATH=.:$PYTHONPATH."
            )
        return next((watch.warning for watch in self._exit_watches.values() if watch.warning), "")

    def last_text_lines(self, count: int, rank: int | None = None) -> list[str]:
        lines = (line for line in map(self._decoder.parse, self._last_lines) if rank in (None, line.rank))
        return [line.text.decode(errors="replace") for line in lines if line.text.strip()][-count:]

    def write(self, lines: list[bytes]) -> None:
        self._output.write(b"".join(lines))
        for line in lines[-10 * LAST_LINES :]:
            if self._last_lines and messages.is_redraw(self._last_lines[-1]):
                self._last_lines.pop()
            self._last_lines.append(line[-messages.MAX_FRAME_BYTES :])
        for line in lines:
            if self._marker in line and (frame := self._decoder.parse(line).frame):
                self._take_frame(frame, line[line.index(self._marker) :])

    def _take_frame(self, frame: messages.Frame, encoded: bytes) -> None:
        if frame.kind == "result":
            self._result = self._result if frame.part else []
            if frame.parts <= messages.SMALL_PARTS:
                self._result.append(encoded)
        elif frame.kind == "run" and (body := self._decoder.assemble(frame)):
            self._runs.append(encoded)
            self.run_tokens.append(body["token"])
        elif frame.kind == "size":
            self._output.repeat(encoded)
        elif frame.kind == "joined":
            self.ranks_joined += 1
        elif frame.kind == "launching":
            self.labeller.rank, self.awaited_launcher = None, ""
        elif frame.kind == "halted":
            self.traceback = ""
            self._failed_ranks.clear()
            self._exit_watches.clear()
        elif frame.kind == "withdrawn" and self.exit_code is None:
            self.withdraw()
        elif frame.kind in ("group", "rank", "rank_failed", "exiting", "error") and (
            body := self._decoder.assemble(frame)
        ):
            self._take_message(frame.kind, body)

    def _take_message(self, kind: str, body: dict[str, Any]) -> None:
        if kind == "group":
            self._largest_group = max(self._largest_group or 0, body["size"])
        elif kind == "rank":
            self.labeller.rank = body["rank"]
        elif kind == "error":
            self.traceback = f"{self.traceback}\n{body.get('detail', '')}"[-_TRACEBACK_CHARACTERS:]
        elif kind == "rank_failed":
            self._failed_ranks.setdefault(body["rank"], {name: body[name] for name in ("rank", "time", "code")})
        elif not self.process.collects_ranks:
            self._exit_watches[body["rank"]] = ExitWatch(self.owner, body["pid"], body["code"], body["finalizing"])
