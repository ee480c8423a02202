"""The sensor that waits for free capacity."""

from collections.abc import Mapping, Sequence
from typing import Any

import pendulum
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSensorTimeout

from airflow_provider_distjob._airflow.non_retryable import no_retry_if_invalid
from airflow_provider_distjob._airflow.settings import TaskSettings, conn_id_or_default, valid_arguments
from airflow_provider_distjob.backends.api import Capacity
from airflow_provider_distjob.builders.base import Items, Number, Quantity, Switch, Table, Text
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.lifecycle.connections import open_backend
from airflow_provider_distjob.lifecycle.resize.capacity import CapacityRequest, capacity_source, wait_for_capacity
from airflow_provider_distjob.sensors.base import LifecycleSensor
from airflow_provider_distjob.spec.base import check_version
from airflow_provider_distjob.spec.scaling import CapacityArguments
from airflow_provider_distjob.triggers import CapacityTrigger

_WORKER_OPTIONS = ("cpu", "memory", "gpu_count", "node_selectors", "tolerations", "namespace")


class ClusterCapacitySensor(LifecycleSensor):
    """Waits until ``workers`` workers fit, and returns how many do. Nothing is reserved, and no autoscaler is woken.

    :param conn_id: where to look. None is ``[distjob] default_conn_id``, else this machine.
    :param workers: the fewest that must fit. Default 1.
    :param cpu: cores for each worker.
    :param memory: memory for each worker, such as ``"16Gi"``.
    :param gpu_count: GPUs for each worker.
    :param node_selectors: the labels of the nodes that count, on Kubernetes and Ray.
    :param tolerations: the workers' tolerations, on Kubernetes.
    :param namespace: the namespace whose quota counts, on Kubernetes.
    :param compute: the cluster, on Azure ML. Default the connection's.
    :param deferrable: wait in the triggerer. Default ``[operators] default_deferrable``.
    """

    template_fields: Sequence[str] = ("conn_id", "workers", *_WORKER_OPTIONS, "compute", "deferrable")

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
        return self._conclude(Capacity(event["workers"], event["explanation"]), self._workers_wanted(context))

    def _resume_without_trigger(self, context: Context, cause: str) -> int:
        self.log.warning("This worker takes over from the trigger, which says: %s", cause)
        return self._wait(context, may_defer=False)

    def _wait(self, context: Context, *, may_defer: bool) -> int:
        with no_retry_if_invalid():
            deadline = self._deadline(context)
            request = self._run(lambda: self._request(context, deadline))
            if TaskSettings.of(self, context["params"]).deferrable and may_defer:
                self._defer_to(CapacityTrigger(**request.to_dict()), context)
            this_poke = request.model_copy(update={"deadline": pendulum.now()}) if self.reschedule else request
            found = self._run(lambda: wait_for_capacity(this_poke, self._services))
        if found.workers < request.workers:
            self._reschedule_if_before(request.deadline)
        return self._conclude(found, request.workers)

    def _workers_wanted(self, context: Context) -> int:
        return CapacityArguments.model_construct(**valid_arguments(CapacityArguments, self, context["params"])).workers

    async def _request(self, context: Context, deadline: pendulum.DateTime) -> CapacityRequest:
        options = {name: getattr(self, name) for name in _WORKER_OPTIONS}
        job = {**options, "command": "true", "azureml": {"compute": self.compute}}
        spec, conn_id = resolve(job, params=context["params"]), conn_id_or_default(self.conn_id)
        async with open_backend(conn_id, self._services) as backend:
            need = capacity_source(backend).worker_resources(spec)
        wait = {"workers": self._workers_wanted(context), "interval": self.poke_interval, "deadline": deadline}
        return CapacityRequest.model_validate(
            {"conn_id": conn_id, "need": need, "try_id": str(context["ti"].id), **wait}
        )

    def _conclude(self, found: Capacity, wanted: int) -> int:
        if found.workers < wanted:
            self._fail(AirflowSensorTimeout(f"The sensor has timed out, waiting for {wanted}. {found.explanation}"))
        return found.workers
