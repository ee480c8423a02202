"""Which options each kind of job takes. A framework with no options of its own needs no entry here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.spec import framework_options as own
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import Framework, framework_named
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
    options: type[Value] = TrainingOptions
    narrower: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a shortcut, the options that say the same of the workers alone."""
    needs: Mapping[str, str] = field(default_factory=dict)

    def conflicts(self, valid: Mapping[str, Any], given: Collection[str]) -> list[str]:
        """Problems between options. ``given`` also names those that are invalid, or not known yet."""
        problems = conflicts(valid, given)
        role_names = definition_of(self.name).role_names if "roles" in valid else ()
        for name, role in valid.get("roles", {}).items():
            if role_names and name not in role_names:
                problems.append(f"roles: a {self.name} job has no role {name!r}; {suggestion(name, role_names)}")
            elif role.get("replicas", 1) > 1 and name in _AT_MOST_ONE:
                problems.append(f"{name} has {role['replicas']} replicas, but must have 1: {_AT_MOST_ONE[name]}.")
        # A role may also come from `roles`, and is then checked when the roles are arranged.
        needed = {name: other for name, other in self.needs.items() if "roles" not in given or other == "jar"}
        return problems + needs(given, needed)


_TF_SWITCHES = {"ps": "ps_count", "chief": "enable_chief", "evaluator": "enable_evaluator"}
_KINDS = [
    JobKind(
        "tensorflow",
        own.TFOptions,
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
    JobKind("mxnet", own.MXOptions),
    JobKind("mpi", own.MPIOptions),
    JobKind("horovod", own.LaunchedOptions),
    JobKind("deepspeed", own.LaunchedOptions),
    JobKind("et", own.LaunchedOptions),
    JobKind(
        "spark",
        own.SparkOptions,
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
        narrower={
            "worker_count": ("task_replicas",),
            "cpu": ("task_cpu",),
            "memory": ("task_memory",),
            "image": ("task_images",),
        },
    ),
    JobKind("scalein", own.ScaleOptions),
    JobKind("scaleout", own.ScaleOptions),
]
_BY_NAME = {kind.name: kind for kind in [*(JobKind(one.value) for one in Framework), *_KINDS]}
_OTHER_NAMES = {"tf": "tensorflow", "mx": "mxnet", "scaleinet": "scalein", "scaleoutet": "scaleout"}


def kind_named(name: Any, field: str = "kind") -> JobKind:
    """Takes ``pytorch``, ``PyTorchJob``, ``tfjob`` and the like."""
    word = normalize_key(name).removesuffix("job")
    return _BY_NAME.get(_OTHER_NAMES.get(word, word)) or _BY_NAME[framework_named(word, field)]
