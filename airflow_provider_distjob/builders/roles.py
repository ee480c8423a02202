"""The roles that a job's options come to, for each framework. The role of the master comes first."""

from __future__ import annotations

import math
import posixpath
from typing import Any, NamedTuple, NoReturn

from airflow_provider_distjob.builders.elasticity import DEFAULT_MAX_WORKERS
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.commands import simple_commands
from airflow_provider_distjob.frameworks.mpi import STARTER, runs_a_launcher
from airflow_provider_distjob.frameworks.mxnet import SERVER_KEY
from airflow_provider_distjob.frameworks.pytorch import torchrun_flags
from airflow_provider_distjob.runtime.protocol.environment import RAY_CPUS
from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.framework_options import (
    TF_ROLES,
    LaunchedOptions,
    MPIOptions,
    MXOptions,
    SparkOptions,
    TFOptions,
    VolcanoOptions,
)
from airflow_provider_distjob.spec.job import Role
from airflow_provider_distjob.spec.options import AUTO, TrainingOptions

MX_ROLES = {"MXTrain": ("worker", "scheduler", "server"), "MXTune": ("tuner", "tunertracker", "tunerserver")}
NO_ARGUMENT = "<no argument>"
"""What a template in a role's command gives to leave its argument out."""
SSH_PORT = 2222
_SPARK_DAEMON_MEBIBYTES = 384


class Arrangement(NamedTuple):
    wiring: str
    roles: list[Role]


def pytorch(options: TrainingOptions, has_function: bool) -> Arrangement:
    roles = _present(
        _role(options, has_function, "master", replicas=0),
        _role(options, has_function, "worker"),
    )
    return Arrangement("pytorch", [_with_ranks(options, role, per_gpu=_runs_per_rank(options, role)) for role in roles])


def tensorflow(options: TFOptions, has_function: bool) -> Arrangement:
    counts = {"chief": options.enable_chief, "worker": options.worker_count, "ps": options.ps_count}
    counts["evaluator"] = options.enable_evaluator
    sequence = options.role_sequence

    def role(name: str) -> Role:
        own = {key: getattr(options, f"{name}_{key}", None) for key in ("cpu", "cpu_limit", "memory", "memory_limit")}
        return _role(
            options,
            has_function,
            name,
            replicas=int(counts[name]),
            stage=sequence.index(name) if name in sequence else len(sequence),
            image=options.ps_image if name == "ps" else options.worker_image,
            gpu_count=options.ps_gpu if name == "ps" else None,
            port=getattr(options, f"{name}_port", None),
            node_selectors=getattr(options, f"{name}_selectors") or None,
            **own,
        )

    roles = _present(*map(role, TF_ROLES))
    names = {role.name for role in roles}
    for absent in sorted({*TF_ROLES} - names):
        unused = options.given(*(name for name in TFOptions.model_fields if name.startswith(f"{absent}_")))
        if unused := [name for name in unused if name != "worker_count"] + ["role_sequence"] * (absent in sequence):
            _refuse(f"{', '.join(unused)} concerns the role {absent}, and the job has none. Add one, or remove that.")
    # A chief that coordinates parameter servers has workers that only serve it, and never exit.
    deciding = {"chief"} if {"chief", "ps"} <= names else {"chief", "worker"}
    roles = [role.model_copy(update={"decides": role.name in deciding}) for role in roles]
    return Arrangement("tensorflow", _runnable(options, [_with_ranks(options, role, per_gpu=False) for role in roles]))


def mxnet(options: MXOptions, has_function: bool) -> Arrangement:
    deciding, *serving = MX_ROLES[options.mode]
    if strangers := sorted(options.roles.keys() - {deciding, *serving}):
        _refuse(f"mode is {options.mode}, whose roles are {', '.join([deciding, *serving])}, not {strangers[0]}.")
    # Training cannot do without a scheduler and a server. Tuning can do without both of its helpers.
    count = int(options.mode == "MXTrain")
    roles = _present(
        _role(options, has_function, deciding),
        *(_role(options, False, name, replicas=count, decides=False, gpu_count=0) for name in serving),
    )
    keyed = [
        role.model_copy(update={"settings": {SERVER_KEY: key}})
        if (key := (role.pod_template.get("metadata") or {}).get("annotations", {}).get(SERVER_KEY))
        else role
        for role in roles
    ]
    return Arrangement("mxnet", _runnable(options, [_with_ranks(options, role, per_gpu=False) for role in keyed]))


def mpi(options: MPIOptions, has_function: bool) -> Arrangement:
    launcher, worker = _launched(options, has_function, "mpi")
    launcher = launcher.model_copy(update={"mounts_claims": options.enable_mount_pvc_on_launcher})
    worker = worker.model_copy(update={"gpu_topology": options.enable_gpu_topology})
    return Arrangement("mpi", [launcher, worker])


def horovod(options: LaunchedOptions, has_function: bool) -> Arrangement:
    return Arrangement("mpi", _launched(options, has_function, "mpi"))


def elastic_horovod(options: LaunchedOptions, has_function: bool) -> Arrangement:
    least, most = options.min_workers or 1, options.max_workers or DEFAULT_MAX_WORKERS
    return Arrangement("mpi", _launched(options, has_function, "elastic", minWorkers=least, maxWorkers=most))


def deepspeed(options: LaunchedOptions, has_function: bool) -> Arrangement:
    launcher, worker = _launched(options, has_function, "mpi", NCCL_ASYNC_ERROR_HANDLING=1)
    if launcher.settings[STARTER] == "own":
        return Arrangement("mpi", [launcher, worker])
    if options.ssh_port or "launcher" in options.roles:
        _refuse("ssh_port and the role launcher are for a command that runs deepspeed, and this runs on every rank.")
    # DeepSpeed reads the variables of torch.distributed, so its ranks need no launcher and no ssh.
    direct = {"command": launcher.command, "runs_function": has_function, "decides": True}
    return Arrangement("pytorch", [worker.model_copy(update={**direct, "launched_by": None, "port": None})])


def spark(options: SparkOptions, has_function: bool) -> Arrangement:
    if options.jar and options.command:
        _refuse("there is both a jar and a command. Give the application's arguments as arguments.")
    main_class = ["--class", options.main_class] if options.main_class else []
    command = ["spark-submit", *main_class, options.jar, *options.arguments] if options.jar else None

    def with_heap(role: Role, cores: int | None, heap: str | None) -> Role:
        try:
            heap = heap or fields.jvm_memory(role.memory or "1g")
        except ValueError as error:
            _refuse(f"memory is {role.memory!r}, but {error}.")
        mebibytes = int(heap[:-1]) * (1024 if heap[-1] == "g" else 1)
        # Spark's own rule for what a JVM takes beyond its heap, and room for the master or the worker beside it.
        total = mebibytes + max(384, mebibytes // 10) + _SPARK_DAEMON_MEBIBYTES
        settings = {"cores": str(cores or math.ceil(fields.parse_quantity(role.cpu or "1"))), "memory": heap}
        sized = {"cpu": str(cores or role.cpu or 1), "memory": f"{total}Mi", "settings": settings}
        return _with_ranks(options, role.model_copy(update=sized), per_gpu=False)

    driver = _role(options, has_function, "driver", replicas=1, command=command, gpu_count=0, port=7077)
    executor = _role(options, False, "executor", replicas=options.executor_replicas, decides=False)
    roles = [
        with_heap(driver, options.driver_cpu_request, options.driver_memory_request),
        with_heap(_serving(options, executor), options.executor_cpu_request, options.executor_memory_request),
    ]
    return Arrangement("spark", _runnable(options, roles, entry_point=False))


def volcano(options: VolcanoOptions, has_function: bool) -> Arrangement:
    own = {"replicas": options.task_replicas, "cpu": options.task_cpu, "memory": options.task_memory}
    images: list[str | None] = [*options.task_images] or [None]
    roles = [
        _role(options, has_function, f"{options.task_name}-{number}", image=image, port=options.task_port, **own)
        for number, image in enumerate(images)
    ]
    if strangers := sorted(options.roles.keys() - {role.name for role in roles}):
        _refuse(f"roles: there is no task {strangers[0]!r}; {fields.suggestion(strangers[0], [r.name for r in roles])}")
    if not options.command and not has_function and not any(role.image or role.command for role in roles):
        _refuse("there is nothing to run. Give task_images, a command or a python_callable.")
    return Arrangement("volcano", [_with_ranks(options, role, per_gpu=False) for role in roles if role.replicas])


def ray(options: TrainingOptions, has_function: bool) -> Arrangement:
    if options.worker_count != 1:
        _refuse(
            f"num_nodes is {options.worker_count}, but a Ray driver runs once, and starts its own workers. Remove it."
        )
    driver = _with_ranks(options, _role(options, has_function, "driver"), per_gpu=False)
    settings = {RAY_CPUS: str(math.ceil(fields.parse_quantity(driver.cpu)))} if driver.cpu else {}
    return Arrangement("ray", _runnable(options, [driver.model_copy(update={"settings": settings})], entry_point=False))


def _launched(options: LaunchedOptions, has_function: bool, starter: str, **envs: int) -> list[Role]:
    port = options.ssh_port or SSH_PORT
    arenas = {name: str(value) for name, value in {**envs, "targetport": port}.items()}
    launcher = _role(options, has_function, "launcher", replicas=1, gpu_count=0, envs=arenas)
    worker = _role(options, False, "worker", decides=False, launched_by="launcher", port=port, envs=arenas)
    starts_its_own = runs_a_launcher(launcher.argv(options.shell, "python"))
    where = options.command_runs_on or ("launcher" if starts_its_own else "ranks")
    launcher = launcher.model_copy(update={"settings": {STARTER: "own" if where == "launcher" else starter}})
    return _runnable(options, [launcher, _with_ranks(options, _serving(options, worker), True)], entry_point=False)


def _serving(options: TrainingOptions, role: Role) -> Role:
    """A role whose process is its framework's to choose. Another tool's way of keeping it up means the same."""
    own = options.roles.get(role.name, {})
    command = own.get("command", [])
    argv = ["sh", "-c", command] if isinstance(command, str) else [*command, *own.get("args", [])]
    if any(posixpath.basename(words[0]) not in ("sshd", "sleep", "tail") for words in simple_commands(argv)):
        _refuse(f"the role {role.name} has a command, but only runs what the other role starts on it. Remove that.")
    return role.model_copy(update={"command": None, "args": []})


def _role(options: TrainingOptions, has_function: bool, name: str, /, **particular: Any) -> Role:
    """From the job's options, then what its framework says of this role, then the role's own entry in ``roles``."""
    shared = ("command", "working_dir", "image", "cpu", "memory", "gpu_count", "node_selectors")
    values: dict[str, Any] = {
        "replicas": options.worker_count,
        "runs_function": has_function,
        **{key: getattr(options, key) for key in shared},
        **{key: value for key, value in particular.items() if value is not None},
    }
    own: dict[str, Any] = dict(options.roles.get(name, {}))
    for key in ("command", "args"):
        if isinstance(own.get(key), list):
            own[key] = [word for word in own[key] if word != NO_ARGUMENT]
    if name in options.roles:
        values["replicas"] = values["replicas"] or 1
    # Commands written for Arena count their ranks from these two.
    workers = options.roles.get("worker", {})
    arenas = {
        "workers": str(workers.get("replicas", options.worker_count)),
        "gpus": str(workers.get("gpu_count", options.gpu_count or 0)),
    }
    envs = {**arenas, **values.get("envs", {}), **options.envs, **own.get("envs", {})}
    role = Role(name=name, **{**values, **own, "envs": envs})
    if role.args and role.command:
        if isinstance(role.command, str):
            _refuse(f"the role {name} has args, and its command is text for the shell. Put them in the text.")
        role = role.model_copy(update={"command": [*role.command, *role.args], "args": []})
    for resource in ("cpu", "memory"):
        request, limit = getattr(role, resource), getattr(role, f"{resource}_limit")
        if request and limit and fields.parse_quantity(limit) < fields.parse_quantity(request):
            _refuse(
                f"the {resource} limit of the role {name} is {limit}, but must not be below its request, {request}."
            )
    return role


def _runs_per_rank(options: TrainingOptions, role: Role) -> bool:
    """A role's own command is a container's, as in Kubeflow, where it runs once unless it is torchrun."""
    _runnable(options, [role])
    is_own = options.roles.get(role.name, {}).keys() & {"command", "args"}
    return not is_own or torchrun_flags(role.argv(options.shell, "python")) is not None


def _with_ranks(options: TrainingOptions, role: Role, per_gpu: bool) -> Role:
    processes = options.processes_per_node
    if processes == AUTO:
        # The node's own share, never the cores of the machine that it lands on.
        processes = role.gpu_count or int(fields.parse_quantity(role.cpu or "1"))
    return role.model_copy(update={"processes": int(processes or (per_gpu and role.gpu_count) or 1)})


def _present(*roles: Role) -> list[Role]:
    return [role for role in roles if role.replicas] or _refuse("none of its roles has a replica.")


def _runnable(options: TrainingOptions, roles: list[Role], entry_point: bool = True) -> list[Role]:
    """A role that is described on its own may leave the command to its image."""
    if not any(role.decides for role in roles) or not all(role.replicas for role in roles):
        _refuse("it has no replica of a role that does the work.")
    for role in roles:
        has_own_image = entry_point and "image" in options.roles.get(role.name, {})
        if role.decides and not (role.command or role.runs_function or role.args or has_own_image):
            _refuse("there is nothing to run. Give a command, a python_callable, or a job with a command.")
        if role.args and not entry_point:
            _refuse(f"the role {role.name} has args and no command. Give the whole command.")
    return roles


def _refuse(problem: str) -> NoReturn:
    raise InvalidJobError(f"The job: {problem}")
