"""What the sensors have in common."""

from __future__ import annotations

import datetime
from typing import TYPE_CHECKING, NoReturn

import pendulum
from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.execution import LifecycleOperator
from airflow_provider_distjob._airflow.templating import KeepsPlainText
from airflow_provider_distjob.backends.retry import retry_transient

if TYPE_CHECKING:
    from airflow.sdk import Context


class Sensor(KeepsPlainText, LifecycleOperator, BaseSensorOperator):
    ui_color = "#dcebfa"

    def _deadline(self, context: Context) -> pendulum.DateTime:
        began = (self.reschedule and self._run(lambda: self._first_poke(context))) or self._started_at(context)
        seconds = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        return began + pendulum.duration(seconds=seconds)

    async def _first_poke(self, context: Context) -> pendulum.DateTime | None:
        async def ask() -> datetime.datetime | None:
            with sdk.api_errors():
                return await sdk.call(context["ti"].get_first_reschedule_date, context)

        first = await retry_transient(ask, self.log, "see when the sensor began")
        return pendulum.instance(first) if first else None

    def _come_back_if_before(self, deadline: pendulum.DateTime | None) -> None:
        if self.reschedule and deadline and deadline.is_future():
            raise AirflowRescheduleException(pendulum.now() + pendulum.duration(seconds=self.poke_interval))

    def _fail(self, error: Exception) -> NoReturn:
        if self.soft_fail or self.never_fail:
            raise AirflowSkipException(f"Skipping, as the sensor is set not to fail. {error}")
        raise error
