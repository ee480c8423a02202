"""Gives each pod of a job its address, and works out the variables of pods that cannot run the node agent."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from airflow_provider_distjob.backends.api import Submission
from airflow_provider_distjob.backends.kubernetes import names
from airflow_provider_distjob.backends.kubernetes.kinds import kind_of
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.frameworks.layout import LOOPBACK, Address, RolePlan, RoleReplica
from airflow_provider_distjob.runtime.protocol.plan import Plan
from airflow_provider_distjob.spec.job import JobSpec
from airflow_provider_distjob.spec.options import MAX_TEXT_BYTES

PORT = 29500
RENDEZVOUS_PORT = 29499
DEFAULT_PYTHON = "python3"


class IndexedValue(NamedTuple):
    """A value that differs from pod to pod only by a number: the pod's index, plus ``first``."""

    before: str
    first: int
    after: str


def plan_with_addresses(submission: Submission) -> Plan:
    spec, job, kind = submission.spec, submission.ref.submission, kind_of(submission.ref)
    plan = submission.plan(spec.python or DEFAULT_PYTHON, names.FILES, f"{names.SCRATCH}/cache", heals=kind.heals)
    pods = sum(role.replicas for role in spec.roles)
    is_alone = pods == 1 and not plan.elastic
    ports = {role.name: role.port or PORT for role in spec.roles}
    plan = plan.with_addresses(
        lambda one: (LOOPBACK if is_alone else kind.host(job, one.role.name, one.number) or "", ports[one.role.name])
    )
    first = [plan.processes(RoleReplica(role, 0))[0] for role in plan.roles]
    if any(len(value) > MAX_TEXT_BYTES for process in first for value in process.env.values()):
        raise InvalidJobError(f"The job has {pods:,} nodes, whose addresses do not fit in one variable. Use fewer.")
    if elastic := plan.elastic:
        if not all(one.argv for one in first):
            raise InvalidJobError("An elastic job needs a command for every role, not an entry point. Give one.")
        own = Address(kind.host(job, elastic.role, "#") or "", plan.addresses[elastic.role][0].port)
        leader = plan.addresses[spec.master_role.name][0].host
        return dataclasses.replace(
            plan.with_own_address(own, Address("", RENDEZVOUS_PORT)),
            rendezvous_address=Address(leader, RENDEZVOUS_PORT),
        )
    # The rendezvous needs every pod, with Python in each. If pods share an image, all have Python or none has.
    is_wanted = bool(len({role.image for role in spec.roles}) == 1 or spec.function or plan.has_stages or plan.setup)
    if spec.definition.has_replaceable_workers:
        # They find their head by themselves, and meet only to agree on the versions of packages.
        is_wanted = spec.installs_packages
    leader = plan.addresses[spec.roles[0].name][0].host
    has_rendezvous = pods > 1 and leader and is_wanted and needs_all_pods(spec) and all(one.argv for one in first)
    if plan.has_stages and not has_rendezvous:
        raise InvalidJobError("role_sequence needs a command for every role, and no min_available. Remove one.")
    return dataclasses.replace(plan, rendezvous_address=Address(leader, RENDEZVOUS_PORT) if has_rendezvous else None)


def needs_all_pods(spec: JobSpec) -> bool:
    return spec.options.min_available in (None, sum(role.replicas for role in spec.roles))


def framework_env(plan: Plan, role: RolePlan) -> dict[str, str | IndexedValue]:
    """The framework's variables for a role with one process, for a pod that knows its index but has no Python."""
    envs = [plan.processes(RoleReplica(role, number))[0].env for number in range(min(role.replicas, 2))]
    return {name: _pattern([env[name] for env in envs]) for name in envs[0]}


def _pattern(values: Sequence[str]) -> str | IndexedValue:
    if len(set(values)) == 1:
        return values[0]
    own, next_pods = (re.split(r"(\d+)", value) for value in values)
    at = next(place for place, piece in enumerate(own) if piece != next_pods[place])
    return IndexedValue("".join(own[:at]), int(own[at]), "".join(own[at + 1 :]))
