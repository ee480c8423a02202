"""This file is copied to the front of a job's ``PYTHONPATH``, so every Python in the job runs it at start-up."""

import importlib.machinery
import importlib.util
import os
import sys


def _prepare() -> None:
    from airflow_provider_distjob.runtime.protocol import redaction
    from airflow_provider_distjob.runtime.ranks import (
        commits,
        identity,
        labelling,
        launcher_hooks,
        loopback,
        mpi_variables,
        process_group,
        script_hooks,
        tracking_runs,
        trainer_metrics,
    )

    redaction.job_redactor()  # Read the secrets now, before the job can remove them from its environment.
    mpi_variables.copy_to_standard_names()
    is_launched = identity.settle() and "DISTJOB_HOSTS" not in os.environ
    is_rank = identity.claim_rank()
    loopback.keep_torch_on_loopback()
    launcher_hooks.install()
    commits.commit_when_trainers_save()
    trainer_metrics.install()
    tracking_runs.install()
    process_group.report_use_of_torch(is_rank=is_rank)
    if is_launched:
        labelling.label_output_shared_by_launcher(identity.current().rank)
    if is_rank:
        script_hooks.install(is_launched=is_launched)


def _prepare_ray_worker() -> None:
    """Give a Ray worker process the home folder, variables and secrets that its driver has."""
    # On a cluster that the job started, the worker has inherited what belongs to the driver's process alone.
    for name in ("DISTJOB_RANK", "DISTJOB_OUTPUT"):
        os.environ.pop(name, None)
    if "DISTJOB_REAL_HOME" in os.environ:
        os.environ["HOME"] = os.environ["DISTJOB_REAL_HOME"]
    if "DISTJOB_SETUP_PROBLEM" in os.environ:
        print(f"[distjob] {os.environ['DISTJOB_SETUP_PROBLEM']}", file=sys.stderr)
    shipped = os.path.join(os.path.dirname(__file__), "distjob_env.json")
    if os.path.isfile(shipped):
        import json

        with open(shipped) as file:
            given = json.load(file)
        # The job's own PYTHONPATH must not replace Ray's, which leads to this package.
        paths = [os.environ.get("PYTHONPATH"), given["workers"].get("PYTHONPATH")]
        os.environ.update({**given["workers"], **given["secrets"]} if given["workers"] else {})
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # These keys are only for the driver and its uploader.
    for name in ("DISTJOB_CHECKPOINT_STORE", "DISTJOB_ITEMS_STORE", "DISTJOB_OUTPUT_STORE"):
        os.environ.pop(name, None)


def _run_shadowed_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if os.path.basename(getattr(sys, "argv", [""])[0]) == "default_worker.py":
        _prepare_ray_worker()
    # A job may well start a Python that is too old for this package.
    if sys.hexversion >= 0x03090000 and "DISTJOB_NONCE" in os.environ:
        _prepare()
    _run_shadowed_sitecustomize()
