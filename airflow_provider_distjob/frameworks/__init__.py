"""One module for each framework, named as in ``spec.Framework``, with its definition as ``FRAMEWORK``. Internal."""

import importlib

from airflow_provider_distjob.frameworks.api import FrameworkDefinition


def definition_of(name: str) -> FrameworkDefinition:
    definition: FrameworkDefinition = importlib.import_module(f"{__name__}.{name}").FRAMEWORK
    return definition
