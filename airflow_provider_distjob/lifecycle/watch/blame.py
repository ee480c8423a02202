"""Finds the rank that failed first, and says why."""

import re
import signal
import textwrap
from collections.abc import Iterable, Sequence
from typing import Self

from airflow_provider_distjob.lifecycle.durations import duration
from airflow_provider_distjob.lifecycle.watch import log_endings
from airflow_provider_distjob.runtime.protocol.exit_codes import signal_of
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.status import BackendStatus, ReplicaStatus

MAX_INCIDENTS = 6
DETAIL_LINES = 30
"""How many of a process's last lines a failure shows."""
LOG_END_LINES = 300
"""How much of a log ``Incident.of_log_end`` needs. A traceback and torchrun's report after it can be this long."""
_MAX_DETAIL = 8000

# Errors that a rank raises because another rank has died. They are ranked last, since clocks alone cannot be trusted.
# Each is tied to a library for collectives, because the user's own connections are reset in the same words.
_LOST_PEER = re.compile(
    r"(?i:gloo|nccl|c10d|TCPStore).*(Connection (closed|reset|refused)|Broken pipe|Read error|Timed out)"
    r"|^(RuntimeError|torch\.distributed\.Dist\w*): Connection (closed|reset) by (remote )?peer"
    r"|DistNetworkError|ncclRemoteError|remote process exited|Failed to recv, got 0 bytes|elastic.*SignalException"
    r"|Horovod has been shut down|HorovodInternalError.*Connection (closed|reset)|Collective ops is aborted"
    r"|UnavailableError(?s:.*)(?i:grpc|/job:|collective)|coordination service"
)
_EXCEPTION_LINE = re.compile(r"(?:\[rank(\d+)\]: )?([\w.]*(?:Error|Exception)\b.*)")
_SHARED_MEMORY = re.compile(r"bus error|SIGBUS|shared memory|/dev/shm", re.IGNORECASE)


class Incident(Value):
    """Something that went wrong in one process."""

    replica: str
    rank: int | None = None
    worker: str | None = None
    """The node on which the rank ran, if ``replica`` is only its launcher."""
    time: float
    summary: str = ""
    detail: str = ""
    exit_code: int | None = None
    raised: bool = False
    """Whether ``time`` is that of an exception, not of an exit."""
    unconfirmed: bool = False
    """True for an exception that was still being handled when last seen, so the rank may have recovered."""
    launched: bool = False
    """True in a rank that a launcher on its node started, such as torchrun."""

    @property
    def key(self) -> tuple[str, int | None]:
        return self.replica, self.rank

    @property
    def lost_a_peer(self) -> bool:
        return bool(_LOST_PEER.search(self.summary))

    @classmethod
    def of_exit(cls, replica: str, rank: int | None, time: float, code: int, last_lines: Sequence[str]) -> Self:
        exceptions = [
            found
            for line in last_lines
            if (found := _EXCEPTION_LINE.fullmatch(line)) and "ChildFailedError" not in line
        ]
        # Under torchrun the lines come from several ranks, so prefer an error that is not about a lost peer.
        candidates = [
            found for found in exceptions if rank is not None or not _LOST_PEER.search(found[2])
        ] or exceptions
        summary = ""
        if candidates and (code == 1 or _LOST_PEER.search(candidates[-1][2])):
            summary, rank = candidates[-1][2], int(candidates[-1][1]) if rank is None and candidates[-1][1] else rank
        detail = _detail(last_lines)
        return cls(replica=replica, rank=rank, time=time, exit_code=code, summary=summary[:1000], detail=detail)

    @classmethod
    def of_log_end(cls, replica: str, rank: int | None, time: float, lines: Sequence[str]) -> Self | None:
        """The failure in which a log ends, if any. This is for a process of which it is not known how it ended."""
        if report := log_endings.torchrun_report(lines):
            # The healthy ranks print until they are stopped, so only an error with a traceback counts.
            before = lines[: report.start]
            incident = cls.of_exit(replica, rank, time, report.exit_code, log_endings.raised(before))
            return incident.model_copy(update={"detail": _detail(before[-DETAIL_LINES:])})
        incident = cls(replica=replica, rank=rank, time=time, detail=_detail(lines[-DETAIL_LINES:]))
        if number := log_endings.fatal_signal(lines):
            # A library for collectives aborts its process when a peer has died.
            causes = filter(_LOST_PEER.search, lines[-DETAIL_LINES:] if number == signal.SIGABRT else ())
            return incident.model_copy(update={"exit_code": -number, "summary": next(causes, "").strip()[:1000]})
        if exception := log_endings.uncaught_exception(lines):
            return incident.model_copy(update={"summary": exception[:1000]})
        if lines and (found := _EXCEPTION_LINE.fullmatch(lines[-1])):
            # With no traceback, this may be an error that the program printed and was about to retry.
            return incident.model_copy(update={"summary": found[2][:1000], "unconfirmed": True})
        return None


def _detail(lines: Sequence[str]) -> str:
    return "\n".join(line[:500] for line in lines)[-_MAX_DETAIL:]


def with_incident(incidents: Iterable[Incident], new: Incident) -> list[Incident]:
    """Merge in what is now known of a process. Only the likeliest causes are kept, with the likeliest first."""
    incidents = list(incidents)
    # Once one of a launcher's ranks has failed, the launcher and whatever started it only pass that failure on.
    launched = [one for one in (*incidents, new) if one.launched]

    def is_passed_on(incident: Incident) -> bool:
        earlier = (one for one in launched if one.replica == incident.replica and one.time <= incident.time)
        return not incident.launched and any(earlier)

    if is_passed_on(new):
        return incidents
    by_process = {incident.key: incident for incident in incidents if not is_passed_on(incident)}
    old = by_process.get(new.key)
    # A shell may go on after a script that failed, so a later exception of the same rank replaces an earlier one.
    if old and old.raised and not old.unconfirmed and (new.unconfirmed or not new.raised or new.time <= old.time):
        new = old.model_copy(update={"exit_code": old.exit_code if new.exit_code is None else new.exit_code})
    by_process[new.key] = new
    return sorted(by_process.values(), key=_unlikeliness)[:MAX_INCIDENTS]


def _unlikeliness(incident: Incident) -> tuple[bool, bool, bool, float]:
    # An exception that the rank's command outlived is the cause only if the other ranks merely lost their peer.
    return incident.lost_a_peer, incident.exit_code == 0, incident.unconfirmed, incident.time


def failure_message(name: str, status: BackendStatus, first: Incident | None, finished_ranks: set[int]) -> str:
    if first is None:
        return f"{name} failed: {status.reason.rstrip('.') or 'the backend gave no reason'}."
    node = first.worker or first.replica
    replica = next((one for one in status.replicas if one.name == node), ReplicaStatus(name=node))
    place = f"{replica.name} on {replica.host}" if replica.host else replica.name
    facts = [f"{place} failed first" if first.rank is None else f"rank {first.rank} ({place}) failed first"]
    facts += filter(None, [replica.reason, _describe_exit(first.exit_code)])
    began = status.started_at or status.placed_at
    if began:
        facts.append(f"{duration(max(0, first.time - began.timestamp()))} in")

    unfinished = {rank for one in status.replicas if one.exit_code != 0 or one.stopped for rank in one.ranks}
    others = len(unfinished - finished_ranks - ({*replica.ranks} if first.rank is None else {first.rank}))
    aftermath = f"; {others} other {'ranks' if others > 1 else 'rank'} stopped after it" if others else ""
    hint = _hint(first, replica)
    # Without a heading, the rank's own lines would read as a part of the hint.
    heading = "Its last output:" if hint and first.detail and not first.summary else ""
    body = "\n".join(dict.fromkeys(filter(None, [first.summary, hint, heading, first.detail])))
    return f"{name} failed: {', '.join(facts)}{aftermath}.\n{textwrap.indent(body, '  ')}".rstrip()


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return "" if code is None else f"exit code {code}"
    try:
        return f"killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"killed by signal {-code}"


def _hint(first: Incident, replica: ReplicaStatus) -> str:
    if first.lost_a_peer:
        return "It lost its connection to another rank, which may have left early or skipped a collective call."
    if signal_of(first.exit_code) == signal.SIGBUS or _SHARED_MEMORY.search(first.summary):
        return "This points to a full /dev/shm, through which data loaders pass batches. On a cluster, raise shm_size."
    if first.exit_code == 2 and "can't open file" in first.detail:
        return "A job starts in a folder of its own. Ship your files with code, or give their full path."
    if signal_of(first.exit_code) == signal.SIGKILL and not replica.reason:
        return "SIGKILL comes from a person, or from the kernel when memory runs out."
    return ""
