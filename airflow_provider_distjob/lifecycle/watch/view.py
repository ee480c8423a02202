"""A job's status as the Job tab shows it, at a bounded size."""

import heapq
from typing import Self

from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.status import BackendStatus, JobState, ReplicaStatus

MAX_NODES = 128
_MAX_REASON = 1000


class JobTabView(Value):
    state: JobState
    is_finished: bool
    reason: str
    nodes: list[tuple[str, str, str, str]]
    """The name, ranks, host and state of each node."""
    more_nodes: int
    links: dict[str, str]

    @classmethod
    def of(cls, status: BackendStatus) -> Self:
        shown = heapq.nsmallest(MAX_NODES, status.replicas, key=lambda one: one.stopped or not one.exit_code)
        is_finished, change = status.state.is_finished, status.elastic and status.elastic.size.pending
        resizing = f"going from {change.before} to {change.after} workers" if change and not is_finished else ""
        return cls(
            state=status.state,
            is_finished=is_finished,
            reason=status.reason.partition("\n")[0][:_MAX_REASON] or resizing,
            nodes=[(one.name, _span(one.ranks), one.host or "", _state(one, status)) for one in shown],
            more_nodes=len(status.replicas) - len(shown),
            # TensorBoard ends with the job.
            links={name: url for name, url in status.links.items() if not (is_finished and "TensorBoard" in name)},
        )


def _span(ranks: tuple[int, ...]) -> str:
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else "".join(map(str, ranks))


def _state(replica: ReplicaStatus, job: BackendStatus) -> str:
    if replica.stopped:
        return "stopped" if replica.decides else "released"
    if replica.exit_code:
        return ", ".join(filter(None, [f"failed with exit code {replica.exit_code}", replica.reason[:200]]))
    if replica.exit_code == 0 or job.state.is_finished:
        return "finished" if replica.exit_code == 0 else "ended"
    return "running" if replica.has_output else "waiting"
