"""Checks that a cluster has the CRD that a job needs, and that the connection has the RBAC permissions."""

import asyncio

from airflow_provider_distjob.backends.api import Finding
from airflow_provider_distjob.backends.kubernetes.client import rest
from airflow_provider_distjob.backends.kubernetes.kinds import PLAIN, CustomResourceKind, ResourceKind
from airflow_provider_distjob.exceptions import BackendError, InvalidJobError

_PERMISSIONS = {rest.PODS: ("list", "watch", "delete"), rest.POD_LOGS: ("get",), rest.SECRETS: ("create",)}


async def check_installed(client: rest.KubernetesClient, kind: ResourceKind) -> None:
    if not isinstance(kind, CustomResourceKind):
        return
    try:
        served = (await client.request("get", f"/apis/{kind.resource.api_version}", "the API's resources"))["resources"]
    except rest.RefusedError as error:
        if error.status != 404:
            raise
        served = []
    if not any(resource["name"] == kind.resource.name for resource in served):
        raise InvalidJobError(
            f"This cluster has no CRD for {kind.name} ({kind.resource}, {kind.resource.version}). Install "
            f"{kind.controller}; or describe the job with a builder and kubernetes_kind='Job', which needs none."
        )


async def diagnose(client: rest.KubernetesClient, namespace: str, kind: ResourceKind) -> Finding:
    try:
        await check_installed(client, kind)
        await check_permissions(client, namespace, kind)
    except (InvalidJobError, BackendError) as error:
        return Finding(kind.name, "note", str(error))
    return Finding(kind.name, "ok", "Its CRD is installed, and the connection may use it.")


async def check_permissions(
    client: rest.KubernetesClient,
    namespace: str,
    kind: ResourceKind = PLAIN,
    *,
    volcano: bool = False,
    elastic: bool = False,
) -> None:
    """Check before submitting, because a job that can be started but not watched or stopped would be an orphan."""

    async def lacks(verb: str, resource: rest.Resource) -> str | None:
        name, _, subresource = resource.name.partition("/")
        target = {"group": resource.group, "resource": name, "subresource": subresource}
        wanted = {"namespace": namespace, "verb": verb, **target}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        try:
            review = await client.request("create", path, "an access review", {"spec": {"resourceAttributes": wanted}})
        except rest.RefusedError as error:
            if error.status == 401:
                raise
            return None
        return None if review["status"]["allowed"] else f"{verb} {resource}"

    needed = {kind.resource: ("create", "list", "watch", "patch", "delete"), **_PERMISSIONS}
    if kind is PLAIN:
        needed.update(dict.fromkeys([rest.SERVICES, rest.POD_GROUPS] if volcano else [rest.SERVICES], ("create",)))
    if elastic:
        needed[rest.PODS] = (*needed[rest.PODS], "patch")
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
