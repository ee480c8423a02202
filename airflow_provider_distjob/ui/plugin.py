"""The Airflow plugin. Every Airflow service imports this, so the web application is loaded on its first request."""

from typing import Any

from airflow.plugins_manager import AirflowPlugin

from airflow_provider_distjob._airflow.plugin_hooks import (
    ConnectionTestMiddleware,
    KeepRecordsMiddleware,
    SweeperListener,
)

__all__ = ["DistJobPlugin"]


class _LazyFilesApp:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_provider_distjob.ui.files import application

        await application(scope, receive, send)


class DistJobPlugin(AirflowPlugin):
    """Adds the Job tab, starts the orphan sweeper, and keeps a task's record through a clear."""

    name = "distjob"
    listeners = [SweeperListener()]
    fastapi_apps = [{"app": _LazyFilesApp(), "url_prefix": "/distjob", "name": "Distributed jobs"}]
    fastapi_root_middlewares = [
        {"middleware": ConnectionTestMiddleware, "name": "Test connections with no port"},
        {"middleware": KeepRecordsMiddleware, "name": "Keep the records of jobs through a clear"},
    ]
    external_views = [
        {
            "name": "Job",
            # The URL is relative, because Airflow may be served under a path prefix.
            "href": "distjob/job.html?dag={DAG_ID}&run={RUN_ID}&task={TASK_ID}&index={MAP_INDEX}",
            "url_route": "distjob",
            "destination": "task_instance",
        }
    ]
