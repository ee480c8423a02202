"""The little that is kept of each Job, pod and event. Times are seconds since the epoch."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, NamedTuple

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.spec.base import Stored
from airflow_provider_distjob.spec.ref import JobRef
from airflow_provider_distjob.spec.status import JobState


class JobRecord(Stored):
    """What a Job's annotation says, so that any process can make sense of it."""

    described_as: ClassVar[str] = "Kubernetes job"

    ref: JobRef
    decides: bool = True
    first_rank: int = 0
    ranks_each: int = 0
    deadline_name: str | None = None
    """The limit that `activeDeadlineSeconds` stands for."""
    clean_pod_policy: str = "Running"
    keeps_ttl: bool = False


class Stop(Stored):
    """Why a job was told to stop."""

    described_as: ClassVar[str] = "Kubernetes job"

    ending: JobState
    reason: str = ""
    limit: str | None = None


class Condition(NamedTuple):
    reason: str
    message: str
    time: float


def _time(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def _conditions(item: dict[str, Any], status: str) -> dict[str, Condition]:
    return {
        one["type"]: Condition(one.get("reason", ""), one.get("message", ""), _time(one.get("lastTransitionTime")) or 0)
        for one in item.get("status", {}).get("conditions") or []
        if one["status"] == status
    }


@dataclass(frozen=True, slots=True)
class JobView:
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

    @classmethod
    def of(cls, item: dict[str, Any]) -> JobView:
        meta = item["metadata"]
        labels, annotations = meta.get("labels", {}), meta.get("annotations", {})
        return cls(
            uid=meta["uid"],
            name=meta["name"],
            submission=labels.get(names.JOB_LABEL, ""),
            role=labels.get(names.ROLE_LABEL, ""),
            replicas=item["spec"].get("completions", 0),
            record_text=annotations.get(names.RECORD_ANNOTATION, "{}"),
            stop_text=annotations.get(names.STOP_ANNOTATION),
            queue=labels.get(names.KUEUE_LABEL),
            suspended=item["spec"].get("suspend", False),
            deleting="deletionTimestamp" in meta,
            created_at=_time(meta["creationTimestamp"]) or 0,
            resumed_at=resumed.time if (resumed := _conditions(item, "False").get("Suspended")) else None,
            conditions=_conditions(item, "True"),
            completed=item.get("status", {}).get("completedIndexes", ""),
        )

    @property
    def record(self) -> JobRecord:
        return JobRecord.from_dict(json.loads(self.record_text))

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
    image: str
    """That of the container which is waiting, if one is."""
    node: str | None
    phase: str
    reason: str
    message: str
    created_at: float
    scheduled_at: float | None
    unschedulable: str
    waiting: Condition | None
    started_at: float | None
    gathered: bool
    """Whether it has got past waiting for its peers."""
    finished_inits: tuple[str, ...]
    broken_init: str | None
    """The init container that failed. ``exit_code`` and ``exit`` are then its own."""
    exit_code: int | None
    exit: Condition | None
    """Why and when the job's container ended."""
    disruption: Condition | None
    delete_asked_at: float | None
    delete_due_at: float | None
    gone: bool = False

    @classmethod
    def of(cls, item: dict[str, Any]) -> PodView:
        meta, spec, status = item["metadata"], item["spec"], item.get("status", {})
        labels, true = meta.get("labels", {}), _conditions(item, "True")
        containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
        main: dict[str, Any] = next((one["state"] for one in containers if one["name"] == names.CONTAINER), {})
        waits = [{**wait, "name": one["name"]} for one in containers if (wait := one["state"].get("waiting"))]
        waiting = next((wait for wait in waits if wait.get("message")), waits[0] if waits else None)
        ended, unscheduled = main.get("terminated"), _conditions(item, "False").get("PodScheduled")
        # The kubelet also reports a container that never started as terminated, with no times.
        started_at = _time((main.get("running") or ended or {}).get("startedAt"))
        inits = {
            one["name"]: end
            for one in status.get("initContainerStatuses", [])
            if (end := one["state"].get("terminated"))
        }
        sidecars = {one["name"] for one in spec.get("initContainers", []) if one.get("restartPolicy") == "Always"}
        finished_inits = tuple(name for name in inits if name not in sidecars)
        broken_init = next((name for name in finished_inits if inits[name]["exitCode"]), None)
        ended = inits[broken_init] if broken_init else ended
        declared = [*spec.get("initContainers", []), *spec["containers"]]
        waited_for = waiting["name"] if waiting else names.CONTAINER
        delete_due_at = _time(meta.get("deletionTimestamp"))
        return cls(
            uid=meta["uid"],
            name=meta["name"],
            submission=labels.get(names.JOB_LABEL, ""),
            replica=f"{labels.get(names.ROLE_LABEL)}-{meta.get('annotations', {}).get(names.INDEX_ANNOTATION)}",
            image=next((one.get("image", "") for one in declared if one["name"] == waited_for), ""),
            node=spec.get("nodeName"),
            phase=status.get("phase", "Pending"),
            reason=status.get("reason", ""),
            message=status.get("message", ""),
            created_at=_time(meta["creationTimestamp"]) or 0,
            scheduled_at=true["PodScheduled"].time if "PodScheduled" in true else None,
            unschedulable=unscheduled.message or unscheduled.reason if unscheduled else "",
            waiting=Condition(waiting.get("reason", ""), waiting.get("message", ""), 0) if waiting else None,
            started_at=started_at or None,
            gathered=bool(ended) or any(one["name"] == names.CONTAINER and one.get("started") for one in containers),
            finished_inits=finished_inits,
            broken_init=broken_init,
            exit_code=ended and ended["exitCode"],
            exit=ended
            and Condition(ended.get("reason", ""), ended.get("message", ""), _time(ended.get("finishedAt")) or 0),
            disruption=true.get("DisruptionTarget"),
            delete_asked_at=delete_due_at and delete_due_at - meta.get("deletionGracePeriodSeconds", 0),
            delete_due_at=delete_due_at,
        )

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
    """The uid of the object that it concerns."""
    reason: str
    message: str
    time: float

    @classmethod
    def of(cls, item: dict[str, Any]) -> EventView:
        meta = item["metadata"]
        return cls(
            uid=meta["uid"],
            about=item["involvedObject"].get("uid", ""),
            reason=item.get("reason", ""),
            message=item.get("message", "")[:1000],
            time=_time(item.get("lastTimestamp") or meta["creationTimestamp"]) or 0,
        )
