"""Airflow masks an extra by its name alone, whatever the connection's form says about it."""

import json

import pytest
from airflow.api_fastapi.core_api.datamodels.connections import ConnectionResponse

from airflow_provider_distjob.provider_info import get_provider_info

# A new field must either be listed here, or have a name that Airflow masks.
NOT_SECRET = {
    "distjob_local": {"root", "python"},
    "distjob_ray": {"verify"},
    "distjob_azureml": {"subscription_id", "resource_group", "workspace_name", "compute", "tenant_id", "auth", "cloud"},
}


@pytest.mark.parametrize("kind", get_provider_info()["connection-types"], ids=lambda kind: kind["connection-type"])
def test_airflow_masks_exactly_the_fields_that_hold_secrets(kind):
    fields = kind["conn-fields"]
    shown = json.loads(ConnectionResponse.redact_extra(json.dumps(dict.fromkeys(fields, "a planted value"))))
    masked = {name for name, value in shown.items() if value == "***"}
    assert masked == fields.keys() - NOT_SECRET.get(kind["connection-type"], set())
    assert masked == {name for name, field in fields.items() if field["schema"].get("format") == "password"}
