"""The inputs and outputs of the state machine: who asks, what the backend said, and what to do next."""

import enum
from dataclasses import dataclass, field

from airflow_provider_distjob.lifecycle.submission.failover import Departure, Failover
from airflow_provider_distjob.lifecycle.submission.record import ClearMark
from airflow_provider_distjob.lifecycle.verdict import Verdict
from airflow_provider_distjob.lifecycle.watch.view import JobTabView
from airflow_provider_distjob.spec.status import FAILOVER_LIMIT, JobState, Stop


@dataclass(frozen=True)
class CurrentTry:
    """The task's own try, on a worker."""

    id: str
    max_tries: int
    clear_mark: ClearMark | None = None
    conn_ids: tuple[str | None, ...] = (None,)
    deferrable: bool = False
    is_starting: bool = True
    """False when it resumes from a deferral, and once it has named or adopted a job."""
    has_all_retries: bool = False
    """True when no retry has been used yet, which is also the case just after a clear."""
    is_test_command: bool = False
    ephemeral_worker: str | None = None
    """What the worker is, such as a pod, if it is removed when the task returns or defers."""


@dataclass(frozen=True)
class TaskStatus:
    """What Airflow says of a task that may have left its job behind. A field that is None is not known."""

    state: str | None
    max_tries: int | None = None
    clear_mark: ClearMark | None = None
    job_name: str | None = None
    """The job that the task follows now."""
    ending: str | None = None
    """How the task has ended, if the caller saw that happen. It completes "its task ..."."""


@dataclass(frozen=True)
class Follower:
    """A sensor, a scale task, the hook or a command: anyone who has a reference to another's job."""

    cancels: bool = False


Caller = CurrentTry | TaskStatus | Follower


class Obstacle(enum.Enum):
    NO_ANSWER = "the backend does not answer"
    OUT_OF_REACH = "the job cannot be seen from here, and waiting will not change that"
    DEADLINE_PASSED = "execution_timeout ran out while the backend did not answer"


@dataclass(frozen=True)
class Observation:
    """The backend's answer about the record's job: a state, or the obstacle to getting one."""

    state: JobState | None = None
    obstacle: Obstacle | None = None
    problem: str = ""
    reason: str = ""
    """What the job waits for."""
    verdict: Verdict | None = None
    """Set once the job has finished, and its log has been read and judged."""
    veto: Stop | None = None
    """A cancel that came after the preemption, and forbids the next generation."""
    trigger_has_ended: bool = False
    """True if this try's trigger for this job has already fired or crashed, so deferring again would not help."""
    limit: str | None = None
    """The name of the limit that ended the job."""
    is_waiting: bool = False
    is_overdue: bool = False
    """True if the job is still waiting after its ``failover_after``."""
    is_hopeless: bool = False
    """True if the job can never start at this place."""
    has_run: bool = False
    """True if it is known to have run at this place, even if it waits again now."""
    destination: int | None = None
    """Another place that was found ready for the job, just before this look."""
    refusal: str = ""
    """Why the place has turned down a submit. An earlier one, whose answer was lost, may still have arrived."""
    view: JobTabView | None = None
    """Set once a stop has ended the job."""

    @property
    def is_withdrawn(self) -> bool:
        return self.state is JobState.TIMED_OUT and self.limit == FAILOVER_LIMIT


@dataclass(frozen=True)
class Look:
    """Ask the backend about the job."""


@dataclass(frozen=True)
class NameJob:
    """Check a new job and save its name, in the phase SUBMITTING, or SEARCHING if it has several places."""

    keeps_checkpoints: bool
    is_retry: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Adopt:
    """Make an earlier try's job this try's."""


@dataclass(frozen=True)
class Submit:
    """Send the job, unless it is known to have arrived whole, and leave the phase SUBMITTING."""

    has_arrived: bool


@dataclass(frozen=True)
class TryPlace:
    """Check the next place, and go to the phase SUBMITTING if it can take the job. Nothing is sent."""

    failover: Failover


@dataclass(frozen=True)
class Pause:
    """Every place has turned the job away, so wait before going round again."""

    failover: Failover
    in_trigger: bool = False


@dataclass(frozen=True)
class FindOtherPlace:
    """The job has waited long enough: see whether another place could take it. Nothing is sent."""

    failover: Failover


@dataclass(frozen=True)
class Withdraw:
    """Go to the phase WITHDRAWING."""

    failover: Failover
    departure: Departure


@dataclass(frozen=True)
class Keep:
    """The job has started, or has ended by itself, before it was withdrawn. It stays."""


@dataclass(frozen=True)
class MoveOn:
    """The place holds no live job: clean up there, and go to the phase SEARCHING."""

    failover: Failover
    departure: Departure


@dataclass(frozen=True)
class Watch:
    """Wait for the job to finish."""

    in_trigger: bool = False


@dataclass(frozen=True)
class NameNextGeneration:
    """The job was preempted: go back to the phase SUBMITTING."""


@dataclass(frozen=True)
class ReleasePreempted:
    """Clean up the generation before this one, and go to the phase SUBMITTED."""

    veto: Stop | None = None
    """The earlier generation's veto. It is copied to this one, which may be preempted before it can be stopped."""


@dataclass(frozen=True)
class FindNextGeneration:
    """Look for a later generation, since the job's task may have submitted it again."""

    is_expected: bool


@dataclass(frozen=True)
class StopJob:
    stop: Stop


@dataclass(frozen=True)
class SaveOutcome:
    """Go to the phase FINISHED, with the result if there is one."""


@dataclass(frozen=True)
class Release:
    """Let the backend clean up, and go to the phase RELEASED."""


@dataclass(frozen=True)
class Report:
    """Return the job's result, or raise its failure."""


@dataclass(frozen=True)
class Leave:
    """Do nothing more to the job. For the task's own try, that is an error."""


Action = (
    (Look | NameJob | Adopt | Submit | Watch | NameNextGeneration | ReleasePreempted | FindNextGeneration)
    | (TryPlace | Pause | FindOtherPlace | Withdraw | Keep | MoveOn)
    | (StopJob | SaveOutcome | Release | Report | Leave)
)
