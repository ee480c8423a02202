"""What the sensors have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import pendulum
from airflow.sdk import BaseSensorOperator
from airflow.sdk.exceptions import AirflowRescheduleException, AirflowSkipException

from airflow_provider_distjob.task_parts.stretch import Interruptible
from airflow_provider_distjob.task_parts.templating import KeepsPlainText

if TYPE_CHECKING:
    from airflow.sdk import Context


class Sensor(KeepsPlainText, Interruptible, BaseSensorOperator):
    ui_color = "#dcebfa"

    def _deadline(self, context: Context) -> pendulum.DateTime:
        ti = context["ti"]
        began = pendulum.instance((self.reschedule and ti.get_first_reschedule_date(context)) or ti.start_date)
        seconds = min(self.timeout, self.execution_timeout.total_seconds() if self.execution_timeout else self.timeout)
        return began + pendulum.duration(seconds=seconds)

    def _come_back_if_before(self, deadline: pendulum.DateTime | None) -> None:
        if self.reschedule and deadline and deadline.is_future():
            raise AirflowRescheduleException(pendulum.now() + pendulum.duration(seconds=self.poke_interval))

    def _fail(self, error: Exception) -> NoReturn:
        if self.soft_fail or self.never_fail:
            raise AirflowSkipException(f"Skipping, as the sensor is set not to fail. {error}")
        raise error
