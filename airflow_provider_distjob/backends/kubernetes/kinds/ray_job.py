"""KubeRay's RayJob: a Ray cluster, and a submitter that hands it the entry point and prints the driver's log.

In a RayJob that we render, the submitter's pod joins the cluster and runs the driver itself. Its log and its exit code
then outlast the cluster, which KubeRay removes as soon as the job ends.
"""

from collections.abc import Mapping
from dataclasses import replace

from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.client.rest import Object, Resource
from airflow_provider_distjob.backends.kubernetes.kinds import base
from airflow_provider_distjob.backends.kubernetes.status.views import STOPPED_BY_USER, Condition, time_of
from airflow_provider_distjob.frameworks.roles import Role
from airflow_provider_distjob.spec.fields import without_empty

_SUBMITTER_CONTAINER = "ray-job-submitter"
_MESSAGE_LINES = 30
_DRIVER, _HEAD, _WORKER = "driver", "head", "worker"
_RAY_VERSION = "2.52.0"
"""KubeRay reads the version only to learn whether Ray is new enough for tokens. The pods check the real one."""


class RayJobKind(base.ControllerKind):
    name = "RayJob"
    controller = "KubeRay"
    resource = Resource("rayjobs", "ray.io")
    reports_failed_pods = has_unlabelled_pods = outlives_its_work = True
    takes_volcano = has_ttl = False
    host_pattern = "-head-svc"
    newer_fields = tuple(
        base.NewerField(
            f"spec.rayClusterSpec.authOptions{field}", "Ray's token authentication needs KubeRay 1.6 or later."
        )
        for field in ("", ".secretName")
    )

    def host(self, job: str, role: str, number: int | str) -> None:
        return None

    def with_controller_roles(self, roles: list[Role]) -> list[Role]:
        return [*roles, replace(roles[0], name=_HEAD, command=None, runs_function=False, decides=False, settings={})]

    def secret_files(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        return {"auth_token": files["job-key"]}

    def spec(self, job: base.WorkloadInput) -> Object:
        templates = {role.name: template for role, template in job.pods}
        for template in (templates[_HEAD], templates[_WORKER]):
            template["metadata"]["annotations"]["ray.io/overwrite-container-cmd"] = "true"
            # KubeRay's own probes need wget, and would kill a pod that is still installing its requirements.
            always = {"exec": {"command": ["/bin/sh", "-c", ":"]}, "timeoutSeconds": 10}
            container = template["spec"]["containers"][0]
            container.update({"livenessProbe": always, "readinessProbe": always, **container})
        workers = dict.fromkeys(["replicas", "minReplicas", "maxReplicas"], job.spec.workers)
        return {
            "submissionMode": "K8sJobMode",
            "submitterPodTemplate": templates[_DRIVER],
            "submitterConfig": {"backoffLimit": 0},
            "shutdownAfterJobFinishes": True,
            "rayClusterSpec": {
                "rayVersion": _RAY_VERSION,
                "authOptions": {"mode": "token", "secretName": names.secret(job.name)},
                "headGroupSpec": {"rayStartParams": {}, "template": templates[_HEAD]},
                "workerGroupSpecs": [
                    {"groupName": _WORKER, **workers, "rayStartParams": {}, "template": templates[_WORKER]}
                ],
            },
            **without_empty({"activeDeadlineSeconds": job.deadline, "suspend": job.waits_for_kueue}),
        }

    def replica_specs(self, spec: Object) -> list[base.ReplicaSpec]:
        mode, roles = spec.get("submissionMode") or "K8sJobMode", []
        if mode == "K8sJobMode" and spec.get("submitterPodTemplate"):
            labels = base.value_at(spec, "submitterPodTemplate.metadata.labels") or {}
            role = _DRIVER if labels.get(names.ROLE_LABEL) == _DRIVER else names.UNLABELLED_ROLE
            roles.append(base.replica_spec(role, {"template": spec["submitterPodTemplate"]}))
        elif mode == "K8sJobMode":
            roles.append(base.ReplicaSpec(names.UNLABELLED_ROLE, 1, {}, _SUBMITTER_CONTAINER))
        # A cluster that is selected is not ours to watch.
        roles += [] if spec.get("clusterSelector") else self._cluster(spec["rayClusterSpec"], mode)
        # A submitter can exit with 0 however the job has ended, so a pod that still runs is never taken for done.
        return [role._replace(has_other_work=True) for role in roles]

    def _cluster(self, spec: Object, mode: str) -> list[base.ReplicaSpec]:
        head = base.replica_spec("head", spec["headGroupSpec"], decides=mode != "K8sJobMode")
        roles = [head._replace(container=_SUBMITTER_CONTAINER) if mode == "SidecarMode" else head]
        for group in spec.get("workerGroupSpecs") or ():
            workers = base.replica_spec(group["groupName"], group, decides=False)
            name = f"{workers.role}-group" if workers.role in ("head", names.UNLABELLED_ROLE) else workers.role
            pods = workers.replicas * base.count(group, "numOfHosts")
            roles.append(workers._replace(role=name, replicas=pods, expendable=True, is_numbered=False))
        return roles

    def time_to_live_fields(self, spec: Object) -> list[tuple[Object, str]]:
        """``ttlSecondsAfterFinished`` removes only the cluster. A deletion rule can remove the RayJob itself."""
        rules = base.value_at(spec, "deletionStrategy.deletionRules") or ()
        conditions = [rule["condition"] for rule in rules if rule.get("policy") == "DeleteSelf"]
        for condition in conditions:
            condition.setdefault("ttlSeconds", 0)
        return [(condition, "ttlSeconds") for condition in conditions]

    def read(self, item: Object) -> base.ControllerStatus:
        status = item.get("status") or {}
        phase, result = status.get("jobDeploymentStatus", ""), status.get("jobStatus", "")
        # After a failure, the message goes on with the last 20,000 characters of the driver's log.
        headline, *log = status.get("message", "").strip().splitlines() or [""]
        message = "\n  ".join([headline.partition(", last available logs")[0], *log[-_MESSAGE_LINES:]])
        reason = STOPPED_BY_USER if result == "STOPPED" else status.get("reason", "")
        ending = Condition(reason, message, time_of(status.get("endTime") or status.get("startTime")) or 0)
        has_succeeded = (phase, result) == ("Complete", "SUCCEEDED")
        began = base.value_at(status, "rayJobInfo.startTime") or status.get("startTime")
        return base.ControllerStatus(
            ending if has_succeeded else None,
            ending if phase in ("Complete", "Failed", "ValidationFailed") and not has_succeeded else None,
            suspended=bool(item["spec"].get("suspend")),
            note=headline or (phase and f"KubeRay says that it is {phase}"),
            running_since=time_of(began) if result == "RUNNING" else None,
        )
