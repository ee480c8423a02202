"""The link buttons on a task's page, under the paths that Airflow is told of. The sensor has them too."""

from airflow_provider_distjob._airflow.links import (
    AzureMLStudioLink,
    MLflowLink,
    RayDashboardLink,
    TensorBoardLink,
    WandbLink,
)

__all__ = ["AzureMLStudioLink", "MLflowLink", "RayDashboardLink", "TensorBoardLink", "WandbLink"]
