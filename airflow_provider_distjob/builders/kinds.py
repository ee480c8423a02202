"""The kinds of job: each one's options, and the roles that they come to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_distjob.builders import roles
from airflow_provider_distjob.spec import framework_options as own
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import framework_named
from airflow_provider_distjob.spec.fields import normalize_key, suggestion
from airflow_provider_distjob.spec.options import TrainingOptions, conflicts, needs

_AT_MOST_ONE = {
    "scheduler": "every node is pointed at the first, so a second would wait for ever",
    "tunertracker": "every node is pointed at the first",
    **dict.fromkeys(["master", "chief", "launcher", "driver"], "a job has one master"),
}


@dataclass(frozen=True)
class JobKind:
    name: str
    options: type[Value]
    arrange: Callable[[Any, bool], roles.Arrangement] | None = None
    """Takes the options, and whether there is a function to run. None for what is no job."""
    role_names: Sequence[str] = ()
    """Empty where the options name the roles."""
    narrower: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a shortcut, the options that say the same of the workers alone."""
    needs: Mapping[str, str] = field(default_factory=dict)

    def conflicts(self, valid: Mapping[str, Any], given: Collection[str]) -> list[str]:
        """Problems between options. ``given`` also names those that are invalid, or not known yet."""
        problems = conflicts(valid, given)
        for name, role in valid.get("roles", {}).items():
            if self.role_names and name not in self.role_names:
                problems.append(f"roles: a {self.name} job has no role {name!r}; {suggestion(name, self.role_names)}")
            elif role.get("replicas", 1) > 1 and name in _AT_MOST_ONE:
                problems.append(f"{name} has {role['replicas']} replicas, but must have 1: {_AT_MOST_ONE[name]}.")
        # A role may also come from `roles`, and is then checked when the roles are arranged.
        needed = {name: other for name, other in self.needs.items() if "roles" not in given or other == "jar"}
        return problems + needs(given, needed)


_TF_SWITCHES = {"ps": "ps_count", "chief": "enable_chief", "evaluator": "enable_evaluator"}
_LAUNCHED = ("launcher", "worker")
_KINDS = [
    JobKind("pytorch", TrainingOptions, roles.pytorch, ("master", "worker")),
    JobKind(
        "tensorflow",
        own.TFOptions,
        roles.tensorflow,
        own.TF_ROLES,
        narrower={
            "cpu": ("worker_cpu", "worker_cpu_limit"),
            "memory": ("worker_memory", "worker_memory_limit"),
            "image": ("worker_image",),
        },
        needs={
            name: switch
            for role, switch in _TF_SWITCHES.items()
            for name in own.TFOptions.model_fields
            if name.startswith(f"{role}_") and name != switch
        },
    ),
    JobKind("mxnet", own.MXOptions, roles.mxnet, (*roles.MX_ROLES["MXTrain"], *roles.MX_ROLES["MXTune"])),
    JobKind("mpi", own.MPIOptions, roles.mpi, _LAUNCHED),
    JobKind("horovod", own.LaunchedOptions, roles.horovod, _LAUNCHED),
    JobKind("deepspeed", own.LaunchedOptions, roles.deepspeed, _LAUNCHED),
    JobKind("et", own.LaunchedOptions, roles.elastic_horovod, _LAUNCHED),
    JobKind(
        "spark",
        own.SparkOptions,
        roles.spark,
        ("driver", "executor"),
        narrower={
            "worker_count": ("executor_replicas",),
            "cpu": ("executor_cpu_request",),
            "memory": ("executor_memory_request",),
            "command": ("jar", "main_class", "arguments"),
        },
        needs={"main_class": "jar", "arguments": "jar"},
    ),
    JobKind(
        "volcano",
        own.VolcanoOptions,
        roles.volcano,
        narrower={
            "worker_count": ("task_replicas",),
            "cpu": ("task_cpu",),
            "memory": ("task_memory",),
            "image": ("task_images",),
        },
    ),
    JobKind("ray", TrainingOptions, roles.ray, ("driver",)),
    JobKind("scalein", own.ScaleOptions),
    JobKind("scaleout", own.ScaleOptions),
]
_BY_NAME = {kind.name: kind for kind in _KINDS}
_OTHER_NAMES = {"tf": "tensorflow", "mx": "mxnet", "scaleinet": "scalein", "scaleoutet": "scaleout"}


def kind_named(name: Any, field: str = "kind") -> JobKind:
    """Takes ``pytorch``, ``PyTorchJob``, ``tfjob`` and the like."""
    word = normalize_key(name).removesuffix("job")
    return _BY_NAME.get(_OTHER_NAMES.get(word, word)) or _BY_NAME[framework_named(word, field)]
