"""The sensor that waits for room for a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pendulum
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob._airflow.refusals import invalid_is_final
from airflow_provider_distjob._airflow.settings import Settings, chosen_conn_id
from airflow_provider_distjob.backends.api import Capacity
from airflow_provider_distjob.builders.resolving import fill_params, resolve
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.resize.capacity import CapacityRequest, capacity_source, wait_for_capacity
from airflow_provider_distjob.sensors.base import Sensor
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.checking import check_options, refuse
from airflow_provider_distjob.spec.scaling import CapacityArguments
from airflow_provider_distjob.triggers import CapacityTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text

_OF_A_WORKER = ("cpu", "memory", "gpu_count", "node_selectors", "tolerations", "namespace")


class ClusterCapacitySensor(Sensor):
    """Waits until ``workers`` workers fit, and returns how many do. It reserves nothing, and wakes no autoscaler.

    :param conn_id: where to look. None is ``[distjob] default_conn_id``, else this machine.
    :param workers: the fewest that must fit. Default 1.
    :param cpu: cores for each worker.
    :param memory: memory for each worker, such as ``"16Gi"``.
    :param gpu_count: GPUs for each worker.
    :param node_selectors: the labels of the nodes that count, on Kubernetes and Ray.
    :param tolerations: the workers', on Kubernetes.
    :param namespace: whose quota counts, on Kubernetes.
    :param compute: the cluster, on Azure ML. Default the connection's.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = ("conn_id", "workers", *_OF_A_WORKER, "compute", "deferrable")

    def __init__(
        self,
        *,
        conn_id: Text | None = None,
        workers: Number = 1,
        cpu: Quantity | None = None,
        memory: Text | None = None,
        gpu_count: Number | None = None,
        node_selectors: Table | None = None,
        tolerations: Items | None = None,
        namespace: Text | None = None,
        compute: Text | None = None,
        deferrable: Switch | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.conn_id: Any = conn_id
        self.workers = workers
        self.cpu = cpu
        self.memory = memory
        self.gpu_count = gpu_count
        self.node_selectors = node_selectors
        self.tolerations = tolerations
        self.namespace = namespace
        self.compute = compute
        self.deferrable = deferrable

    def execute(self, context: Context) -> int:
        return self._wait(context, may_defer=True)

    def execute_complete(self, context: Context, event: Mapping[str, Any]) -> int:
        if not self._is_own_event(event, context, "explanation", "error") or "kind" in event:
            return self._wait(context, may_defer=True)
        check_version("capacity trigger's event", event["version"], 1)
        if "error" in event:
            self._fail(BackendError(event["error"]))
        return self._conclude(Capacity(event["workers"], event["explanation"]), self._wanted(context))

    def _resume_without_trigger(self, context: Context, cause: str) -> int:
        self.log.warning("This worker takes over from the trigger, which says: %s", cause)
        return self._wait(context, may_defer=False)

    def _wait(self, context: Context, *, may_defer: bool) -> int:
        with invalid_is_final():
            deadline = self._deadline(context)
            lookout = self._run(lambda: self._lookout(context, deadline))
            if Settings.of(self, context["params"]).deferrable and may_defer:
                self._defer_to(CapacityTrigger(**lookout.to_dict()), context)
            this_wait = lookout.model_copy(update={"deadline": pendulum.now()}) if self.reschedule else lookout
            found = self._run(lambda: wait_for_capacity(this_wait, self._services))
        if found.workers < lookout.workers:
            self._come_back_if_before(lookout.deadline)
        return self._conclude(found, lookout.workers)

    def _wanted(self, context: Context) -> int:
        given = fill_params({"workers": self.workers}, context["params"], {})
        valid, problems = check_options(CapacityArguments, given, rendered=True)
        refuse(f"The task {self.task_id}", problems)
        return CapacityArguments.model_construct(**valid).workers

    async def _lookout(self, context: Context, deadline: pendulum.DateTime) -> CapacityRequest:
        options = {name: getattr(self, name) for name in _OF_A_WORKER}
        job = {**options, "command": "true", "azureml": {"compute": self.compute}}
        spec, conn_id = resolve(job, params=context["params"]), chosen_conn_id(self.conn_id)
        async with open_backend(conn_id, self._services) as backend:
            need = capacity_source(backend).worker_resources(spec)
        wait = {"workers": self._wanted(context), "interval": self.poke_interval, "deadline": deadline}
        return CapacityRequest.model_validate(
            {"conn_id": conn_id, "need": need, "try_id": str(context["ti"].id), **wait}
        )

    def _conclude(self, found: Capacity, wanted: int) -> int:
        if found.workers < wanted:
            self._fail(AirflowSensorTimeout(f"The sensor has timed out, waiting for {wanted}. {found.explanation}"))
        return found.workers
