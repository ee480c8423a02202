"""Finds the time limit that a job will reach next, and writes the report for a stalled job."""

import collections
import math
import textwrap
import time
from typing import NamedTuple

from airflow_provider_distjob.lifecycle.logs.processor import LogProcessor, label_of
from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.lifecycle.watch.blame import duration
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState

EXECUTION = "execution_timeout"
STALL = "stall_timeout"
_MAX_LISTED = 16
_MAX_REPORT = 12_000


class NextLimit(NamedTuple):
    seconds_left: float
    limit: str


def next_limit(
    request: WatchRequest, status: BackendStatus | None, quiet_since: float, *, has_run: bool = False
) -> NextLimit:
    """Only the limit of the job's current phase applies. ``quiet_since`` is on the monotonic clock."""
    limits, now = request.limits, time.time()
    coming = [NextLimit(request.deadline.timestamp() - now if request.deadline else math.inf, EXECUTION)]
    if status is not None and not status.is_finalizing:
        timer = request.failover
        state = JobState.QUEUED if status.state is JobState.RUNNING and status.is_waiting else status.state
        queued_since = timer.waiting_since if timer and not has_run else status.submitted_at
        phases = {
            JobState.QUEUED: ("queue_timeout", limits.queue_timeout, queued_since),
            JobState.STARTING: ("startup_timeout", limits.startup_timeout, status.placed_at),
            JobState.RUNNING: ("run_timeout", limits.run_timeout, status.started_at),
        }
        name, seconds, since = phases.get(state, ("", None, None))
        if seconds and since:
            coming.append(NextLimit(since.timestamp() + seconds - now, name))
        if state is JobState.RUNNING and limits.stall_timeout:
            coming.append(NextLimit(quiet_since + limits.stall_timeout - time.monotonic(), STALL))
        # Once another limit has been reached, the job must be stopped, not moved.
        if timer and min(coming).seconds_left > 0:
            coming.append(NextLimit(timer.seconds_left(status), FAILOVER_LIMIT))
    return min(coming)


def stall_report(status: BackendStatus, output: LogProcessor) -> str:
    now = time.monotonic()
    oldest_first = sorted(output.last_activity.items(), key=lambda pair: pair[1])
    signs = [f"{label} {duration(now - at)} ago" for label, at in oldest_first]
    silent = [
        label_of(replica, rank)
        for replica in status.replicas
        if label_of(replica) not in output.last_activity
        for rank in replica.ranks
        if label_of(replica, rank) not in output.last_activity
    ]
    listed = [*(f"{label} not seen" for label in silent), *signs][:_MAX_LISTED]
    lines = [f"no rank printed or reported anything. Last progress: {', '.join(listed)}."]

    ranks_by_stack = collections.defaultdict(list)
    for rank, stack in sorted(output.stacks.items()):
        ranks_by_stack[stack].append(rank)
    # The stack that the fewest ranks share is usually the cause, so it comes first.
    for stack, ranks in sorted(ranks_by_stack.items(), key=lambda pair: len(pair[1])):
        numbers = ", ".join(map(str, ranks[:_MAX_LISTED])) + (", ..." if len(ranks) > _MAX_LISTED else "")
        lines.append(textwrap.indent(f"Stack of {'ranks' if len(ranks) > 1 else 'rank'} {numbers}:\n{stack}", "  "))
    return "\n".join(lines)[:_MAX_REPORT]
