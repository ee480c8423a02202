"""What Airflow reads to register the provider. Every Airflow command imports this, so it imports nothing."""

from typing import Any

_PACKAGE = "airflow_provider_distjob"


def _option(
    description: str, example: str, default: str = "", kind: str = "string", added: str = "0.1.0"
) -> dict[str, Any]:
    return {"description": description, "version_added": added, "type": kind, "example": example, "default": default}


def _text_field(label: str, description: str, **schema: str) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": ["string", "null"], **schema}}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-distjob",
        "name": "Distributed jobs",
        "description": "Submit, wait on and look after distributed training jobs.",
        "task-decorators": [{"name": "distributed_job", "class-name": f"{_PACKAGE}.decorators.distributed_job_task"}],
        "extra-links": [
            f"{_PACKAGE}.operators.links.{name}Link"
            for name in ("RayDashboard", "AzureMLStudio", "TensorBoard", "MLflow", "Wandb")
        ],
        "cli": [f"{_PACKAGE}.cli.commands"],
        "connection-types": [
            {
                "connection-type": "distjob_local",
                "hook-class-name": f"{_PACKAGE}.hooks.DistJobHook",
                "hook-name": "Distributed jobs: this machine",
                "ui-field-behaviour": {"hidden-fields": ["host", "port", "schema", "login", "password"]},
                "conn-fields": {
                    "root": _text_field("Job folder", "Where jobs are kept. Default: [distjob] local_root."),
                    "python": _text_field("Python", "The interpreter of its jobs. Default: Airflow's own."),
                },
            },
            {
                "connection-type": "distjob_ray",
                "hook-class-name": f"{_PACKAGE}.hooks.job.RayJobHook",
                "hook-name": "Distributed jobs: Ray",
                "ui-field-behaviour": {
                    "hidden-fields": ["port", "schema", "login"],
                    "relabeling": {"host": "Dashboard address", "password": "Token"},
                    "placeholders": {"host": "http://ray-head:8265"},
                },
                "conn-fields": {
                    # Airflow masks an extra by its name. The password format only hides what is typed into the form.
                    "secret_headers": _text_field(
                        "Headers", "A JSON object of headers, for a proxy in front of Ray.", format="password"
                    ),
                    "verify": _text_field("Verify TLS", "true (default), false, or the path of a CA file."),
                },
            },
            {
                "connection-type": "distjob_azureml",
                "hook-class-name": f"{_PACKAGE}.hooks.job.AzureMLJobHook",
                "hook-name": "Distributed jobs: Azure ML",
                "ui-field-behaviour": {
                    "hidden-fields": ["host", "port", "schema"],
                    "relabeling": {"login": "Client id", "password": "Client secret"},
                },
                "conn-fields": {
                    "subscription_id": _text_field("Subscription id", "The subscription that has the workspace."),
                    "resource_group": _text_field("Resource group", "The resource group that has the workspace."),
                    "workspace_name": _text_field("Workspace", "The name of the Azure ML workspace."),
                    "compute": _text_field("Compute", "The cluster of jobs that name none. Empty is serverless."),
                    "tenant_id": _text_field("Tenant id", "Needed for a service principal."),
                    "auth": _text_field(
                        "Login method", "service_principal (default), workload_identity, managed_identity or default."
                    ),
                    "cloud": _text_field("Cloud", "AzureCloud (default), AzureUSGovernment or AzureChinaCloud."),
                },
            },
        ],
        "config": {
            "distjob": {
                "description": "Distributed jobs.",
                "options": {
                    "default_conn_id": _option("Where a task with no conn_id runs. Empty is this machine.", "gpus"),
                    "checkpoint_root": _option("The checkpoint_root of tasks that give none.", "/mnt/checkpoints"),
                    "staging_root": _option(
                        "An object store for code that is too large for Kubernetes to ship.",
                        "s3://lab@builds/staging",
                        added="0.2.0",
                    ),
                    "kubernetes_kind": _option(
                        "What jobs that name no kind are on Kubernetes. Empty is Job.", "native"
                    ),
                    "stop_orphans": _option(
                        "Whether schedulers and triggerers stop the jobs whose task will not run again.",
                        "False",
                        "True",
                        "boolean",
                        added="0.2.0",
                    ),
                    "local_root": _option("Where local jobs are kept. Empty is $AIRFLOW_HOME/distjob.", "/data/jobs"),
                    "local_retention_days": _option(
                        "How long the logs and state of a finished local job are kept.", "30", "7", "float"
                    ),
                },
            }
        },
    }
