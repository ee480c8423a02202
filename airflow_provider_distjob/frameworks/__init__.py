"""How each framework's processes find each other. Internal."""

from __future__ import annotations

from airflow_provider_distjob.frameworks import pytorch
from airflow_provider_distjob.frameworks.base import Wiring

WIRINGS: dict[str, Wiring] = {"pytorch": pytorch}
