"""Submits a job with azure-ai-ml. Only this imports it, and only when called: that takes seconds. It all blocks."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from azure.core.exceptions import AzureError, HttpResponseError

from airflow_provider_distjob.backends.api import TransientBackendError
from airflow_provider_distjob.backends.azureml import render
from airflow_provider_distjob.backends.azureml.client import AzureSession, explain, refusal
from airflow_provider_distjob.backends.azureml.connection import Cloud
from airflow_provider_distjob.backends.http import without_queries
from airflow_provider_distjob.exceptions import BackendError, DistJobError, InvalidJobError
from airflow_provider_distjob.spec.ref import digest

_CLOUD_VARIABLE = "AZUREML_CURRENT_CLOUD"
_ONE_AT_A_TIME = threading.Lock()


def load() -> Any:
    try:
        sdk = importlib.import_module("azure.ai.ml")
    except Exception as error:
        raise InvalidJobError(
            f"Azure ML jobs need azure-ai-ml 1.30 or later, which does not import ({type(error).__name__}: {error}). "
            "Install it on the workers: pip install 'airflow-provider-distjob[azure]'"
        ) from None
    # It warns of its own experimental classes, and logs errors and requests with their signed URLs.
    for name in ("azure.ai.ml", "azure.ai.ml._telemetry", "azure.core.pipeline.policies.http_logging_policy"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    logging.getLogger("azure.ai.ml._telemetry").propagate = False
    return sdk


def submit(access: AzureSession, request: render.AzureRequest, given_up: threading.Event) -> None:
    def unless_given_up(_: object) -> None:
        """A thread cannot be cancelled, and would go on to create the job of a task that has been stopped."""
        if given_up.is_set():
            raise BackendError("The submit was given up.")

    sdk, given, place = load(), request.documents[0], request.submission.ref.location
    with _own_cloud(), tempfile.TemporaryDirectory() as scratch:
        folder = _laid_out(request.upload, Path(scratch, "job"))
        try:
            client = sdk.MLClient(
                access.login,
                place["subscription_id"],
                place["resource_group"],
                place["workspace_name"],
                enable_telemetry=False,
                show_progress=False,
                connection_timeout=30,
                read_timeout=120,
                raw_request_hook=unless_given_up,
                **_cloud(access.connection.identity.cloud),
            )
            client.jobs.create_or_update(sdk.command(code=str(folder), **_in_its_classes(sdk, given)))
        except Exception as error:
            encoded = [
                value for name, value in given["environment_variables"].items() if name.startswith(render.ENCODED)
            ]
            raise _translated(error, access, encoded) from None


@contextlib.contextmanager
def _own_cloud() -> Iterator[None]:
    """The SDK keeps the last cloud in the environment, where a process started later would ask Azure what it is."""
    with _ONE_AT_A_TIME:
        before = os.environ.get(_CLOUD_VARIABLE)
        try:
            yield
        finally:
            os.environ.pop(_CLOUD_VARIABLE, None)
            os.environ.update({_CLOUD_VARIABLE: before} if before else {})


def _laid_out(files: Mapping[str, bytes | Path], folder: Path) -> Path:
    for name, content in files.items():
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, target)
        else:
            target.write_bytes(content)
    return folder


def _cloud(cloud: Cloud) -> dict[str, Any]:
    if cloud.name:
        return {"cloud": cloud.name}
    endpoints = {
        "resource_manager": f"{cloud.resource_manager}/",
        "active_directory": f"{cloud.active_directory}/",
        "aml_resource_id": cloud.aml_resource_id or cloud.resource_manager,
        "storage_endpoint": cloud.storage_endpoint or "invalid",
        **dict.fromkeys(["azure_portal", "registry_discovery_endpoint"], f"{cloud.resource_manager}/"),
    }
    # The SDK keeps the first endpoints that it is given for a name.
    return {"cloud": f"distjob-{digest(repr(cloud))}", "cloud_metadata": endpoints}


def _in_its_classes(sdk: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    entities, made = importlib.import_module("azure.ai.ml.entities"), dict(given)
    if isinstance(environment := given["environment"], dict):
        made["environment"] = entities.Environment(**environment)
    elif not environment.startswith("azureml://"):
        made["environment"] = environment.removeprefix("azureml:")
    made["inputs"] = {
        n: one if isinstance(one, str) else sdk.Input(**one) for n, one in given.get("inputs", {}).items()
    }
    made["outputs"] = {name: sdk.Output(**one) for name, one in given["outputs"].items()}
    if identity := given.get("identity"):
        usual = {"user": entities.UserIdentityConfiguration, "token": entities.AmlTokenConfiguration}
        client = None if identity == "managed" else identity
        made["identity"] = (
            usual[identity]() if identity in usual else entities.ManagedIdentityConfiguration(client_id=client)
        )
    return made


def _translated(error: Exception, access: AzureSession, hidden: list[str]) -> DistJobError:
    """The SDK wraps some errors in its own, which say nothing of whether to try again."""

    def clean(text: str) -> str:
        for value in filter(None, hidden):
            text = text.replace(value, "***")
        return without_queries(re.sub(r"\x1b\[\d*m", "", text)).strip()[:3000]

    cause: BaseException | None = error
    while cause:
        if isinstance(cause, DistJobError):
            return cause
        if isinstance(cause, HttpResponseError) and (status := cause.status_code):
            said = clean(_said(cause))
            if status == 401 and (token := access.login.held_token()):
                access.login.forget(token)
                return TransientBackendError(f"Azure no longer takes the token: {said}")
            if status in (400, 404) and not re.search("quota|Immutable", said, re.IGNORECASE):
                hint = " Check the names in azureml's environment and inputs." * (status == 404)
                return InvalidJobError(f"Azure ML refuses the job: {said}{hint}")
            return refusal(status, said, access.connection)
        if type(cause).__name__.startswith(("ServiceRe", "IncompleteRead")):
            return TransientBackendError(f"Azure did not answer: {clean(str(cause))}")
        cause = cause.__cause__ or cause.__context__
    is_the_jobs = not isinstance(error, (AzureError, OSError)) or "Validation" in type(error).__name__
    return (InvalidJobError if is_the_jobs else BackendError)(f"azure-ai-ml cannot submit the job: {clean(str(error))}")


def _said(error: HttpResponseError) -> str:
    try:
        return explain(error.response.json()["error"])  # type: ignore[union-attr]
    except Exception:
        return str(error.message)
