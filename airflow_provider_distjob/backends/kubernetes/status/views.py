"""Compact views of Jobs, pods and events, with only the fields that are needed. Times are seconds since the epoch."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, Self

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.spec.base import Stored, Value
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.size import ElasticState
from airflow_provider_distjob.spec.status import Stop

_RANDOM_SUFFIX_LENGTH = 5


class RoleRecord(Value):
    name: str
    replicas: int
    decides: bool = True
    expendable: bool = False
    first_rank: int = 0
    ranks_each: int = 0
    is_numbered: bool = True
    has_other_work: bool = False


class JobRecord(Stored):
    """Describes the whole job. It is stored in an annotation, so that any process can interpret the objects."""

    described_as: ClassVar[str] = "Kubernetes job"

    ref: JobRef
    roles: list[RoleRecord]
    fewest_pods: int | None = None
    """The number of started pods at which the job counts as running. None means all of them."""
    controller_decides: bool = False
    """Whether a failed pod may yet be replaced, so that the job has failed only when its controller says so."""
    crashes_allowed: int | None = None
    """How often a container may be restarted in place, if its controller has no limit."""
    deadline_name: str | None = None
    """The name of the time limit that ``activeDeadlineSeconds`` enforces."""
    clean_pod_policy: str = "Running"
    ttl: int | None = None
    """The user's ``ttl_seconds_after_finished``."""
    tensorboard: tuple[str, str] | None = None
    """The replica that runs TensorBoard, and its address."""
    growing: str | None = None
    """The role that is resized, if the job is elastic."""
    fixed_workers: int = 0
    """How many nodes of other roles count as workers, such as a master."""
    heals: bool = False
    """Whether it is an elastic job that goes on without a lost pod, and gets a new one."""
    replaces_workers: bool = False
    """Whether it is a Ray cluster, whose workers come and go. ``fewest_pods`` then counts only those."""
    pod_group: str | None = None
    """The name of the Volcano PodGroup that was made for the job."""

    @property
    def deciding_roles(self) -> set[str]:
        return {role.name for role in self.roles if role.decides}

    @property
    def expendable_roles(self) -> set[str]:
        return {role.name for role in self.roles if role.expendable}


STOPPED_BY_USER = "Stopped"
"""The reason of a failure that is really a cancel, made with the tools of the job's framework."""


class Condition(NamedTuple):
    reason: str
    message: str
    time: float


def time_of(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def _condition(given: dict[str, Any], time_key: str) -> Condition:
    return Condition(given.get("reason", ""), given.get("message", ""), time_of(given.get(time_key)) or 0)


def conditions_of(item: dict[str, Any], status: str) -> dict[str, Condition]:
    conditions = (item.get("status") or {}).get("conditions") or []
    return {one["type"]: _condition(one, "lastTransitionTime") for one in conditions if one["status"] == status}


@functools.lru_cache(maxsize=64)
def _read_record(text: str) -> JobRecord:
    return JobRecord.from_dict(json.loads(text))


@functools.lru_cache(maxsize=64)
def _read_size(text: str) -> ElasticState:
    return ElasticState.from_dict(json.loads(text))


def _index(meta: dict[str, Any]) -> str:
    """The pod's index in its role. Each controller has its own label for it, and a launcher or a driver has none."""
    marks = {**meta.get("annotations", {}), **meta.get("labels", {})}
    if names.UNNUMBERED_ANNOTATION in marks:
        return str(meta["name"][-_RANDOM_SUFFIX_LENGTH:])
    if pods_per_job := marks.get(names.PODS_PER_JOB_ANNOTATION):
        first = int(marks.get(names.JOBSET_INDEX_LABEL, 0)) * int(pods_per_job)
        return str(first + int(marks.get(names.INDEX_ANNOTATION, 0)))
    if (executor := marks.get(names.SPARK_EXECUTOR_LABEL, "")).isdecimal():
        return str(int(executor) - 1)
    keys = (names.INDEX_ANNOTATION, names.KUBEFLOW_INDEX_LABEL, names.VOLCANO_INDEX_LABEL, names.ET_INDEX_LABEL)
    return next((marks[key] for key in keys if key in marks), "0")


def _first_failure(containers: Iterable[dict[str, Any]]) -> tuple[str, int] | None:
    codes = ((one["name"], one["state"].get("terminated", {}).get("exitCode")) for one in containers)
    return next(((name, code) for name, code in codes if code), None)


@dataclass(frozen=True, slots=True)
class JobView:
    """One role's Job, or a controller's resource with every role."""

    uid: str
    name: str
    submission: str
    role: str
    replicas: int
    record_text: str
    stop_text: str | None
    queue: str | None
    suspended: bool
    deleting: bool
    created_at: float
    resumed_at: float | None
    conditions: dict[str, Condition]
    completed: str
    controller: str = ""
    """The name of the resource's controller. Empty for a plain Job."""
    claimed: bool = True
    """Whether a controller has written a status yet."""
    note: str = ""
    """What the controller says that the job is waiting for."""
    size_text: str | None = None
    veto_text: str | None = None
    running_since: float | None = None
    deadline_at: float | None = None
    reports_failed_pods: bool = False
    spec_changes: int = 0

    @classmethod
    def of(cls, item: dict[str, Any], **read_by_kind: Any) -> Self:
        meta = item["metadata"]
        labels, annotations = meta.get("labels", {}), meta.get("annotations", {})
        view = cls(
            uid=meta["uid"],
            name=meta["name"],
            submission=labels.get(names.JOB_LABEL, ""),
            role=labels.get(names.ROLE_LABEL, ""),
            replicas=item["spec"].get("completions", 0),
            record_text=annotations.get(names.RECORD_ANNOTATION, ""),
            stop_text=annotations.get(names.STOP_ANNOTATION),
            size_text=annotations.get(names.SIZE_ANNOTATION),
            veto_text=annotations.get(names.VETO_ANNOTATION),
            queue=labels.get(names.KUEUE_LABEL),
            suspended=item["spec"].get("suspend", False),
            deleting="deletionTimestamp" in meta,
            created_at=time_of(meta["creationTimestamp"]) or 0,
            resumed_at=resumed.time if (resumed := conditions_of(item, "False").get("Suspended")) else None,
            conditions=conditions_of(item, "True"),
            completed=(item.get("status") or {}).get("completedIndexes", ""),
            spec_changes=meta.get("generation", 1) - 1,
        )
        return replace(view, **read_by_kind)

    @property
    def record(self) -> JobRecord:
        return _read_record(self.record_text)

    @property
    def was_suspended_after_admission(self) -> bool:
        """The pods that could show this are deleted. But to admit a job and to suspend it each change its spec."""
        return self.spec_changes > (0 if self.suspended else 1)

    @property
    def roles(self) -> list[RoleRecord]:
        record = self.record
        if self.controller and self.size:
            count = {"replicas": (self.size.nodes or 0) - record.fixed_workers}
            return [one.model_copy(update=count) if one.name == record.growing else one for one in record.roles]
        if self.controller:
            return record.roles
        return [one.model_copy(update={"replicas": self.replicas}) for one in record.roles if one.name == self.role]

    @property
    def size(self) -> ElasticState | None:
        return _read_size(self.size_text) if self.size_text else None

    @property
    def stop(self) -> Stop | None:
        return Stop.from_dict(json.loads(self.stop_text)) if self.stop_text else None

    @property
    def failure(self) -> Condition | None:
        return self.conditions.get("FailureTarget") or self.conditions.get("Failed")

    @property
    def finished_at(self) -> float | None:
        ending = self.conditions.get("Complete") or self.conditions.get("Failed")
        return ending.time if ending else None

    @property
    def completed_indexes(self) -> set[int]:
        spans = [span.split("-") for span in self.completed.split(",") if span]
        return {index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)}


@dataclass(frozen=True, slots=True)
class PodView:
    uid: str
    name: str
    submission: str
    replica: str
    container: str
    image: str
    """The image of the container that is waiting, or else of the job's own container."""
    node: str | None
    phase: str
    reason: str
    message: str
    created_at: float
    scheduled_at: float | None
    unschedulable: str
    waiting: Condition | None
    started_at: float | None
    has_met_peers: bool
    """Whether the pod has finished waiting for its peers."""
    finished_inits: tuple[str, ...]
    broken_init: str | None
    """The init container that failed, if any. ``exit_code`` and ``exit`` then describe that container."""
    exit_code: int | None
    exit: Condition | None
    """Why and when the job's container ended."""
    restarts: int
    last_crash: tuple[int, Condition] | None
    """The exit code and the ending of the last run of a container that is restarted in place."""
    is_down: bool
    """Whether that container is waiting for its restart."""
    disruption: Condition | None
    delete_asked_at: float | None
    delete_due_at: float | None
    other_failure: tuple[str, int] | None = None
    """The name and the exit code of another container of the pod that has failed."""
    is_replacement: bool = False
    gone: bool = False

    @classmethod
    def of(cls, item: dict[str, Any]) -> Self:
        meta, spec, status = item["metadata"], item["spec"], item.get("status", {})
        labels, true = meta.get("labels", {}), conditions_of(item, "True")
        init_statuses = status.get("initContainerStatuses", [])
        containers = [*init_statuses, *status.get("containerStatuses", [])]
        is_unlabelled = names.JOB_LABEL not in labels and names.BATCH_JOB_LABEL in labels
        usual_container = spec["containers"][0]["name"] if is_unlabelled else names.CONTAINER
        container = meta.get("annotations", {}).get(names.CONTAINER_ANNOTATION, usual_container)
        own: dict[str, Any] = next((one for one in containers if one["name"] == container), {})
        main = own.get("state", {})
        waits = [{**wait, "name": one["name"]} for one in containers if (wait := one["state"].get("waiting"))]
        waiting = next((wait for wait in waits if wait.get("message")), waits[0] if waits else None)
        ended, unscheduled = main.get("terminated"), conditions_of(item, "False").get("PodScheduled")
        # The kubelet also reports a container that never started as terminated, with no times.
        earlier = own.get("lastState", {}).get("terminated")
        started_at = time_of((main.get("running") or ended or earlier or {}).get("startedAt"))
        crash = None
        if spec.get("restartPolicy", "Never") != "Never" and status.get("phase") == "Running":
            crash = next((one for one in (ended, earlier) if one and one["exitCode"]), None)
            ended = None if crash is ended or spec["restartPolicy"] == "Always" else ended
        elif "deletionTimestamp" in meta and ended and ended["exitCode"] and own.get("restartCount"):
            # The kubelet may have forgotten the earlier run, which ended no later than this one began.
            crash = earlier or {**ended, "finishedAt": ended.get("startedAt")}
            crash = crash if crash["exitCode"] else None
        inits = {one["name"]: end for one in init_statuses if (end := one["state"].get("terminated"))}
        sidecars = {one["name"] for one in spec.get("initContainers", []) if one.get("restartPolicy") == "Always"}
        finished_inits = tuple(name for name in inits if name not in sidecars)
        broken_init = next((name for name in finished_inits if inits[name]["exitCode"]), None)
        ended = inits[broken_init] if broken_init else ended
        declared = [*spec.get("initContainers", []), *spec["containers"]]
        waited_for = waiting["name"] if waiting else container
        delete_due_at = time_of(meta.get("deletionTimestamp"))
        # Up to 1.12, this is Volcano's only mark on a pod that it evicts, and the kubelet soon overwrites it.
        unready = conditions_of(item, "False").get("Ready")
        eviction = unready if unready and unready.reason == "Evict" else None
        return cls(
            uid=meta["uid"],
            name=meta["name"],
            submission=labels.get(names.BATCH_JOB_LABEL if is_unlabelled else names.JOB_LABEL, ""),
            replica=f"{labels.get(names.ROLE_LABEL, names.UNLABELLED_ROLE)}-{_index(meta)}",
            container=container,
            image=next((one.get("image", "") for one in declared if one["name"] == waited_for), ""),
            node=spec.get("nodeName"),
            phase=status.get("phase", "Pending"),
            reason=status.get("reason", ""),
            message=status.get("message", ""),
            created_at=time_of(meta["creationTimestamp"]) or 0,
            scheduled_at=true["PodScheduled"].time if "PodScheduled" in true else None,
            unschedulable=unscheduled.message or unscheduled.reason if unscheduled else "",
            waiting=Condition(waiting.get("reason", ""), waiting.get("message", ""), 0) if waiting else None,
            started_at=started_at or None,
            has_met_peers=bool(ended or crash or own.get("started")),
            finished_inits=finished_inits,
            broken_init=broken_init,
            exit_code=ended and ended["exitCode"],
            exit=ended and _condition(ended, "finishedAt"),
            restarts=own.get("restartCount", 0),
            last_crash=crash and (crash["exitCode"], _condition(crash, "finishedAt")),
            is_down="running" not in main,
            disruption=true.get("DisruptionTarget") or eviction,
            delete_asked_at=delete_due_at and delete_due_at - meta.get("deletionGracePeriodSeconds", 0),
            delete_due_at=delete_due_at,
            other_failure=_first_failure(one for one in status.get("containerStatuses", []) if one is not own),
            is_replacement=any(meta.get("annotations", {}).get(key, "0") != "0" for key in names.FAILURE_ANNOTATIONS),
        )

    @property
    def role(self) -> str:
        return self.replica.rpartition("-")[0]

    @property
    def index(self) -> int:
        number = self.replica.rpartition("-")[2]
        return int(number) if number.isdecimal() else 0

    def as_crashed(self) -> Self:
        """The view that this pod would have if its last crash had been final."""
        if self.last_crash is None or self.exit_code == 0:
            return self
        return replace(self, exit_code=self.last_crash[0], exit=self.last_crash[1])

    @property
    def ended_in_last_crash(self) -> bool:
        return self.last_crash is not None and self.exit == self.last_crash[1]

    @property
    def has_output(self) -> bool:
        return bool(self.started_at or self.broken_init)

    @property
    def has_ended(self) -> bool:
        return self.gone or self.phase in ("Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class EventView:
    uid: str
    about: str
    """The uid of the object that the event is about."""
    about_name: str
    reason: str
    message: str
    time: float

    @classmethod
    def of(cls, item: dict[str, Any]) -> Self:
        meta = item["metadata"]
        return cls(
            uid=meta["uid"],
            about=item["involvedObject"].get("uid", ""),
            about_name=item["involvedObject"].get("name", ""),
            reason=item.get("reason", ""),
            message=item.get("message", "")[:1000],
            time=time_of(item.get("lastTimestamp") or meta["creationTimestamp"]) or 0,
        )
