"""Checks that a cluster has the CRD that a job needs, and that the connection has the RBAC permissions."""

from __future__ import annotations

import asyncio

from airflow_provider_distjob.backends.api import Finding
from airflow_provider_distjob.backends.kubernetes.client.api import (
    POD_GROUPS,
    POD_LOGS,
    PODS,
    SECRETS,
    SERVICES,
    KubernetesClient,
    RefusedError,
    Resource,
)
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, CustomResourceKind, ResourceKind
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError

_PERMISSIONS = {PODS: ("list", "watch", "delete"), POD_LOGS: ("get",), SECRETS: ("create",)}


async def check_installed(api: KubernetesClient, kind: ResourceKind) -> None:
    if not isinstance(kind, CustomResourceKind):
        return
    try:
        served = (await api.request("get", f"/apis/{kind.resource.api_version}", "the API's resources"))["resources"]
    except RefusedError as error:
        if error.status != 404:
            raise
        served = []
    if not any(resource["name"] == kind.resource.name for resource in served):
        raise InvalidJobError(
            f"This cluster has no CRD for {kind.name} ({kind.resource}, {kind.resource.version}). Install "
            f"{kind.controller}; or describe the job with a builder and kubernetes_kind='Job', which needs none."
        )


async def diagnose(api: KubernetesClient, namespace: str, kind: ResourceKind) -> Finding:
    try:
        await check_installed(api, kind)
        await check_permissions(api, namespace, kind)
    except (InvalidJobError, BackendError) as error:
        return Finding(kind.name, "note", str(error))
    return Finding(kind.name, "ok", "Its CRD is installed, and the connection may use it.")


async def check_permissions(
    api: KubernetesClient, namespace: str, kind: ResourceKind = PLAIN, *, volcano: bool = False, elastic: bool = False
) -> None:
    """Check before submitting, because a job that can be started but not watched or stopped would be an orphan."""

    async def lacks(verb: str, resource: Resource) -> str | None:
        name, _, subresource = resource.name.partition("/")
        wanted = {
            "namespace": namespace,
            "verb": verb,
            "group": resource.group,
            "resource": name,
            "subresource": subresource,
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        try:
            review = await api.request("create", path, "an access review", {"spec": {"resourceAttributes": wanted}})
        except RefusedError as error:
            if error.status == 401:
                raise
            return None
        return None if review["status"]["allowed"] else f"{verb} {resource}"

    needed = {kind.resource: ("create", "list", "watch", "patch", "delete"), **_PERMISSIONS}
    if kind is PLAIN:
        needed.update(dict.fromkeys([SERVICES, POD_GROUPS] if volcano else [SERVICES], ("create",)))
    if elastic:
        needed[PODS] = (*needed[PODS], "patch")
    answers = await asyncio.gather(
        *(lacks(verb, resource) for resource, verbs in needed.items() for verb in verbs), return_exceptions=True
    )
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    if missing := [answer for answer in answers if isinstance(answer, str)]:
        raise BackendError(
            f"In the namespace {namespace}, the connection may not {', '.join(missing)}. "
            "Add that to its Role, or check the namespace's name."
        )
