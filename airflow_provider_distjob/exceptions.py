"""One class per cause, so that a retry policy can tell them apart."""

__all__ = [
    "BackendError",
    "DistJobError",
    "InvalidJobError",
    "JobCancelledError",
    "JobFailedError",
    "JobPreemptedError",
    "JobTimeoutError",
    "NoResourcesAvailableError",
    "ScaleError",
]


class DistJobError(Exception):
    """The base of every error that this provider raises."""


class InvalidJobError(DistJobError):
    """The job cannot run as described. A task that raises this is not retried."""


class JobFailedError(DistJobError):
    """A rank failed, or the job was lost."""


class JobPreemptedError(DistJobError):
    """The job lost its machines more often than ``max_preemptions`` allows."""


class JobTimeoutError(DistJobError):
    """The job reached one of its time limits and was stopped."""


class JobCancelledError(DistJobError):
    """The job was stopped before it finished."""


class BackendError(DistJobError):
    """The backend could not be reached or refused a request. This says nothing about the job's health."""


class ScaleError(DistJobError):
    """A job could not be resized."""


class NoResourcesAvailableError(DistJobError, ValueError):
    """Not even one worker fits in the free capacity."""
