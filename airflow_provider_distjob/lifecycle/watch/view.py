"""A job's status as the Job tab shows it, at a bounded size."""

import heapq
import re
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator

from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.status import BackendStatus, JobState, ReplicaStatus

MAX_NODES = 128
_MAX_REASON = 1000
_WEB_ADDRESS = re.compile(r"https?://\S{1,1000}")
_TOKEN = re.compile(r"(?a)[\w:.-]{1,200}")


class TrackingRun(Value):
    """A run that a rank has started in MLflow or W&B."""

    tool: str
    id: str
    url: Annotated[str | None, AfterValidator(lambda url: url if _WEB_ADDRESS.fullmatch(url or "") else None)]
    """None if no server has the run. It comes from the job's output and becomes a link, so it must be for the web."""
    rank: int | None
    token: Annotated[str, AfterValidator(lambda token: token if _TOKEN.fullmatch(token) else "")]
    """What a later job needs to continue the run. Empty if the script sees to that itself."""
    start: str
    """Differs each time that the rank is started again within its job."""
    is_finished: bool = False
    """True once the script has ended it as a success."""

    def token_after(self, ending: JobState) -> str:
        """A script also finishes its run when it is told to stop. If it failed later instead, that run was complete.

        Such a token has no id, and only tells the next job that the script has had another run.
        """
        return self.token.removesuffix(self.id) if self.is_finished and ending is JobState.FAILED else self.token


class JobTabView(Value):
    state: JobState
    is_finished: bool
    reason: str
    nodes: list[tuple[str, str, str, str]]
    """The name, ranks, host and state of each node."""
    more_nodes: int
    links: dict[str, str]
    finished_at: float | None = None

    @classmethod
    def of(cls, status: BackendStatus, runs: Sequence[TrackingRun] = ()) -> Self:
        shown = heapq.nsmallest(MAX_NODES, status.replicas, key=lambda one: one.stopped or not one.exit_code)
        is_finished, change = status.state.is_finished, status.elastic and status.elastic.size.pending
        resizing = f"going from {change.before} to {change.after} workers" if change and not is_finished else ""
        # TensorBoard ends with the job.
        links = {name: url for name, url in status.links.items() if not (is_finished and "TensorBoard" in name)}
        return cls(
            state=status.state,
            is_finished=is_finished,
            reason=status.reason.partition("\n")[0][:_MAX_REASON] or resizing,
            nodes=[(one.name, _span(one.ranks), one.host or "", _state(one, status)) for one in shown],
            more_nodes=len(status.replicas) - len(shown),
            links={**links, **{run.tool: run.url for run in reversed(runs) if run.url}},
            finished_at=status.finished_at.timestamp() if status.finished_at else None,
        )


def _span(ranks: tuple[int, ...]) -> str:
    return f"{ranks[0]}-{ranks[-1]}" if len(ranks) > 1 else "".join(map(str, ranks))


def _state(replica: ReplicaStatus, job: BackendStatus) -> str:
    if replica.stopped and replica.decides and job.state is JobState.SUCCEEDED:
        return "finished"  # An elastic job is over with its first node's exit, a moment before the others'.
    if replica.stopped:
        return "stopped" if replica.decides else "released"
    if replica.exit_code:
        return ", ".join(filter(None, [f"failed with exit code {replica.exit_code}", replica.reason[:200]]))
    if replica.exit_code == 0 or job.state.is_finished:
        return "finished" if replica.exit_code == 0 else "ended"
    return "running" if replica.has_output else "waiting"
