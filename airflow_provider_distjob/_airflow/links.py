"""The link buttons on a task's page."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_provider_distjob.lifecycle.xcom_keys import LINKS


class _JobLink(BaseOperatorLink):
    """The job's watcher writes the same XCom while the job runs. Airflow shows no button for an empty link."""

    @property
    def xcom_key(self) -> str:
        return LINKS[self.name]

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return str(operator._summary.get("links", {}).get(self.name, ""))


class RayDashboardLink(_JobLink):
    name = "Ray dashboard"


class AzureMLStudioLink(_JobLink):
    name = "Azure ML Studio"


class TensorBoardLink(_JobLink):
    name = "TensorBoard"


class MLflowLink(_JobLink):
    name = "MLflow"


class WandbLink(_JobLink):
    name = "W&B"


JOB_LINKS = (RayDashboardLink(), AzureMLStudioLink(), TensorBoardLink(), MLflowLink(), WandbLink())
