"""Shows the lines of a job's logs, and records the messages in them in the job's progress."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.lifecycle.accounting import Downtime
from airflow_provider_distjob.lifecycle.logs.storable import storable
from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.watch.blame import LOG_END_LINES, Incident
from airflow_provider_distjob.lifecycle.watch.ranks import RanksSeen
from airflow_provider_distjob.lifecycle.watch.view import TrackingRun
from airflow_provider_distjob.runtime.protocol.messages import SMALL_PARTS, Decoder, Frame, is_redraw
from airflow_provider_distjob.runtime.protocol.redaction import Redactor, without_escapes
from airflow_provider_distjob.spec.status import ReplicaStatus

REDRAW_SECONDS = 10
"""A progress bar or a report is shown at most this often for each rank, and once more at the end."""

_AFTER_EVERY_RANK = 2**31 - 1
_RESULT_KINDS = ("result", "returned")


def label_of(replica: ReplicaStatus, rank: int | None = None) -> str:
    ranks = replica.ranks if rank is None else (rank,)
    if not ranks:
        return replica.name
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks[0]}-{ranks[-1]}"


class LogProcessor:
    def __init__(
        self,
        nonce: str,
        progress: Progress,
        redact: Redactor,
        log: Logger,
        shown_ranks: Collection[int] | None,
        rank_stall_timeout: float | None = None,
    ) -> None:
        self.last_activity: dict[str, float] = {}
        """When each rank last printed or reported, by its label."""
        self.ranks = RanksSeen(rank_stall_timeout)
        self.finished_ranks: set[int] = set()
        self.replicas_with_exit_message: set[str] = set()
        self._nonce = nonce
        self._progress = progress
        self._redact = redact
        self._log = log
        self._shown_ranks = shown_ranks
        self._decoders: dict[str, Decoder] = {}
        self._throttled: dict[tuple[str, str], str] = {}
        self._shown_at: dict[tuple[str, str], float] = {}

    def process(self, replica: ReplicaStatus, lines: Sequence[bytes], cursor: str | None) -> None:
        """Process the next lines of a replica's log, which end at ``cursor``."""
        decoder = self._decoders.get(replica.name) or self._decoders.setdefault(replica.name, Decoder(self._nonce))
        for raw in lines:
            rank, text, frame = decoder.parse(raw)
            if text or not frame:
                self._show(replica, rank, text, "bar" if is_redraw(raw) else None)
            if frame and frame.kind in _RESULT_KINDS:
                here = {replica.name: self._progress.cursors.get(replica.name)}
                self._record_result(replica.name, decoder, frame, self._progress.result_at if frame.part else here)
            elif frame and (body := decoder.assemble(frame)):
                body = self._safe(body)
                if frame.kind == "report":
                    self._record_report(replica, body)
                elif frame.kind == "mark":
                    self._record_mark(replica.name, body["number"])
                elif frame.kind == "gap":
                    self._progress.note_announced_gap(replica.name)
                elif frame.kind == "halted":
                    self._forget_result(replica.name)
                self._record_evidence(replica.name, frame.kind, body)
        if cursor is not None:
            self._progress.advance_log(replica.name, cursor)

    def examine(self, replica: str, lines: Sequence[bytes]) -> list[str]:
        """Record the errors and exits in lines that are not being shown. Returns the text of the last lines."""
        decoder, texts = Decoder(self._nonce), []
        for raw in lines:
            _, text, frame = decoder.parse(raw)
            if text.strip() and not is_redraw(raw):
                texts.append(text)
            if frame and (body := decoder.assemble(frame)):
                self._record_evidence(replica, frame.kind, self._safe(body))
        return [self._printable(text) for text in texts[-LOG_END_LINES:]]

    def find_result_in_tail(self, replica: str, last_lines: Sequence[bytes]) -> None:
        """Record the result from the tail of a log that has not been read that far yet."""
        decoder = Decoder(self._nonce)
        for frame in (decoder.parse(raw).frame for raw in last_lines):
            if frame and frame.kind in _RESULT_KINDS:
                self._record_result(replica, decoder, frame, {replica: None})
            elif frame and frame.kind == "halted":
                self._forget_result(replica)

    def flush(self) -> None:
        """Show the last state of each progress bar and report."""
        for (label, _), text in self._throttled.items():
            self._log.info("[%s] %s", label, text)
        self._throttled.clear()

    def _printable(self, data: bytes) -> str:
        text: str = self._redact(without_escapes(data).replace(b"\r", b"").decode(errors="replace"))
        return text.rstrip()

    def _safe(self, body: dict[str, Any]) -> Any:
        """A message with its secrets masked again, since a job masks only the ones that it has been told of."""
        return storable({name: self._redact(value) for name, value in body.items()}, huge_number=float)

    def _show(self, replica: ReplicaStatus, rank: int | None, data: bytes, throttled_as: str | None) -> None:
        label, now = label_of(replica, rank), time.monotonic()
        self.last_activity[label] = now
        ranks = replica.ranks if rank is None else (rank,)
        if self._shown_ranks is not None and not any(one in self._shown_ranks for one in ranks or self._shown_ranks):
            return
        text = self._printable(data)
        if throttled_as is None:
            # An empty line ends a progress bar, so show the bar's last redraw in its place.
            bar = self._throttled.pop((label, "bar"), "")
            self._log.info("[%s] %s", label, text or bar)
        elif text and now - self._shown_at.get((label, throttled_as), -REDRAW_SECONDS) < REDRAW_SECONDS:
            self._throttled[label, throttled_as] = text
        elif text:
            self._throttled.pop((label, throttled_as), None)
            self._shown_at[label, throttled_as] = now
            self._log.info("[%s] %s", label, text)

    def _record_result(self, replica: str, decoder: Decoder, frame: Frame, at: dict[str, str | None]) -> None:
        if self._progress.membership.master not in (None, replica):
            return  # Rank 0 has moved on from this node.
        if frame.kind == "result" or not self._progress.result_at:
            self._progress.set_result(at, decoder.assemble(frame) if frame.parts <= SMALL_PARTS else None)

    def _forget_result(self, replica: str) -> None:
        """Drop a result from before a resize or a restart: only the result of the ranks' last round counts."""
        if replica in self._progress.result_at:
            self._progress.set_result({}, None)

    def _record_mark(self, replica: str, number: int) -> None:
        if not self._progress.add_mark(replica, number):
            self._log.warning(
                "Part of the log of %s is missing here: it was rotated away, or its disk was full.", replica
            )

    def _record_report(self, replica: ReplicaStatus, body: dict[str, Any]) -> None:
        rank, step, metrics = body["rank"], body["step"], body["metrics"]
        self._progress.add_report(
            _AFTER_EVERY_RANK if rank is None else rank, step, metrics, by_trainer="by_trainer" in body
        )
        values = [
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}" for name, value in metrics.items()
        ]
        text = " ".join(values if step is None else [f"step={step}", *values])
        self._show(replica, rank, text[:2000].encode(errors="replace"), "report")

    def _record_evidence(self, replica: str, kind: str, body: dict[str, Any]) -> None:
        progress, rank = self._progress, body.get("rank")
        if kind in ("stack", "pace", "rank_ended"):
            # After a resize the ranks have other numbers, and the logs are read in no particular order.
            if rank is not None and body["time"] >= progress.membership.began_at:
                self.ranks.take(replica, kind, rank, body)
        elif kind in ("error", "unwinding"):
            progress.add_incident(Incident(replica=replica, raised=True, unconfirmed=kind == "unwinding", **body))
        elif kind == "halted":
            progress.drop_incidents(lambda one: one.replica == replica)
            self.ranks.forget(replica)
        elif kind == "recovered":
            progress.drop_incidents(lambda one: one.key == (replica, rank) and one.unconfirmed)
        elif kind == "downtime":
            progress.note_downtime(Downtime(**body))
        elif kind == "gpu_time":
            progress.note_actor_gpu_seconds(body["seconds"])
        elif kind == "run":
            if progress.add_run(run := TrackingRun(**body)):
                self._log.info("%s run: %s", run.tool, run.url or run.id)
        elif kind == "round":
            if body["time"] > progress.membership.began_at:
                self.ranks.clear()
            progress.note_round(replica, body["time"], body["master"], body["ranks"])
        elif kind == "event":
            if progress.add_job_event(body["time"], body["kind"], body["text"], body["losses"]):
                self._log.info("%s: %s.", body["kind"].capitalize(), body["text"].rstrip("."))
        elif kind == "warning":
            progress.add_warning(body["text"])
        elif kind == "exit":
            self._record_exit(replica, rank, body)

    def _record_exit(self, replica: str, rank: int | None, body: dict[str, Any]) -> None:
        progress = self._progress
        self.replicas_with_exit_message.add(replica)
        progress.note_exit_message(replica)
        if "largest_group" in body:
            progress.note_group(body["largest_group"])
        if body["stopped"]:
            return
        if "warning" in body:
            progress.add_warning(f"{replica if rank is None else f'Rank {rank}'} {body['warning']}")
        if body["code"]:
            last_lines = [self._printable(line.encode(errors="replace")) for line in body["last_lines"]]
            incident = Incident.of_exit(replica, rank, body["time"], body["code"], last_lines)
            progress.add_incident(incident.model_copy(update={"launched": "launched" in body}))
        else:
            if rank is not None:
                self.finished_ranks.add(rank)
            progress.note_successful_exit(replica, rank)
