"""Stand-ins for the JobSet controller and for KubeRay. They make real Jobs, which Kubernetes' own controller runs."""

import contextlib
import copy
import json
import os
import threading

import pendulum
import pytest

from tests.support.cluster import item


class StandIn(threading.Thread):
    def __init__(self, site):
        super().__init__(daemon=True)
        self.site, self.stopped, self._made = site, threading.Event(), set()

    def run(self):
        while not self.stopped.wait(1):
            for job in self.site.get(self.crd):
                # The job may be deleted under it.
                with contextlib.suppress(AssertionError):
                    self.reconcile(job, job["metadata"]["name"])

    def make(self, owner, *items):
        reference = {key: owner.get(key) or owner["metadata"][key] for key in ("apiVersion", "kind", "name", "uid")}
        for one in items:
            one["metadata"].update(ownerReferences=[reference])
        self.site.apply(*items)

    def write(self, name, status):
        self.site.kubectl(
            "patch", self.crd, name, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )

    def endings(self):
        """By each Job's name, its conditions that are true."""
        return {
            job["metadata"]["name"]: {
                one["type"] for one in job["status"].get("conditions", ()) if one["status"] == "True"
            }
            for job in self.site.get("jobs")
        }


def _now():
    return pendulum.now("UTC").replace(microsecond=0).to_iso8601_string()


def _is_ready(pod):
    return pod["status"].get("containerStatuses", [{}])[0].get("ready")


class JobSetController(StandIn):
    crd = "jobsets.jobset.x-k8s.io"

    def reconcile(self, job_set, name):
        if job_set.get("status", {}).get("terminalState"):
            return
        children, spec = {}, job_set["spec"]
        for replicated in spec["replicatedJobs"]:
            for index in range(replicated["replicas"]):
                job = {"completionMode": "Indexed", **copy.deepcopy(replicated["template"]["spec"])}
                job["template"]["spec"] = {"restartPolicy": "OnFailure", "subdomain": name, **job["template"]["spec"]}
                job["template"]["metadata"]["labels"].update({"set": name, "jobset.sigs.k8s.io/job-index": str(index)})
                children[f"{name}-{replicated['name']}-{index}"] = replicated["name"], job
        if name not in self._made:
            self._made.add(name)
            service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"set": name}}
            jobs = [item("batch/v1", "Job", child, spec=job) for child, (_, job) in children.items()]
            self.make(job_set, item("v1", "Service", name, spec=service), *jobs)
            self.write(name, {"restarts": 0})
        endings, targets = self.endings(), spec.get("successPolicy", {}).get("targetReplicatedJobs")
        if any("Failed" in endings[child] for child in children):
            state, reason = "Failed", "FailedJobs"
        elif all(
            "Complete" in endings[child] for child, (role, _) in children.items() if not targets or role in targets
        ):
            state, reason = "Completed", "AllJobsCompleted"
        else:
            return
        condition = {"type": state, "status": "True", "reason": reason, "message": reason, "lastTransitionTime": _now()}
        self.write(name, {"terminalState": state, "conditions": [condition]})
        if active := [child for child in children if not endings[child] & {"Complete", "Failed"}]:
            self.site.kubectl("delete", "jobs", *active, "--wait=false")


class KubeRay(StandIn):
    """In place of Ray, the cluster's pods sleep. The submitter runs the entry point, and always exits with 0."""

    crd = "rayjobs.ray.io"

    def reconcile(self, job, name):
        cluster, status = job["spec"]["rayClusterSpec"], job.get("status", {})
        groups = {"head": cluster["headGroupSpec"], **{one["groupName"]: one for one in cluster["workerGroupSpecs"]}}
        if name not in self._made:
            self._made.add(name)
            # These replace their pods, as a RayCluster does, and name them in the same way.
            self.make(job, *(self._replica_set(f"{name}-{role}", group) for role, group in groups.items()))
            image = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["image"]
            command = ["sh", "-c", f'({job["spec"]["entrypoint"]}); echo "exit $?"']
            pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
            pod["containers"] = [{"name": "ray-job-submitter", "image": image, "command": command}]
            self.make(job, item("batch/v1", "Job", name, spec={"template": {"spec": pod}}))
            self.write(name, {"jobDeploymentStatus": "Running", "jobStatus": "RUNNING", "startTime": _now()})
        elif status["jobDeploymentStatus"] == "Running" and "Complete" in self.endings()[name]:
            log, _, code = self.site.kubectl("logs", f"job/{name}").strip().rpartition("exit ")
            ending = {
                "jobDeploymentStatus": "Complete",
                "jobStatus": "SUCCEEDED",
                "message": "Job finished successfully.",
            }
            if code != "0":
                message = (
                    f"Job entrypoint command failed with exit code {code}, last available logs (truncated):\n{log}"
                )
                ending = {
                    "jobDeploymentStatus": "Failed",
                    "jobStatus": "FAILED",
                    "reason": "AppFailed",
                    "message": message,
                }
            self.write(name, {**ending, "endTime": _now()})

    def _replica_set(self, name, group):
        template = copy.deepcopy(group["template"])
        template["spec"].update(terminationGracePeriodSeconds=1)
        template["spec"]["containers"][0]["command"] = ["sh", "-c", "echo Ray runtime started.; exec sleep 600"]
        selector = {"matchLabels": template["metadata"]["labels"]}
        spec = {"replicas": group.get("replicas", 1), "selector": selector, "template": template}
        return item("apps/v1", "ReplicaSet", name, spec=spec)


class KubeRayWithRay(KubeRay):
    """Starts the pods that a RayJob describes, with what KubeRay adds to them. It never ends a job."""

    def reconcile(self, job, name):
        cluster, state = job["spec"]["rayClusterSpec"], job.get("status", {}).get("jobDeploymentStatus")
        (workers,), host = cluster["workerGroupSpecs"], f"{name}-head-svc"
        token = {"secretKeyRef": {"name": cluster["authOptions"]["secretName"], "key": "auth_token"}}

        def with_env(template, **env):
            template = copy.deepcopy(template)
            added = [{"name": key, "value": value} for key, value in {**env, "RAY_AUTH_MODE": "token"}.items()]
            template["spec"]["containers"][0]["env"] += [*added, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]
            return template

        def pod(role, group, address):
            template = with_env(group["template"], RAY_ADDRESS=f"{address}:6379")
            assert template["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] == "true"
            template["metadata"]["name"] = f"{name}-{role}-{os.urandom(3).hex()[:5]}"
            return {"apiVersion": "v1", "kind": "Pod", **template}

        if state is None:
            service = {"clusterIP": "None", "selector": {"distjob/job": name, "distjob/role": "head"}}
            pods = [pod("worker", workers, host) for _ in range(workers["replicas"])]
            self.make(
                job,
                item("v1", "Service", host, spec=service),
                pod("head", cluster["headGroupSpec"], "127.0.0.1"),
                *pods,
            )
            self.write(name, {"jobDeploymentStatus": "Initializing", "startTime": _now()})
        elif state == "Initializing" and all(map(_is_ready, self.site.pods(name))):
            env = {"RAY_DASHBOARD_ADDRESS": f"{host}:8265", "RAY_JOB_SUBMISSION_ID": f"{name}-id"}
            spec = {
                **job["spec"]["submitterConfig"],
                "template": with_env(job["spec"]["submitterPodTemplate"], **env),
            }
            self.make(job, item("batch/v1", "Job", name, spec=spec))
            self.write(name, {"jobDeploymentStatus": "Running"})


@pytest.fixture
def stand_in(kubernetes_site, install_crd):
    """Call it with a class of this module to install its schema and start it."""
    # Kubernetes' garbage collector looks for new kinds every 30 seconds, and until then leaves a deleted job's pods.
    kubernetes_site.clean_up_seconds += 45
    with contextlib.ExitStack() as started:

        def start(controller_class):
            install_crd(controller_class.crd)
            controller = controller_class(kubernetes_site)
            controller.start()
            started.callback(controller.join)
            started.callback(controller.stopped.set)

        yield start
