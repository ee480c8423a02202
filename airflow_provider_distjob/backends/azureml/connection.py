"""Reads and validates a connection of type ``distjob_azureml`` or ``azure``."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_distjob.spec import fields
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.options import TrainingOptions

AUTHS = ("service_principal", "workload_identity", "managed_identity", "default")
_PLACE = ("subscription_id", "resource_group", "workspace_name")
_OTHER_SPELLINGS = {
    "resourcegroupname": "resourcegroup",
    "workspace": "workspacename",
    "cloudenvironment": "cloud",
    "workloadidentitytenantid": "federatedtenant",
    "managedidentityclientid": "identity",
}


class Cloud(NamedTuple):
    resource_manager: str
    active_directory: str
    aml_resource_id: str = ""
    storage_endpoint: str = ""
    name: str = ""
    """The SDK's name for the cloud. Empty for a cloud that is given by its endpoints."""


_CLOUDS = [
    Cloud("https://management.azure.com", "https://login.microsoftonline.com", name="AzureCloud"),
    Cloud("https://management.usgovcloudapi.net", "https://login.microsoftonline.us", name="AzureUSGovernment"),
    Cloud("https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn", name="AzureChinaCloud"),
]


@dataclass(frozen=True)
class Identity:
    cloud: Cloud
    auth: str
    tenant_id: str = ""
    client_id: str = ""
    secret: str = field(default="", repr=False)


class Connection(NamedTuple):
    conn_id: str | None
    identity: Identity
    place: dict[str, str]
    """The subscription, resource group and workspace."""
    compute: str | None


def read_connection(conn_id: str | None, given: Mapping[str, Any]) -> Connection:
    settings = {}
    for key, value in given.items():
        normalized = fields.normalize_key(re.sub(r"^extra__\w+?__", "", key))
        if value not in (None, ""):
            settings[_OTHER_SPELLINGS.get(normalized, normalized)] = value
    place = {name: str(settings.get(fields.normalize_key(name), "")).strip() for name in _PLACE}
    problems = [
        f"{name} is {value!r}, but must be just its name or id." if value else f"{name} is missing. Add it as an extra."
        for name, value in place.items()
        if not re.fullmatch(r"[\w.()-]*[\w()-]", value)
    ]
    valid, wrong = check_options(TrainingOptions, {"azureml": {"compute": settings.get("compute")}}, rendered=True)
    problems += [problem.replace("azureml['compute']", "compute") for problem in wrong]
    identity = _identity(settings, _cloud(settings.get("cloud", "AzureCloud"), problems), problems)
    refuse(f"The connection {conn_id}", problems)
    return Connection(conn_id, identity, place, valid["azureml"].get("compute"))


def _cloud(given: Any, problems: list[str]) -> Cloud:
    for cloud in _CLOUDS:
        if fields.normalize_key(given).replace("public", "") == cloud.name.lower():
            return cloud
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        endpoints = json.loads(given) if isinstance(given, str) else given
        cloud = Cloud(**{key: str(value).rstrip("/") for key, value in endpoints.items()})
        if cloud.resource_manager.startswith("https://") and cloud.active_directory.startswith("https://"):
            return cloud._replace(name="")
    problems.append(
        f"cloud is {given!r}, but must be {', '.join(cloud.name for cloud in _CLOUDS)}, or an object with the "
        "https addresses resource_manager and active_directory."
    )
    return _CLOUDS[0]


def _identity(settings: Mapping[str, Any], cloud: Cloud, problems: list[str]) -> Identity:
    tenant = str(settings.get("tenantid") or settings.get("federatedtenant") or "").strip()
    client = str(settings.get("login") or settings.get("identity") or settings.get("clientid") or "").strip()
    secret = str(settings.get("password", ""))
    auth = {fields.normalize_key(one): one for one in AUTHS}.get(fields.normalize_key(settings.get("auth", "")), "")
    if "auth" in settings and not auth:
        problems.append(f"auth is {settings['auth']!r}, but must be one of {', '.join(AUTHS)}.")
        return Identity(cloud, auth)
    if not auth and (secret or "login" in settings):
        auth = "service_principal"
    elif not auth and "identity" in settings:
        # Airflow's Azure connection fills both fields for either kind of identity, so the environment decides.
        is_federated = "federatedtenant" in settings and "AZURE_FEDERATED_TOKEN_FILE" in os.environ
        auth = "workload_identity" if is_federated else "managed_identity"

    parts = {"login (the client id)": client, "password (the client secret)": secret, "tenant_id": tenant}
    if not auth:
        problems.append(
            "it has no login. Give a service principal (login, password and tenant_id), "
            f"or set auth to one of {', '.join(AUTHS[1:])}."
        )
    elif auth == "service_principal" and (missing := [name for name, value in parts.items() if not value]):
        problems.append(f"its service principal lacks {' and '.join(missing)}. Add that, or set auth to another way.")
    elif auth != "service_principal" and secret:
        problems.append(f"auth is {auth}, which uses no password. Remove one of the two.")
    return Identity(cloud, auth, tenant, client, secret)
