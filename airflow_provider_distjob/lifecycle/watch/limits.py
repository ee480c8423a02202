"""Finds the time limit that a job will reach next."""

import math
import time
from typing import NamedTuple

from airflow_provider_distjob.lifecycle.verdict import WatchRequest
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, BackendStatus, JobState

EXECUTION = "execution_timeout"
STALL = "stall_timeout"
RANK_STALL = "rank_stall_timeout"
_RANK_CHECKS_PER_LIMIT = 16


class NextLimit(NamedTuple):
    seconds_left: float
    limit: str


def next_limit(
    request: WatchRequest,
    status: BackendStatus | None,
    quiet_since: float,
    *,
    has_run: bool = False,
    has_stalled_rank: bool = False,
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
        if state is JobState.RUNNING and limits.rank_stall_timeout:
            coming.append(
                NextLimit(0 if has_stalled_rank else limits.rank_stall_timeout / _RANK_CHECKS_PER_LIMIT, RANK_STALL)
            )
        # Once another limit has been reached, the job must be stopped, not moved.
        if timer and min(coming).seconds_left > 0:
            coming.append(NextLimit(timer.seconds_left(status), FAILOVER_LIMIT))
    return min(coming)
