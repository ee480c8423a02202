"""The interface of a kind: how to write a job as its objects, where its pods are, and how to read its status."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import Object, Resource
from airflow_provider_distjob.backends.kubernetes.status.views import Condition, JobView, conditions_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.spec.fields import nested_value, without_empty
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
    at_first: int | None = None
    """How many of the pods start with the job. None means all."""
    is_numbered: bool = True
    """If not, the pods have no index, and go by the ends of their names."""
    pods_per_job: int = 0
    """Set if the role is several Jobs, each of which numbers its pods from 0."""
    has_other_work: bool = False
    """Whether the work may go on after that container has ended, as in another container of its pod."""


class NewerField(NamedTuple):
    """A field that only later versions of a controller have."""

    path: str
    explanation: str
    is_optional: bool = False
    """Whether a job that we render can do without it."""


class ControllerStatus(NamedTuple):
    """What a controller reports. If neither condition is set, the job has not ended."""

    succeeded: Condition | None = None
    failed: Condition | None = None
    suspended: bool = False
    note: str = ""
    running_since: float | None = None
    """For a job that has no pod to tell by."""
    deadline_at: float | None = None
    """For a controller that does not act on its own deadline until something else changes."""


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
    heals: ClassVar[bool] = False
    """Whether an elastic job's lost pods are replaced, so that it goes on without them."""
    sets_node_rank: ClassVar[bool] = False
    sets_launchers_account: ClassVar[bool] = False
    makes_pod_group: ClassVar[bool] = False
    """Whether its controller is sure to make the PodGroup of a Volcano gang."""
    newer_fields: ClassVar[Sequence[NewerField]] = ()
    has_unlabelled_pods: ClassVar[bool] = False
    outlives_its_work: ClassVar[bool] = False
    """Whether its controller keeps pods running, and replaces them, after the job has ended."""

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

    def is_kind_of(self, item: Object) -> bool:
        """Tells apart two kinds that share a resource."""
        return True

    def scaled(self, spec: Object, role: str, replicas: int) -> Object:
        """The patch for the resource's spec that gives a role that many pods."""
        return {}

    def with_controller_roles(self, roles: list[Role]) -> list[Role]:
        """Add the roles that the controller needs beside those of a framework's own cluster."""
        return roles

    def secret_files(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """What the controller reads from the job's Secret, which has these files."""
        return {}

    def container_of(self, role: str) -> str:
        return self.container

    def is_volcano_gang(self, spec: JobSpec) -> bool:
        return spec.options.scheduler_name == names.VOLCANO

    def needs_pod_group(self, spec: JobSpec) -> bool:
        return self.is_volcano_gang(spec) and not self.makes_pod_group and not spec.options.manifest

    def stops_servers(self, spec: JobSpec) -> bool:
        """Whether a controller stops the other roles when, and only when, the deciding ones have finished."""
        return False

    def refuse(self, problem: str) -> NoReturn:
        raise InvalidJobError(f"The job, as a {self.name}: {problem}")


class ControllerKind(ResourceKind):
    """One object that holds every role. To load manifests, a kind declares its resource and where its roles are."""

    controller: ClassVar[str]
    success_condition: ClassVar[str] = "Succeeded"
    suspend_field: ClassVar[str] = "suspend"
    ttl_field: ClassVar[str] = "ttlSecondsAfterFinished"
    min_pods_field: ClassVar[str] = ""
    restart_limit_field: ClassVar[str] = ""
    """Set if containers are restarted for ever when the manifest leaves this field out."""
    reports_failed_pods: ClassVar[bool] = False
    """Whether the controller's verdict takes every pod into account, so that it need not be checked against them."""
    host_pattern: ClassVar[str] = "-{role}{number}+"
    """A regular expression for what follows the job's name in a host name. ``{number}`` includes its hyphen."""

    @abc.abstractmethod
    def replica_specs(self, spec: Object) -> list[ReplicaSpec]:
        """Find each role in a spec, whether we rendered it or a user wrote it. The master's role comes first."""

    def spec(self, job: WorkloadInput) -> Object:
        """Only the kinds that a framework lists in ``kubernetes_kinds`` need this."""
        self.refuse("it can be submitted only as a manifest.")

    def read(self, item: Object) -> ControllerStatus:
        true = conditions_of(item, "True")
        failed, suspended = true.get("FailureTarget") or true.get("Failed"), value_at(item["spec"], self.suspend_field)
        return ControllerStatus(true.get(self.success_condition), failed, bool(suspended))

    def fewest_pods(self, spec: Object) -> int | None:
        """The fewest pods with which the job can run. None if it needs all of them."""
        at_first = [entry.at_first for entry in self.replica_specs(spec)]
        return number_at(spec, self.min_pods_field) or sum(filter(None, at_first)) or None

    def longest_suffix(self, role: ReplicaSpec) -> str:
        """The most that the controller adds to the job's name, in a name that must fit a DNS label."""
        return f"-{role.role}-{role.replicas}"

    def time_to_live_fields(self, spec: Object) -> list[tuple[Object, str]]:
        """The dict and the key of each setting that deletes the finished job."""
        path, _, key = self.ttl_field.rpartition(".")
        return [((value_at(spec, path) if path else spec) or {}, key)]

    def elasticity(self, spec: Object) -> tuple[str, ElasticState] | None:
        """If a user's spec is elastic, the role that is resized and the job's initial size."""
        return None

    def restarts_for_ever(self, spec: Object) -> bool:
        """Whether the controller would never give up on a container that keeps crashing."""
        return bool(self.restart_limit_field) and number_at(spec, self.restart_limit_field) is None

    def workloads(self, job: WorkloadInput) -> list[Workload]:
        return [Workload(job.name, self.spec(job))]

    def view(self, item: Object) -> JobView:
        succeeded, failed, suspended, note, running_since, deadline_at = self.read(item)
        endings = {"Failed": failed} if failed else without_empty({"Complete": succeeded})
        waits = {name: one for name, one in conditions_of(item, "True").items() if name == "Suspended"}
        return JobView.of(
            item,
            controller=self.controller,
            claimed=bool(item.get("status")),
            conditions={**waits, **endings},
            suspended=suspended,
            note=note,
            running_since=running_since,
            deadline_at=deadline_at,
            reports_failed_pods=self.reports_failed_pods,
        )


def replica_spec(role: str, parent: Object, container: str | None = None, decides: bool = True) -> ReplicaSpec:
    """Read a role in the usual shape, with ``replicas`` beside a pod ``template``."""
    template = parent["template"]
    containers = [one.get("name") for one in template["spec"]["containers"]]
    if not all(containers):
        raise KeyError(f"the name of a container of its {role} pods")
    metadata = child_dict(template, "metadata")
    preferred = [container, (metadata.get("annotations") or {}).get("kubectl.kubernetes.io/default-container")]
    name_in_pod = next((name for name in preferred if name and name in containers), containers[0])
    has_other_work = len(containers) > 1 and container not in containers
    return ReplicaSpec(role, count(parent, "replicas"), metadata, name_in_pod, decides, has_other_work=has_other_work)


def count(parent: Object, key: str, default: int = 1) -> int:
    """As for the API server, null is the same as leaving the number out."""
    return default if parent.get(key) is None else int(parent[key])


def value_at(spec: Object, path: str) -> Any:
    """The value at a dotted path such as ``runPolicy.backoffLimit``, or None if there is none."""
    return nested_value(spec, path.split("."))


def number_at(spec: Object, path: str) -> int | None:
    return value if isinstance(value := value_at(spec, path), int) else None


def gang_size_after(minimum: int, pods_before: int, pods_after: int) -> int:
    """A gang that needed all of its pods still does after a resize. Any other keeps its minimum, if it can."""
    return pods_after if minimum >= pods_before else min(minimum, pods_after)


def child_dict(parent: Object, key: str) -> Object:
    """The dict under a key. It is created if the key is missing or null."""
    found: Object = parent.get(key) or {}
    parent[key] = found
    return found
