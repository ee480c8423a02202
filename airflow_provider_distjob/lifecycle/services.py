"""What the lifecycle needs from Airflow. ``_airflow`` provides it, so nothing in this package imports Airflow."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

from airflow_provider_distjob.backends.api import Backend, TransientBackendError
from airflow_provider_distjob.backends.logger import Logger
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.ref import JobRef

ENDED_TASK_STATES = frozenset({"success", "failed", "skipped", "upstream_failed", "removed"})


class AirflowUnavailableError(TransientBackendError):
    """A call to Airflow's API failed, and may well work later."""


class TryEndedError(Exception):
    """Airflow refused a call, because the try that made it has been cleared, replaced or deleted."""


class TaskKey(Value):
    """Names a task instance, across its tries."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1

    @classmethod
    def of(cls, ti: Any) -> Self:
        index = -1 if ti.map_index is None else ti.map_index
        return cls(dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=index)


class Whereabouts(NamedTuple):
    """What a job's task says of it."""

    job: JobRef | None = None
    """The generation that the task has submitted last."""
    may_be_resubmitted: bool = False
    """True until the task has taken a verdict on the job, or has ended."""
    is_leaving: bool = False
    """True if the task is known to be moving or submitting the job. Only the database tells."""

    def later_than(self, ref: JobRef) -> JobRef | None:
        return self.job if self.job and self.job.generation > ref.generation else None


class Services(Protocol):
    """A call that goes to Airflow's API may raise ``AirflowUnavailableError`` or ``TryEndedError``."""

    @property
    def log(self) -> Logger: ...

    @property
    def in_triggerer(self) -> bool: ...

    async def create_backend(self, conn_id: str | None) -> Backend:
        """Raises ``InvalidJobError`` if there is no such connection. A ``conn_id`` of None means this machine."""

    async def find_connection(self, conn_id: str) -> tuple[str, dict[str, Any]] | None:
        """The connection's type, and its fields and extras in one dict."""

    async def resolve_secrets(self, secret_envs: Mapping[str, str]) -> dict[str, str]:
        """The values of secrets that Airflow holds, by variable name. Kubernetes resolves its own Secrets."""

    async def push_xcom(self, task: TaskKey, key: str, value: Any) -> None: ...

    async def pull_xcom(self, task: TaskKey, key: str) -> Any: ...

    async def task_state(self, task: TaskKey, *, if_absent: str | None = None) -> str | None: ...

    async def whereabouts(self, ref: JobRef) -> Whereabouts: ...

    async def until_log_has_room(self) -> None: ...

    async def loses_earlier_trigger_logs(self) -> bool:
        """True if what another triggerer logged for this try may never reach the task's log."""

    def seconds_to_timeout(self) -> float:
        """How long until Airflow interrupts this worker for its ``execution_timeout``."""

    def record_ending(self, task: TaskKey, summary: Mapping[str, Any]) -> None:
        """Send the figures of a submission that has ended to Airflow's metrics."""

    def record_time(self, task: TaskKey, summary: Mapping[str, Any]) -> None:
        """Send the time of a whole job, over all of its submissions, to Airflow's metrics."""
