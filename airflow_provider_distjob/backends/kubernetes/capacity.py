"""Works out how many pods of a given shape fit on a Kubernetes cluster."""

import asyncio
import collections
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from airflow_provider_distjob.backends.api import Capacity
from airflow_provider_distjob.backends.kubernetes.client import rest
from airflow_provider_distjob.backends.kubernetes.names import NVIDIA_GPU
from airflow_provider_distjob.exceptions import BackendError
from airflow_provider_distjob.sizing.core import Amounts, Node
from airflow_provider_distjob.sizing.quantities import parse_quantity
from airflow_provider_distjob.spec.size import WorkerResources

_PLACEMENT = ("nodeSelector", "tolerations", "affinity", "priorityClassName", "activeDeadlineSeconds")

Requests = collections.Counter[str]


def need_of(pod: rest.Object, namespace: str, gpu_resource: str = NVIDIA_GPU) -> WorkerResources:
    asked, main = requests_of(pod), ("cpu", gpu_resource, "memory")
    place = {key: pod[key] for key in _PLACEMENT if key in pod}
    limits = {name: str(value) for name, value in requests_of(pod, "limits").items()}
    others = {name: str(value) for name, value in asked.items() if name not in main}
    cpus, gpus, memory = (float(asked[name]) for name in main)
    return WorkerResources(
        cpus=cpus,
        gpus=gpus,
        memory=memory,
        node_selectors=place.pop("nodeSelector", {}),
        place={**place, "namespace": namespace, "others": others, "limits": limits, "gpu_resource": gpu_resource},
    )


async def read(client: rest.KubernetesClient, namespace: str, need: WorkerResources) -> Capacity:
    used: dict[str, Requests] = collections.defaultdict(collections.Counter)
    try:
        nodes = [_trimmed(one) async for one in client.items(rest.NODES, "")]
        async for pod in client.items(rest.PODS, "", fieldSelector="status.phase!=Succeeded,status.phase!=Failed"):
            used[pod["spec"].get("nodeName", "")].update({**requests_of(pod["spec"]), "pods": 1})
        quotas = [one async for one in client.items(rest.QUOTAS, namespace)]
    except rest.RefusedError as error:
        if error.status != 403:
            raise
        raise BackendError(
            f"To size from free capacity, the connection needs a ClusterRole that lists nodes, pods and "
            f"resourcequotas. {error}"
        ) from None
    return await asyncio.to_thread(count, nodes, used, quotas, need)


async def lacking_quota(client: rest.KubernetesClient, need: WorkerResources, workers: int) -> str | None:
    """The permission to list quotas is optional."""
    try:
        quotas = [one async for one in client.items(rest.QUOTAS, need.place["namespace"])]
    except rest.RefusedError:
        return None
    limit, cause = min((one for quota in quotas for one in _quota_limits(quota, need)), default=(workers, ""))
    return f"{cause} leave room for only {limit} of {workers} worker(s)." if limit < workers else None


def count(
    nodes: list[rest.Object], used: Mapping[str, Requests], quotas: list[rest.Object], need: WorkerResources
) -> Capacity:
    """Count the workers that fit, given the nodes, what is in use on each, and the namespace's quotas."""
    excluded: collections.Counter[str] = collections.Counter()
    usable, pod_slots = [], 0
    each = Amounts(need.cpus, need.gpus, need.memory)
    others = {"pods": Decimal(1), **{name: Decimal(value) for name, value in need.place.get("others", {}).items()}}
    for node in nodes:
        if why := _exclusion_reason(node, need):
            excluded[why] += 1
            continue
        name, total = node["name"], {key: parse_quantity(value) for key, value in node["allocatable"].items()}
        free = {key: max(Decimal(0), value - used.get(name, {}).get(key, 0)) for key, value in total.items()}
        room = min(int(free.get(key, 0) // value) for key, value in others.items() if value)
        # Whatever runs out first, such as pod slots or RDMA devices, makes the rest of the node unusable.
        amounts = [
            min(float(free.get(key, 0)), room * one) if one else float(free.get(key, 0))
            for key, one in zip(_main(need), each, strict=True)
        ]
        usable.append(Node(name, Amounts(*amounts), Amounts(*(float(total.get(key, 0)) for key in _main(need)))))
        pod_slots += room
    workers, text = Capacity.on(usable, need)
    if excluded:
        text += f" Left out: {', '.join(f'{number} {why}' for why, number in sorted(excluded.items()))}."
    limit, cause = min([(pod_slots, "The nodes' pod slots"), *(one for q in quotas for one in _quota_limits(q, need))])
    if limit < workers:
        return Capacity(limit, f"{cause} leave room for only {limit} worker(s). Otherwise {text}")
    return Capacity(workers, text)


def requests_of(pod: rest.Object, side: str = "requests") -> Requests:
    """A pod's total requests, as the scheduler counts them. A limit stands in for a request that is left out."""

    def of(owner: rest.Object) -> dict[str, Any]:
        resources = owner.get("resources") or {}
        given = {**(resources.get("limits") or {}), **(resources.get(side) or {})}
        return {name: parse_quantity(str(value)) for name, value in given.items()}

    running: Requests = collections.Counter()
    peak: Requests = collections.Counter()
    for container in pod.get("initContainers") or []:
        together = running + collections.Counter(of(container))
        running, peak = together if container.get("restartPolicy") == "Always" else running, peak | together
    for container in pod.get("containers") or []:
        running.update(of(container))
    overhead = collections.Counter(of({"resources": {side: pod.get("overhead")}}))
    return collections.Counter({**(running | peak), **of(pod)}) + overhead


def _main(need: WorkerResources) -> tuple[str, str, str]:
    return "cpu", need.place.get("gpu_resource", NVIDIA_GPU), "memory"


def _trimmed(node: rest.Object) -> rest.Object:
    """Keep only the fields that are needed. A node's record also lists its images, which makes it large."""
    status = node.get("status") or {}
    is_ready = any(one["type"] == "Ready" and one["status"] == "True" for one in status.get("conditions") or [])
    identity = {"name": node["metadata"]["name"], "labels": node["metadata"].get("labels") or {}, "is_ready": is_ready}
    return {**identity, **(node.get("spec") or {}), "allocatable": status.get("allocatable") or {}}


def _exclusion_reason(node: rest.Object, need: WorkerResources) -> str | None:
    affinity = (need.place.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    taints = [one for one in node.get("taints") or [] if one["effect"] != "PreferNoSchedule"]
    if node.get("unschedulable"):
        return "cordoned"
    if not node["is_ready"]:
        return "not ready"
    fits_affinity = not required or any(_fits_term(node, term) for term in required["nodeSelectorTerms"])
    if not (need.node_selectors.items() <= node["labels"].items() and fits_affinity):
        return "not selected"
    if not all(any(_tolerates(one, taint) for one in need.place.get("tolerations", [])) for taint in taints):
        return "tainted"
    return None


def _tolerates(toleration: rest.Object, taint: rest.Object) -> bool:
    is_about = all(toleration.get(key) in (None, "", taint[key]) for key in ("key", "effect"))
    same_value = toleration.get("value", "") == taint.get("value", "")
    return is_about and (toleration.get("operator") == "Exists" or same_value)


def _fits_term(node: rest.Object, term: rest.Object) -> bool:
    tests = [(node["labels"].get(one["key"]), one) for one in term.get("matchExpressions") or []]
    tests += [(node["name"], one) for one in term.get("matchFields") or []]
    return bool(tests) and all(_matches_rule(*test) for test in tests)


def _matches_rule(value: str | None, rule: rest.Object) -> bool:
    values, operator = rule.get("values") or [], rule["operator"]
    if operator in ("Gt", "Lt"):
        difference = int(value) - int(values[0]) if value and value.lstrip("-").isdecimal() else 0
        return difference > 0 if operator == "Gt" else difference < 0
    by_operator = {"In": value in values, "NotIn": value not in values, "Exists": value is not None}
    return by_operator.get(operator, value is None)


def _quota_limits(quota: rest.Object, need: WorkerResources) -> Iterable[tuple[int, str]]:
    per_pod = {
        **dict(zip(_main(need), (need.cpus, need.gpus, need.memory), strict=True)),
        **need.place.get("others", {}),
    }
    beside = dict(zip(_main(need), need.beside, strict=True))
    scopes = {
        "PriorityClass": need.place.get("priorityClassName"),
        "Terminating" if "activeDeadlineSeconds" in need.place else "NotTerminating": "",
        "NotBestEffort" if need.cpus or need.memory else "BestEffort": "",
    }
    rules = [{"scopeName": name, "operator": "Exists"} for name in quota["spec"].get("scopes") or []]
    rules += (quota["spec"].get("scopeSelector") or {}).get("matchExpressions") or []
    if not all(_matches_rule(scopes.get(rule["scopeName"]), rule) for rule in rules):
        return
    for key, hard in (quota["spec"].get("hard") or {}).items():
        side, _, name = key.partition(".") if key.startswith(("requests.", "limits.")) else ("", "", key)
        asked = {**per_pod, **need.place.get("limits", {})} if side == "limits" else per_pod
        each = Decimal(1) if key in ("pods", "count/pods") else Decimal(str(asked.get(name, 0)))
        if each:
            left = parse_quantity(hard) - parse_quantity(((quota.get("status") or {}).get("used") or {}).get(key, "0"))
            left -= Decimal(str(beside.get(name, 0)))
            yield max(0, int(left // each)), f"The {key} of the quota {quota['metadata']['name']}"
