"""Python reports a death by signal N as the exit code -N, and a shell reports it as 128 + N."""

from __future__ import annotations

import signal

SIGNALS = frozenset(signal.Signals)

# With these, the node agents of an elastic job tell their backend what to do. Any of them exits with 0 only if the
# job has succeeded, and with its rank's code if that rank has failed.
JOB_FAILED = 113
"""Another node has failed the job."""
OUT_OF_TIME = 114
"""The job has had too few nodes for too long."""
OUT_OF_LOSSES = 115
FOUND_NO_JOB = 116
"""The node was late, and the others are gone."""
STOPPED = 128 + signal.SIGTERM.value
"""The node was told to stop, or was cut off, and the job may be going on."""
KILLED = (128 + signal.SIGKILL.value, 255)
"""With the second, containerd reports a container whose machine has restarted."""
ENDED_WITH_JOB = (JOB_FAILED, OUT_OF_TIME, OUT_OF_LOSSES, FOUND_NO_JOB)
RESERVED = (*ENDED_WITH_JOB, STOPPED, *KILLED)

REASONS = {
    OUT_OF_TIME: "it had fewer nodes than min_workers for longer than it may wait",
    OUT_OF_LOSSES: "it lost nodes more often than max_preemptions allows",
}


def is_lost_node(code: int | None) -> bool:
    """Whether an agent's exit says nothing of the job, so that its node is replaced. None stands for no code at all."""
    return code is None or code < 0 or code in (STOPPED, *KILLED)


def signal_of(code: int | None) -> int | None:
    """The number of the signal that an exit code stands for, if any."""
    if code is None or 0 <= code <= 128:
        return None
    return -code if code < 0 else code - 128
