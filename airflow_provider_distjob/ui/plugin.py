"""Every Airflow service imports this file, so the web application is made only at its first request."""

from __future__ import annotations

import contextlib
from typing import Any

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin

from airflow_provider_distjob.ui.no_port import NoPort

__all__ = ["DistJobPlugin"]


class _Files:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_provider_distjob.ui.files import application

        await application(scope, receive, send)


class _KeepsRecords:
    def __init__(self, app: Any) -> None:
        from airflow_provider_distjob._airflow.clearing import keeping_records

        self._app, self._keeping_records = app, keeping_records

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_clear = scope.get("method") == "POST" and scope["path"].rpartition("/")[2].startswith("clear")
        with self._keeping_records() if is_clear else contextlib.nullcontext():
            await self._app(scope, receive, send)


class _StartsSweeper:
    @hookimpl
    def on_starting(self, component: Any) -> None:
        # Task processes announce themselves here too.
        if hasattr(component, "job_type"):
            from airflow_provider_distjob._airflow import sweeper

            sweeper.start(component)


class DistJobPlugin(AirflowPlugin):
    """Adds the Job tab, starts the orphan sweeper, and keeps a task's record through a clear."""

    name = "distjob"
    listeners = [_StartsSweeper()]
    fastapi_apps = [{"app": _Files(), "url_prefix": "/distjob", "name": "Distributed jobs"}]
    fastapi_root_middlewares = [
        {"middleware": NoPort, "name": "Test connections with no port"},
        {"middleware": _KeepsRecords, "name": "Keep the records of jobs through a clear"},
    ]
    external_views = [
        {
            "name": "Job",
            # Relative, for an Airflow that is served under a path.
            "href": "distjob/job.html?dag={DAG_ID}&run={RUN_ID}&task={TASK_ID}&index={MAP_INDEX}",
            "url_route": "distjob",
            "destination": "task_instance",
        }
    ]
