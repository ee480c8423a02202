"""Finds the signs that a job which succeeded has not done what was meant."""

from collections.abc import Sequence

from airflow_provider_distjob.lifecycle.progress import Progress
from airflow_provider_distjob.lifecycle.watch.blame import Incident
from airflow_provider_distjob.spec.status import BackendStatus


def warnings_of(status: BackendStatus, progress: Progress, incidents: Sequence[Incident]) -> list[str]:
    primary = {replica.name for replica in status.replicas if replica.decides}
    unnoticed = next((one for one in incidents if one.replica in primary and not one.unconfirmed), None)
    found = [_trained_alone(status, progress.largest_group), unnoticed and _unnoticed_failure(unnoticed)]
    return [*(text for text in found if text), *progress.warnings]


def _trained_alone(status: BackendStatus, largest_group: int | None) -> str:
    deciding = [replica for replica in status.replicas if replica.decides]
    ranks = sum(len(replica.ranks) for replica in deciding) or len(deciding)
    if largest_group is None or largest_group >= ranks or ranks == 1:
        return ""
    if largest_group > 1:
        return (
            f"The job has {ranks} ranks, but its largest process group had {largest_group}, so its nodes may have "
            "trained apart. Look for a launcher flag such as --standalone or --nnodes=1."
        )
    return (
        f"The job's {ranks} ranks imported torch but never formed a process group to train in, so each worked alone. "
        "To train them as one, call torch.distributed.init_process_group(). On CPUs, Hugging Face's Trainer needs "
        "use_cpu=True, Accelerate needs cpu=True, and Lightning needs devices and num_nodes."
    )


def _unnoticed_failure(incident: Incident) -> str:
    who = incident.replica if incident.rank is None else f"Rank {incident.rank}"
    return (
        f"{who} failed with {incident.summary or f'exit code {incident.exit_code}'}, but its command exited with "
        "code 0, so the job counts as a success. If a pipe or a later command hid the failure, use bash with "
        "set -eo pipefail."
    )
