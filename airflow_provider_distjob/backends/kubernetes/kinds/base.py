"""What a kind says: how a job is written as its objects, where its pods are, and how to read its status. Pure."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, NoReturn

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.api import Object, Resource
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, JobView, conditions_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.size import ElasticState


@dataclass(frozen=True)
class WorkloadInput:
    """A job, ready to be written as any kind."""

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
    """None if it has the pods of every role."""


class RoleTemplate(NamedTuple):
    """Where a resource describes the pods of one role."""

    role: str
    replicas: int
    metadata: Object
    """The very dict whose labels and annotations those pods get."""
    container: str
    decides: bool = True
    expendable: bool = False
    """Whether the job goes on when such a pod fails."""


class ControllerStatus(NamedTuple):
    """A controller's word. With neither condition, the job is still going."""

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
    """If not, each pod has it."""
    starts_our_script: ClassVar[bool] = True
    resizes: ClassVar[bool] = False
    sets_node_rank: ClassVar[bool] = False

    @property
    def api_kind(self) -> str:
        return self.name

    def host(self, job: str, role: str, number: int | str) -> str | None:
        """The name by which the other pods reach a pod, if it has one. By default, behind the job's one Service."""
        return f"{job}-{role}-{number}.{job}"

    @abc.abstractmethod
    def workloads(self, order: WorkloadInput) -> list[Workload]:
        """The first is to own everything else."""

    @abc.abstractmethod
    def view(self, item: Object) -> JobView: ...

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        """What to merge into its spec to give a role that many pods."""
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

    @abc.abstractmethod
    def spec(self, order: WorkloadInput) -> Object: ...

    @abc.abstractmethod
    def slots(self, spec: Object) -> list[RoleTemplate]:
        """Of our own spec or a user's. The master's role comes first."""

    @abc.abstractmethod
    def read(self, item: Object) -> ControllerStatus: ...

    def fewest_pods(self, spec: Object) -> int | None:
        """With how many the job can run, if not all."""
        return None

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        """The role that is resized and the job's size, if a user's spec is elastic."""
        return None

    def ttl_of(self, spec: Object) -> int | None:
        ttl: int | None = spec.get("ttlSecondsAfterFinished")
        return ttl

    def restarts_for_ever(self, spec: Object) -> bool:
        """Whether the controller would never give up on a container that keeps crashing."""
        return False

    def workloads(self, order: WorkloadInput) -> list[Workload]:
        return [Workload(order.name, self.spec(order))]

    def view(self, item: Object) -> JobView:
        succeeded, failed, suspended, note = self.read(item)
        endings = {"Failed": failed} if failed else {"Complete": succeeded} if succeeded else {}
        waits = {name: one for name, one in conditions_of(item, "True").items() if name == "Suspended"}
        return JobView.of(
            item,
            controller=self.controller,
            claimed=bool(item.get("status")),
            conditions={**waits, **endings},
            suspended=suspended,
            note=note,
        )


def template_slot(role: str, holder: Object, container: str | None = None, decides: bool = True) -> RoleTemplate:
    """For the usual shape: ``replicas`` beside a pod ``template``."""
    template = holder["template"]
    containers = [one["name"] for one in template["spec"]["containers"]]
    own = next((name for name in containers if name == container), containers[0])
    return RoleTemplate(role, int(holder.get("replicas", 1)), part(template, "metadata"), own, decides)


def part(holder: Object, key: str) -> Object:
    """The dict under a key, which is made if it is missing or null."""
    found: Object = holder.get(key) or {}
    holder[key] = found
    return found
