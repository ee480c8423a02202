"""The kinds of Kubernetes object that a job can be."""

from __future__ import annotations

from airflow_provider_distjob.backends.kubernetes.kinds.base import Controlled, Kind
from airflow_provider_distjob.backends.kubernetes.kinds.indexed_jobs import IndexedJobs
from airflow_provider_distjob.backends.kubernetes.kinds.mpi_job import MPIJob
from airflow_provider_distjob.backends.kubernetes.kinds.mx_job import MXJob
from airflow_provider_distjob.backends.kubernetes.kinds.pytorch_job import PyTorchJob
from airflow_provider_distjob.backends.kubernetes.kinds.spark_application import SparkApplication
from airflow_provider_distjob.backends.kubernetes.kinds.tf_job import TFJob
from airflow_provider_distjob.backends.kubernetes.kinds.train_job import TrainJob
from airflow_provider_distjob.backends.kubernetes.kinds.training_job import TrainingJob
from airflow_provider_distjob.backends.kubernetes.kinds.volcano_job import VolcanoJob
from airflow_provider_distjob.exceptions import InvalidJobError
from airflow_provider_distjob.spec import Framework, JobRef
from airflow_provider_distjob.spec.fields import nearest, squeezed
from airflow_provider_distjob.spec.job import JobSpec

__all__ = ["BY_NAME", "CONTROLLED", "PLAIN", "Controlled", "Kind", "chosen_for", "kind_of"]

PLAIN = IndexedJobs()
# For a wiring, the first that takes it is the native one.
CONTROLLED: tuple[Controlled, ...] = (
    *(PyTorchJob(), TFJob(), MXJob(), MPIJob(), SparkApplication()),
    *(VolcanoJob(), TrainJob(), TrainingJob()),
)
BY_NAME: dict[str, Kind] = {kind.name: kind for kind in (PLAIN, *CONTROLLED)}


def kind_of(ref: JobRef) -> Kind:
    return BY_NAME[ref.location.get("kind", PLAIN.name)]


def chosen_for(spec: JobSpec, default: str) -> Kind:
    """``default`` is the deployment's, for a job that names no kind."""
    if manifest := spec.options.manifest:
        for kind in CONTROLLED:
            if (kind.resource.api_version, kind.api_kind) == (manifest.get("apiVersion"), manifest.get("kind")):
                return kind
        raise InvalidJobError("manifest is not of a supported kind. Give the manifest itself as the job.")
    asked = spec.options.kubernetes_kind or default or ("native" if spec.framework is Framework.VOLCANO else "Job")
    word, _, variant = asked.partition("/")
    fitting = [kind for kind in CONTROLLED if kind.wirings is None or spec.wiring in kind.wirings]
    by_word = {squeezed(name): kind for name, kind in {**BY_NAME, "Volcano": BY_NAME["VolcanoJob"]}.items()}
    by_word["native"] = BY_NAME["TrainingJob"] if spec.framework is Framework.ET else fitting[0]
    chosen = by_word.get(squeezed(word))
    if chosen is None or (variant and not isinstance(chosen, TrainJob)):
        raise InvalidJobError(f"kubernetes_kind is {asked!r}, which is unknown; {nearest(word, [*BY_NAME, 'native'])}")
    if chosen is not PLAIN and chosen not in fitting:
        names = ", ".join(kind.name for kind in (PLAIN, *fitting))
        raise InvalidJobError(
            f"kubernetes_kind is {asked!r}, which cannot hold this {spec.framework} job. Use {names}."
        )
    return chosen
