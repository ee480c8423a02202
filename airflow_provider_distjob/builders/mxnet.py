"""MXNet jobs, with the fields of Polyaxon's ``V1MXJob``."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_provider_distjob.builders.base import Number, Text
from airflow_provider_distjob.builders.job import Job, make_job


@dataclass(frozen=True, kw_only=True)
class Replica:
    """One role of an :class:`MXJob`. Kubernetes objects may be dicts, or the models of its Python client.

    :param replicas: default 1.
    :param container: its image, command, args, env, resources and whatever else a container has.
    :param environment: the pod's labels, annotations, node selector, tolerations and the like.
    :param volumes: the pod's volumes.
    :param init: each is ``{"container": ...}``, which runs first.
    :param sidecars: containers that run beside the main one.
    :param connections: refused, since they name Polyaxon's own settings. Use ``secret_envs`` or ``volumes``.
    """

    replicas: Number | None = None
    container: Any = None
    environment: Mapping[str, Any] | None = None
    volumes: Sequence[Any] | None = None
    init: Sequence[Any] | None = None
    sidecars: Sequence[Any] | None = None
    connections: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class SchedulingPolicy:
    """Gang scheduling, by Volcano.

    :param min_available: how many pods must fit before any is placed. Default all.
    :param queue: the Volcano queue.
    :param priority_class: the name of a PriorityClass.
    :param min_resources: refused. The pods' own requests count.
    :param schedule_timeout_seconds: refused. Use the task's ``queue_timeout``.
    """

    min_available: Number | None = None
    queue: Text | None = None
    priority_class: Text | None = None
    min_resources: Any = None
    schedule_timeout_seconds: Number | None = None


@dataclass(frozen=True, kw_only=True)
class MXJob:
    """An MXNet job. Give it as a task's ``job``.

    :param mode: ``MXTrain`` (default), with a scheduler, servers and workers, or ``MXTune``, with a tuner and
        optionally a tracker and tuner servers. The workers or the tuner decide the job's outcome.
    :param clean_pod_policy: ``None``, ``Running`` (default) or ``All``.
    """

    scheduler: Replica | None = None
    server: Replica | None = None
    worker: Replica | None = None
    tuner: Replica | None = None
    tuner_tracker: Replica | None = None
    tuner_server: Replica | None = None
    mode: Text | None = None
    clean_pod_policy: Text | None = None
    scheduling_policy: SchedulingPolicy | None = None

    def build(self) -> Job:
        """Check every literal value, reporting all problems together, and return the job."""
        return make_job({"run": {"kind": "mxjob", **_plain(self)}}, "MXJob")


def _plain(value: Any) -> Any:
    if isinstance(value, (MXJob, Replica, SchedulingPolicy)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(names := getattr(type(value), "attribute_map", None), dict):
        value = {key: getattr(value, attribute) for attribute, key in names.items()}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else value
