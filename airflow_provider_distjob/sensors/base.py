"""The base of the sensors."""

import datetime
from typing import NoReturn

import pendulum
from airflow.sdk import BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException

from airflow_provider_distjob._airflow import sdk
from airflow_provider_distjob._airflow.execution import LifecycleOperator
from airflow_provider_distjob.backends.retry import retry_transient


class LifecycleSensor(LifecycleOperator, BaseSensorOperator):
    ui_color = "#dcebfa"

    def _deadline(self, context: Context) -> pendulum.DateTime:
        first_poke = self._run(lambda: self._first_poke(context)) if self.reschedule else None
        seconds = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        return (first_poke or self._started_at(context)) + pendulum.duration(seconds=seconds)

    async def _first_poke(self, context: Context) -> pendulum.DateTime | None:
        async def read_date() -> datetime.datetime | None:
            with sdk.api_errors():
                return await sdk.call(context["ti"].get_first_reschedule_date, context)

        first = await retry_transient(read_date, self.log, "see when the sensor began")
        return pendulum.instance(first) if first else None

    def _reschedule_if_before(self, deadline: pendulum.DateTime | None) -> None:
        if self.reschedule and deadline and deadline.is_future():
            raise AirflowRescheduleException(pendulum.now() + pendulum.duration(seconds=self.poke_interval))

    def _fail(self, error: Exception) -> NoReturn:
        if self.soft_fail or self.never_fail:
            raise AirflowSkipException(f"Skipping, as the sensor is set not to fail. {error}")
        raise error
