"""The interface of a kind: how to write a job as its objects, where its pods are, and how to read its status."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import Object, Resource
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, JobView, conditions_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.spec.fields import without_empty
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState


@dataclass(frozen=True)
class WorkloadInput:
    """A job with its pod templates built, ready to be written as any kind."""

    name: str
    spec: JobSpec
    pods: Sequence[tuple[Role, Object]]
    """Each role with its pod template."""
    deadline: int | None
    ttl: int
    waits_for_kueue: bool

    @property
    def gang_size(self) -> int:
        return self.spec.options.min_available or sum(role.replicas for role, _ in self.pods)


class Workload(NamedTuple):
    name: str
    spec: Object
    role: str | None = None
    """None if the object holds the pods of every role."""


class ReplicaSpec(NamedTuple):
    """Where a resource describes the pods of one role."""

    role: str
    replicas: int
    metadata: Object
    """The dict, inside the resource itself, that holds the labels and annotations of those pods."""
    container: str
    decides: bool = True
    expendable: bool = False
    """Whether the job continues when such a pod fails."""


class ControllerStatus(NamedTuple):
    """What a controller reports. If neither condition is set, the job has not ended."""

    succeeded: Condition | None = None
    failed: Condition | None = None
    suspended: bool = False
    note: str = ""


class ResourceKind(abc.ABC):
    name: ClassVar[str]
    resource: ClassVar[Resource]
    container: ClassVar[str] = names.CONTAINER
    index_field: ClassVar[str] = f"metadata.annotations['{names.INDEX_ANNOTATION}']"
    takes_kueue: ClassVar[bool] = True
    takes_volcano: ClassVar[bool] = True
    has_ttl: ClassVar[bool] = True
    has_deadline: ClassVar[bool] = True
    """Whether the resource has a deadline field. If not, the deadline is set on each pod."""
    starts_our_script: ClassVar[bool] = True
    resizes: ClassVar[bool] = False
    sets_node_rank: ClassVar[bool] = False

    @property
    def api_kind(self) -> str:
        return self.name

    def host(self, job: str, role: str, number: int | str) -> str | None:
        """The DNS name of a pod, or None if it has none. By default the pod is behind the job's headless Service."""
        return f"{job}-{role}-{number}.{job}"

    @abc.abstractmethod
    def workloads(self, job: WorkloadInput) -> list[Workload]:
        """The objects that hold the job's pods. The first will own all of the job's other objects."""

    @abc.abstractmethod
    def view(self, item: Object) -> JobView: ...

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        """The patch for the resource's spec that gives a role that many pods."""
        return {}

    def container_of(self, role: str) -> str:
        return self.container

    def is_volcano_gang(self, spec: JobSpec) -> bool:
        return spec.options.scheduler_name == names.VOLCANO

    def stops_servers(self, spec: JobSpec) -> bool:
        """Whether a controller stops the other roles when, and only when, the deciding ones have finished."""
        return False

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidJobError(f"The job, as a {self.name}: {problem}")


class CustomResourceKind(ResourceKind):
    """A custom resource, whose controller makes the pods."""

    controller: ClassVar[str]
    ttl_field: ClassVar[str] = "ttlSecondsAfterFinished"
    min_pods_field: ClassVar[str] = ""

    @abc.abstractmethod
    def spec(self, job: WorkloadInput) -> Object: ...

    @abc.abstractmethod
    def replica_specs(self, spec: Object) -> list[ReplicaSpec]:
        """Find each role in a spec, whether we rendered it or a user wrote it. The master's role comes first."""

    @abc.abstractmethod
    def read(self, item: Object) -> ControllerStatus: ...

    def fewest_pods(self, spec: Object) -> int | None:
        """The fewest pods with which the job can run. None if it needs all of them."""
        return number_at(spec, self.min_pods_field)

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        """If a user's spec is elastic, the role that is resized and the job's initial size."""
        return None

    def restarts_for_ever(self, spec: Object) -> bool:
        """Whether the controller would never give up on a container that keeps crashing."""
        return False

    def workloads(self, job: WorkloadInput) -> list[Workload]:
        return [Workload(job.name, self.spec(job))]

    def view(self, item: Object) -> JobView:
        succeeded, failed, suspended, note = self.read(item)
        endings = {"Failed": failed} if failed else without_empty({"Complete": succeeded})
        waits = {name: one for name, one in conditions_of(item, "True").items() if name == "Suspended"}
        return JobView.of(
            item,
            controller=self.controller,
            claimed=bool(item.get("status")),
            conditions={**waits, **endings},
            suspended=suspended,
            note=note,
        )


def replica_spec(role: str, parent: Object, container: str | None = None, decides: bool = True) -> ReplicaSpec:
    """Read a role in the usual shape, with ``replicas`` beside a pod ``template``."""
    template = parent["template"]
    containers = [one["name"] for one in template["spec"]["containers"]]
    name_in_pod = next((name for name in containers if name == container), containers[0])
    return ReplicaSpec(role, int(parent.get("replicas", 1)), child_dict(template, "metadata"), name_in_pod, decides)


def number_at(spec: Object, path: str) -> int | None:
    """The whole number at a dotted path such as ``runPolicy.backoffLimit``, or None if there is none."""
    value: Any = spec
    for key in path.split("."):
        value = (value or {}).get(key)
    return value if isinstance(value, int) else None


def child_dict(parent: Object, key: str) -> Object:
    """The dict under a key. It is created if the key is missing or null."""
    found: Object = parent.get(key) or {}
    parent[key] = found
    return found
