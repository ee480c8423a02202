"""A real API server with no node and no controller, in which the benchmark writes the jobs' statuses."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import sys

import aiohttp
import pendulum

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes.render import manifests
from airflow_provider_distjob.builders.resolving import resolve
from airflow_provider_distjob.spec import JobRef
from tests.support.cluster import item, kubelab, tls_of

CONN_ID = "bench"
_JOBS, _PODS = "/apis/batch/v1/namespaces/default/jobs", "/api/v1/namespaces/default/pods"
_INDEX = "batch.kubernetes.io/job-completion-index"


def ref_of(number):
    place = {"namespace": "default", "kind": "Job"}
    return JobRef(name=f"job-{number}", backend="kubernetes", conn_id=CONN_ID, location=place, nonce="00")


def _now():
    return pendulum.now("UTC").replace(microsecond=0).to_iso8601_string()


def _pod_status(phase, state):
    container = {"name": "main", "image": "a", "imageID": "a", "restartCount": 0, "state": state}
    conditions = [{"type": name, "status": "True", "lastTransitionTime": _now()} for name in ("PodScheduled", "Ready")]
    is_up = phase == "Running"
    return {
        "phase": phase,
        "conditions": conditions,
        "containerStatuses": [{**container, "ready": is_up, "started": is_up}],
    }


class ApiServer:
    def __init__(self, cluster, kubeconfig, session):
        self._cluster = cluster
        extra = {"kube_config": json.dumps(kubeconfig), "namespace": "default"}
        self.env = {f"AIRFLOW_CONN_{CONN_ID.upper()}": json.dumps({"conn_type": "kubernetes", "extra": extra})}
        self._session = session
        self._spec = resolve({"image": "a", "command": "true", "worker_count": 2})

    async def call(self, method, path, body=None):
        kind = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        async with self._session.request(method, path, data=body and json.dumps(body), headers=kind) as reply:
            assert reply.ok, await reply.text()
            return await reply.text()

    async def add(self, numbers, *, running=True):
        turns = asyncio.Semaphore(16)

        async def add_one(number):
            async with turns:
                await self.call("POST", _JOBS, self._manifest(number))
                if running:
                    await self.start(number)

        await asyncio.gather(*map(add_one, numbers))

    async def restart(self):
        await asyncio.to_thread(self._cluster.restart_api_server)

    async def finish(self, number):
        name, ended = f"job-{number}-worker", {"terminated": {"exitCode": 0, "startedAt": _now(), "finishedAt": _now()}}
        for index in range(2):
            await self.call("PATCH", f"{_PODS}/{name}-{index}/status", {"status": _pod_status("Succeeded", ended)})
        conditions = [
            {"type": one, "status": "True", "lastTransitionTime": _now()} for one in ("SuccessCriteriaMet", "Complete")
        ]
        status = {
            "active": 0,
            "succeeded": 2,
            "completedIndexes": "0,1",
            "completionTime": _now(),
            "conditions": conditions,
        }
        await self.call("PATCH", f"{_JOBS}/{name}/status", {"status": status})

    async def reads(self):
        """Of Jobs, pods and events so far, as the server counts them. A watch counts when it ends."""
        pattern = (
            r'(?m)^apiserver_request_total\{.*resource="(?:jobs|pods|events)".*verb="(?:GET|LIST|WATCH)".*\} (\S+)'
        )
        return sum(map(float, re.findall(pattern, await self.call("GET", "/metrics"))))

    def _manifest(self, number):
        return manifests.render(Submission(ref_of(number), self._spec, "key"), {"start.sh": b""})[0]

    async def start(self, number):
        job = self._manifest(number)
        name, template = job["metadata"]["name"], job["spec"]["template"]
        for index in range(2):
            marks = {
                key: {**template["metadata"].get(key, {}), _INDEX: str(index)} for key in ("labels", "annotations")
            }
            pod = {"metadata": {"name": f"{name}-{index}", **marks}, "spec": {**template["spec"], "nodeName": "node"}}
            await self.call("POST", _PODS, pod)
            status = _pod_status("Running", {"running": {"startedAt": _now()}})
            await self.call("PATCH", f"{_PODS}/{name}-{index}/status", {"status": status})
        await self.call("PATCH", f"{_JOBS}/{name}/status", {"status": {"active": 2, "startTime": _now()}})


@contextlib.asynccontextmanager
async def api_server():
    if sys.platform != "linux" or os.geteuid() or not shutil.which("micromamba"):
        sys.exit("An API server needs Linux, root and micromamba. The figures so far are in build/.")
    with kubelab(KUBELAB_API_ONLY="1") as cluster:
        cluster.kubectl("apply", "-f", "-", given=item("v1", "ServiceAccount", "default"))
        kubeconfig = json.loads(cluster.kubectl("config", "view", "--flatten", "--raw", "-o", "json"))
        server, token = kubeconfig["clusters"][0]["cluster"], kubeconfig["users"][0]["user"]["token"]
        connector, login = aiohttp.TCPConnector(ssl=tls_of(server)), {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(server["server"], connector=connector, headers=login) as session:
            yield ApiServer(cluster, kubeconfig, session)
