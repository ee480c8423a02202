"""Works out a job's status from its Jobs and pods."""

from collections.abc import Iterable, Sequence
from typing import Any

from airflow_provider_distjob.backends.kubernetes.status import (
    disruptions,
    elastic,
    healing,
    outcomes,
    pending,
    ray_cluster,
)
from airflow_provider_distjob.backends.kubernetes.status.views import EventView, JobView, PodView, RoleRecord
from airflow_provider_distjob.runtime.protocol import exit_codes
from airflow_provider_distjob.spec.status import BackendStatus, JobState, ReplicaStatus, Stop


def status_of(
    jobs: Sequence[JobView],
    every_pod: Sequence[PodView],
    source: pending.Warnings | None,
    now: float,
    evictions: Sequence[EventView] = (),
) -> BackendStatus:
    """``every_pod`` includes deleted pods that were seen earlier, and ``source`` gives the warning events."""
    busy = [pod for pod in every_pod if not pod.has_ended and not outcomes.is_on_silent_node(pod, now)]
    if not jobs:
        if not busy:
            return BackendStatus(state=JobState.MISSING)
        outcome = JobState.CANCELLED if any(pod.delete_due_at is None for pod in busy) else None
        reason = "its Job was deleted outside Airflow"
        return BackendStatus(state=JobState.STOPPING, reason=reason, pending_outcome=outcome)

    pods, suspended_pods = disruptions.split_by_suspension(jobs, every_pod)
    pods = outcomes.with_final_crashes(jobs[0], pods)
    current = {pod.replica: pod for pod in sorted(pods, key=lambda pod: pod.created_at)}
    fields, holder = _common_fields(jobs, current), elastic.size_holder(jobs)
    if holder and holder.size:
        fields["elastic"] = elastic.report(holder, holder.size, current, source, now)
    if jobs[0].record.replaces_workers:
        fields.update(ray_cluster.start_times(jobs[0].record, pods))
        own = ray_cluster.ending(jobs, pods, current, now)
        own = disruptions.preemption(jobs, pods, suspended_pods, (), own) or own
    elif holder and holder.size and holder.record.heals:
        fields.update(healing.start_times(pods))
        own = healing.ending(jobs, holder, holder.size, current, now)
        own = own or disruptions.preemption(jobs, pods, suspended_pods, evictions, None)
    else:
        if holder and holder.size:
            current = elastic.members(holder, holder.size, current)
            pods = list(current.values())
        if holder and holder.size and holder.size.leader_replica:
            own = elastic.ending(jobs, current, now)
        elif jobs[0].controller:
            own = outcomes.of_resource(jobs[0], pods, current, now)
        else:
            own = outcomes.of_jobs(jobs, list(current.values()), now)
        own = disruptions.preemption(jobs, pods, suspended_pods, evictions, own) or own
    requested = next((stop for job in jobs if (stop := job.stop)), None)
    stop = own if own and own.ending is JobState.SUCCEEDED else requested or own
    if stop and stop.ending is JobState.SUCCEEDED:
        # A server or sidecar that still runs is stopped when the task has read the result, or else stops itself.
        ends = [one.finished_at.timestamp() for one in fields["replicas"] if one.decides and one.finished_at]
        finished_at = max(ends, default=jobs[0].finished_at or now)
        return BackendStatus(state=JobState.SUCCEEDED, finished_at=finished_at, **fields)
    if stop:
        fields.update(reason=stop.reason, limit=stop.limit, origin=stop.origin)
        if not busy and all(map(_makes_no_more_pods, jobs)):
            return BackendStatus(state=stop.ending, finished_at=max(job.finished_at or now for job in jobs), **fields)
        needs_stopping = _needs_stopping(jobs, stop, pods, busy, now)
        return BackendStatus(state=JobState.STOPPING, pending_outcome=stop.ending if needs_stopping else None, **fields)

    if fields["started_at"]:
        return BackendStatus(state=JobState.RUNNING, **fields)
    is_replacing_a_pod = jobs[0].record.controller_decides and any(pod.started_at for pod in every_pod)
    if is_replacing_a_pod:
        # The controller is replacing a pod of a job that may have run for days, so its queue time starts again.
        changes = [time for pod in every_pod for time in (pod.created_at, pod.delete_asked_at) if time]
        fields["submitted_at"] = max(fields["submitted_at"], *changes)
    wait = pending.explain(jobs, [pod for pod in current.values() if not pod.gone], source, now)
    return BackendStatus(
        state=JobState.STARTING if fields["placed_at"] else JobState.QUEUED,
        reason=wait.reason,
        pending_outcome=JobState.FAILED if wait.hopeless else None,
        is_requeued=is_replacing_a_pod or any(job.was_suspended_after_admission for job in jobs),
        **fields,
    )


def depends_on_the_clock(jobs: Sequence[JobView], pods: Sequence[PodView], status: BackendStatus) -> bool:
    """Whether the status can change with no change to any object."""
    if any(not pod.has_ended and (pod.exit or pod.delete_due_at) for pod in pods):
        return True
    awaits_controller = any(
        job.controller and (job.finished_at or job.deadline_at or any(p.exit or p.waiting for p in pods))
        for job in jobs
    )
    return status.state is JobState.STOPPING or awaits_controller or not all(job.claimed for job in jobs)


def _makes_no_more_pods(job: JobView) -> bool:
    return bool(job.failure or job.finished_at or job.deleting or (job.suspended and job.stop_text))


def _needs_stopping(
    jobs: Sequence[JobView], stop: Stop, pods: Sequence[PodView], busy: Sequence[PodView], now: float
) -> bool:
    """Whether a job that cannot succeed any more would keep its machines unless the task stops it."""
    if jobs[0].controller or elastic.size_holder(jobs):
        if all(map(_makes_no_more_pods, jobs)) and all(pod.delete_due_at for pod in busy):
            return False
        times = [pod.exit.time if pod.exit else pod.delete_asked_at for pod in pods if pod.exit_code != 0]
        since = min(filter(None, [*times, jobs[0].finished_at]), default=0)
        stays_anyway = stop.ending is JobState.PREEMPTED or jobs[0].record.replaces_workers
        return stays_anyway or now > since + outcomes.CONTROLLER_SECONDS
    left_alone = [job for job in jobs if not (job.stop_text or _makes_no_more_pods(job))]
    # The Job controller ends a failed Job and keeps the failed pod for its log, but does not stop the other roles.
    if left_alone and (len(left_alone) < len(jobs) or stop.ending is JobState.CANCELLED):
        return any(job.failure or job.stop_text for job in jobs) or stop.ending is not JobState.FAILED
    if any(job.stop_text for job in jobs):
        return False
    return stop.ending is JobState.PREEMPTED or any(outcomes.is_kept_by_sidecar(pod, now) for pod in busy)


def _common_fields(jobs: Sequence[JobView], pods: dict[str, PodView]) -> dict[str, Any]:
    record, replicas, done = jobs[0].record, [], set()
    own = {role.name: (role, job.completed_indexes) for job in jobs for role in job.roles}
    holder = elastic.size_holder(jobs)
    size = holder and holder.size
    for role, completed in (own.get(role.name, (role, set())) for role in record.roles):
        if not role.is_numbered:
            replicas += [_replica(role, pod.replica, 0, pod, False) for pod in pods.values() if pod.role == role.name]
            continue
        # A controller may replace a pod by one with a higher number.
        extra = {int(number) for name in pods if (number := name.removeprefix(f"{role.name}-")).isdecimal()}
        for index in sorted({*range(role.replicas), *extra}):
            name = f"{role.name}-{index}"
            replicas.append(_replica(role, name, index, pods.get(name), index in completed))
            code = pods[name].exit_code if name in pods else None
            if size and size.leader_replica and code and not exit_codes.is_lost_node(code):
                # The code says whose failure it is. The first pod ends last, when it may be in deletion already.
                replicas[-1] = replicas[-1].model_copy(update={"stopped": code in exit_codes.ENDED_WITH_JOB})
            if size and role.name == record.growing and index >= role.replicas:
                # A removed node stays in the list, so that its log can still be read.
                replicas[-1] = replicas[-1].model_copy(update={"ranks": (), "decides": False, "stopped": True})
            if index in completed or role.expendable:
                done.add(replicas[-1].name)

    if record.replaces_workers:
        lost = {name for name, pod in pods.items() if ray_cluster.is_lost_worker(record, pod)}
        replicas = [one.model_copy(update={"stopped": True}) if one.name in lost else one for one in replicas]

    # Some pods need not exist: one that has succeeded may be garbage-collected, and a stopped job has few left.
    is_over = any(job.failure or job.stop_text for job in jobs)
    expected = set() if is_over else {replica.name for replica in replicas} - done
    expendable = record.expendable_roles
    needed = [pod for pod in pods.values() if pod.role not in expendable]
    if holder and size and size.revision:
        # The job was running before it was resized, so its start times are those of its first pods.
        needed, expected = [pod for pod in needed if not pod.index], set()

    def when_all(times: Iterable[float | None]) -> float | None:
        known = sorted(time for time in times if time)
        if not record.roles:
            return jobs[0].running_since
        if record.fewest_pods and not (size and size.revision) and len(known) >= record.fewest_pods:
            return known[record.fewest_pods - 1]
        return known[-1] if known and len(known) == len(needed) and expected <= pods.keys() else None

    queued_at = [job.conditions["Suspended"].time for job in jobs if "Suspended" in job.conditions]
    return {
        "replicas": replicas,
        "submitted_at": max(queued_at, default=0) or max(job.resumed_at or job.created_at for job in jobs),
        "placed_at": when_all(pod.scheduled_at for pod in needed),
        "started_at": when_all(pod.started_at if pod.has_met_peers or is_over else None for pod in needed),
        "links": _links(jobs[0], pods),
    }


def _links(job: JobView, pods: dict[str, PodView]) -> dict[str, str]:
    replica, address = job.record.tensorboard or ("", "")
    if replica not in pods:
        return {}
    namespace, port = job.record.ref.location["namespace"], address.rpartition(":")[2]
    return {
        "TensorBoard": f"http://{address}/",
        "TensorBoard, from outside the cluster": f"kubectl -n {namespace} port-forward {pods[replica].name} {port}",
    }


def _replica(role: RoleRecord, name: str, index: int, pod: PodView | None, completed: bool) -> ReplicaStatus:
    first = role.first_rank + index * role.ranks_each
    ranks = tuple(range(first, first + role.ranks_each))
    if pod is None:
        return ReplicaStatus(name=name, ranks=ranks, decides=role.decides, exit_code=0 if completed else None)
    code = 1 if pod.exit_code is None and pod.phase == "Failed" else pod.exit_code
    return ReplicaStatus(
        name=name,
        ranks=ranks,
        decides=role.decides,
        host=pod.node,
        has_output=pod.has_output,
        exit_code=128 - code if code and 128 < code < 160 else code,
        finished_at=(pod.exit.time or None) if pod.exit else None,
        stopped=code != 0 and outcomes.was_stopped(pod),
        reason=outcomes.exit_reason(pod),
    )
