"""Copied to the top of a job's path, where each Python of the job runs it at start-up."""

import importlib.machinery
import importlib.util
import os
import sys


def _prepare() -> None:
    from airflow_provider_distjob.runtime import labelling, launched, loopback, redaction, script_rank

    redaction.own_redactor()  # Before the job can take its secrets out of the environment.
    launched.adopt_launchers_numbers()
    loopback.keep_torch_on_loopback()
    labelling.label_output_shared_by_launcher()
    script_rank.watch_if_this_is_a_rank()


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # A job may well start a Python that is too old for this package.
    if sys.hexversion >= 0x03090000 and "DISTJOB_NONCE" in os.environ:
        _prepare()
    _run_the_one_that_this_hides()
