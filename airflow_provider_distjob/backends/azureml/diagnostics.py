"""What ``airflow distjob doctor`` says about an Azure ML connection."""

import asyncio
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from packaging.version import Version

from airflow_provider_distjob.backends.api import Finding
from airflow_provider_distjob.backends.azureml import sdk
from airflow_provider_distjob.backends.azureml.client import COMPUTE_ROLE, JOB_ROLE, Json, Workspace
from airflow_provider_distjob.backends.azureml.cluster import ComputeCluster
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError

_WORKSPACES = "Microsoft.MachineLearningServices/workspaces"
_RUN_COMMAND_JOBS = ("AmlCompute", "ComputeInstance", "Kubernetes", "VirtualMachine")


class _Use(NamedTuple):
    name: str
    actions: Sequence[str]
    result_without: Literal["note", "failed"]
    consequence: str
    role: str = JOB_ROLE


_USES = [
    _Use(
        "submit jobs",
        ["jobs/write", "codes/versions/write", "environments/versions/write"],
        "failed",
        "jobs will be refused",
    ),
    _Use("follow jobs", ["jobs/read", "experiments/runs/read"], "failed", "a task cannot see its job's state or logs"),
    _Use("cancel jobs", ["jobs/cancel/action"], "failed", "a job will go on running after its task has ended"),
    _Use(
        "upload local data",
        ["datastores/read", "datastores/listSecrets/action"],
        "note",
        "a job file's local inputs and build context may not upload",
    ),
    _Use("scale clusters", ["computes/write"], "note", "ElasticScaleOperator cannot scale a cluster", COMPUTE_ROLE),
]


async def diagnose(workspace: Workspace) -> list[Finding]:
    findings = [(await asyncio.to_thread(_sdk))._replace(only_to_submit=True)]
    for name, check in {"permissions": _permissions, "computes": _computes}.items():
        try:
            findings += await check(workspace)
        except BackendError as error:
            findings.append(Finding(name, "note", f"They cannot be listed. {error}"))
    return findings


def _sdk() -> Finding:
    try:
        sdk.load()
    except InvalidJobError as error:
        return Finding("azure-ai-ml", "failed", f"Jobs can be followed from here, but not submitted. {error}")
    version = importlib.metadata.version("azure-ai-ml")
    if Version(version) < Version(sdk.OLDEST_VERSION):
        return Finding("azure-ai-ml", "failed", f"Version {version} is too old. Install {sdk.OLDEST_VERSION} or later.")
    return Finding("azure-ai-ml", "ok", f"Version {version}.")


async def _permissions(workspace: Workspace) -> list[Finding]:
    roles, findings = [role async for role in workspace.permissions()], []
    for use in _USES:
        if lacking := [one for one in use.actions if not any(_allows(role, f"{_WORKSPACES}/{one}") for role in roles)]:
            detail = f"The login lacks {', '.join(lacking)}, so {use.consequence}. Give it the role {use.role}."
            findings.append(Finding(use.name, use.result_without, detail))
        else:
            findings.append(Finding(use.name, "ok", "The login's roles allow it."))
    return findings


def _allows(role: Json, action: str) -> bool:
    def matches(pattern: str) -> bool:
        # A * between slashes may also stand for nothing: computes/*/write covers computes/write.
        expression = re.escape(pattern).replace(r"/\*/", "(/.*)?/").replace(r"\*", ".*")
        return bool(re.fullmatch(expression, action, re.IGNORECASE))

    return any(map(matches, role.get("actions") or [])) and not any(map(matches, role.get("notActions") or []))


async def _computes(workspace: Workspace) -> list[Finding]:
    findings = [_compute(record) async for record in workspace.computes()]
    return findings or [Finding("computes", "note", "The workspace has none, so only serverless jobs will run.")]


def _compute(record: Json) -> Finding:
    check, properties = f"compute {record['name']}", record.get("properties") or {}
    kind, cluster = properties.get("computeType"), ComputeCluster.of(record)
    if kind not in _RUN_COMMAND_JOBS:
        return Finding(check, "note", f"It is of the type {kind}, which runs no command jobs.")
    if properties.get("provisioningState") == "Failed":
        return Finding(check, "note", "Azure failed to provision it, so jobs will not start there.")
    if not cluster:
        return Finding(check, "note", f'It is of the type {kind}: it cannot be scaled or size num_nodes="auto".')
    size = properties["properties"].get("vmSize")
    if cluster.errors or not cluster.max_nodes:
        return Finding(check, "note", f"Jobs may not get its {size} nodes: {cluster}")
    return Finding(check, "ok", f"Its nodes are {size}, and {cluster}.")
