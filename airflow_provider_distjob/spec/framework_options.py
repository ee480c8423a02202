"""The options that only some kinds of job take. Each is described at the builder method that sets it."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from airflow_provider_distjob.frameworks.tensorflow import TensorFlow
from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.base import Value
from airflow_provider_distjob.spec.options import Arguments, Envs, Image, Labels, TrainingOptions

_MAX_TASKS = 100


def _tf_role(value: Any) -> str:
    by_initial = {role[0]: role for role in TensorFlow.role_names}
    return by_initial.get(str(value).strip().lower()) or fields.one_of(*TensorFlow.role_names)(value)


def _split(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) and "{" not in value else fields.as_list(value)


def _each_once(roles: list[str]) -> list[str]:
    if len(set(roles)) < len(roles):
        raise ValueError("must name each role once")
    return roles


def _tasks(images: list[str]) -> list[str]:
    if not 0 < len(images) <= _MAX_TASKS:
        raise ValueError(f"must have from 1 to {_MAX_TASKS} images")
    return images


class TFOptions(TrainingOptions):
    enable_chief: fields.Flag = False
    enable_evaluator: fields.Flag = False
    ps_count: fields.OptionalReplicaCount = 0
    role_sequence: Annotated[
        list[Annotated[str, BeforeValidator(_tf_role)]], BeforeValidator(_split), AfterValidator(_each_once)
    ] = []

    worker_image: Image | None = None
    worker_cpu: fields.Cpu | None = None
    worker_cpu_limit: fields.Cpu | None = None
    worker_memory: fields.Memory | None = None
    worker_memory_limit: fields.Memory | None = None
    worker_selectors: Labels = {}
    worker_port: fields.Port | None = None

    ps_image: Image | None = None
    ps_gpu: fields.Count = 0
    ps_cpu: fields.Cpu | None = None
    ps_cpu_limit: fields.Cpu | None = None
    ps_memory: fields.Memory | None = None
    ps_memory_limit: fields.Memory | None = None
    ps_selectors: Labels = {}
    ps_port: fields.Port | None = None

    chief_cpu: fields.Cpu | None = None
    chief_cpu_limit: fields.Cpu | None = None
    chief_memory: fields.Memory | None = None
    chief_memory_limit: fields.Memory | None = None
    chief_selectors: Labels = {}
    chief_port: fields.Port | None = None

    evaluator_cpu: fields.Cpu | None = None
    evaluator_cpu_limit: fields.Cpu | None = None
    evaluator_memory: fields.Memory | None = None
    evaluator_memory_limit: fields.Memory | None = None
    evaluator_selectors: Labels = {}


class LaunchedOptions(TrainingOptions):
    command_runs_on: Annotated[str, BeforeValidator(fields.one_of("launcher", "ranks"))] | None = None
    ssh_port: fields.Port | None = None


class MPIOptions(LaunchedOptions):
    enable_gpu_topology: fields.Flag = False
    enable_mount_pvc_on_launcher: fields.Flag = False


class MXOptions(TrainingOptions):
    mode: Annotated[str, BeforeValidator(fields.one_of("MXTrain", "MXTune"))] = "MXTrain"


class SparkOptions(TrainingOptions):
    jar: fields.NonEmptyText | None = None
    main_class: fields.NonEmptyText | None = None
    arguments: Arguments = []
    executor_replicas: fields.ReplicaCount | None = None
    driver_cpu_request: fields.PositiveCount | None = None
    driver_memory_request: fields.JvmMemory | None = None
    executor_cpu_request: fields.PositiveCount | None = None
    executor_memory_request: fields.JvmMemory | None = None


class VolcanoOptions(TrainingOptions):
    task_images: Annotated[list[Image], BeforeValidator(fields.as_list), AfterValidator(_tasks)] = []
    # Together with the job's name and two numbers, this keeps a host name under 64 characters.
    task_name: Annotated[
        str,
        BeforeValidator(
            fields.matching("[a-z]([a-z0-9-]{0,8}[a-z0-9])?", "must be at most 10 lower-case letters, digits and -")
        ),
    ] = "task"
    task_replicas: fields.ReplicaCount | None = None
    task_cpu: fields.Cpu | None = None
    task_memory: fields.Memory | None = None
    task_port: fields.Port = 2222


class ScaleOptions(Value):
    name: fields.NonEmptyText | None = None
    count: fields.ReplicaCount = 1
    timeout: fields.Seconds = 60
    retry: fields.Count = 0
    script: fields.NonEmptyText | None = None
    envs: Envs = {}
