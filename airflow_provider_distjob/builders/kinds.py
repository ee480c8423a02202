"""Which options each kind of job takes. A framework with no options of its own needs no entry here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_distjob.frameworks import definition_of
from airflow_provider_distjob.spec import framework_options
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.config import Framework, framework_named
from airflow_provider_distjob.spec.fields import normalize_key, suggestion
from airflow_provider_distjob.spec.options import TrainingOptions, conflicts, needs

_WHY_ONLY_ONE = {
    "scheduler": "every node is pointed at the first, so a second would wait for ever",
    "tunertracker": "every node is pointed at the first",
    **dict.fromkeys(["master", "chief", "launcher", "driver"], "a job has one master"),
}


@dataclass(frozen=True)
class JobKind:
    name: str
    options: type[Value] = TrainingOptions
    overrides: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each operator argument, the more specific options that it overrides, such as ``worker_cpu`` for ``cpu``."""
    needs: Mapping[str, str] = field(default_factory=dict)
    """For an option, the other option without which it has no effect."""

    def conflicts(self, valid: Mapping[str, Any], given: Collection[str]) -> list[str]:
        """Find conflicts between options. ``given`` also includes the options that are invalid or not yet rendered."""
        problems = conflicts(valid, given)
        role_names = definition_of(self.name).role_names if "roles" in valid else ()
        for name, role in valid.get("roles", {}).items():
            if role_names and name not in role_names:
                problems.append(f"roles: this {self.name} job has no role {name!r}; {suggestion(name, role_names)}")
            elif role.get("replicas", 1) > 1 and name in _WHY_ONLY_ONE:
                problems.append(f"{name} has {role['replicas']} replicas, but must have 1: {_WHY_ONLY_ONE[name]}.")
        # `roles` can also enable a role, so with it these needs are checked later, when the roles are built.
        needed = {name: other for name, other in self.needs.items() if "roles" not in given or other == "jar"}
        return problems + needs(given, needed)


_TF_SWITCHES = {"ps": "ps_count", "chief": "enable_chief", "evaluator": "enable_evaluator"}
_KINDS = [
    JobKind(
        "tensorflow",
        framework_options.TFOptions,
        overrides={
            "cpu": ("worker_cpu", "worker_cpu_limit"),
            "memory": ("worker_memory", "worker_memory_limit"),
            "image": ("worker_image",),
        },
        needs={
            name: switch
            for role, switch in _TF_SWITCHES.items()
            for name in framework_options.TFOptions.model_fields
            if name.startswith(f"{role}_") and name != switch
        },
    ),
    JobKind("mxnet", framework_options.MXOptions),
    JobKind("mpi", framework_options.MPIOptions),
    JobKind("horovod", framework_options.LaunchedOptions),
    JobKind("deepspeed", framework_options.LaunchedOptions),
    JobKind("et", framework_options.LaunchedOptions),
    JobKind(
        "spark",
        framework_options.SparkOptions,
        overrides={
            "worker_count": ("executor_replicas",),
            "cpu": ("executor_cpu_request",),
            "memory": ("executor_memory_request",),
            "command": ("jar", "main_class", "arguments"),
        },
        needs={"main_class": "jar", "arguments": "jar"},
    ),
    JobKind(
        "volcano",
        framework_options.VolcanoOptions,
        overrides={
            "worker_count": ("task_replicas",),
            "cpu": ("task_cpu",),
            "memory": ("task_memory",),
            "image": ("task_images",),
        },
    ),
    JobKind("scalein", framework_options.ScaleOptions),
    JobKind("scaleout", framework_options.ScaleOptions),
]
_BY_NAME = {kind.name: kind for kind in [*(JobKind(framework.value) for framework in Framework), *_KINDS]}
_ALIASES = {"tf": "tensorflow", "mx": "mxnet", "scaleinet": "scalein", "scaleoutet": "scaleout"}


def kind_named(name: Any, field: str = "kind") -> JobKind:
    """Look up a kind by any spelling, such as ``pytorch``, ``PyTorchJob`` or ``tfjob``."""
    key = normalize_key(name).removesuffix("job")
    return _BY_NAME.get(_ALIASES.get(key, key)) or _BY_NAME[framework_named(key, field)]
