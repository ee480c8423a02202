"""Extracts a function and what it uses from the DAG file, so that it can run without Airflow or the DAG.

``source_file`` lists the file's statements, and ``tracing`` finds their effects, with ``trace_state`` and
``following``. ``selection``, ``settings`` and ``on_demand`` choose among the statements, and ``assembly`` writes the
module. ``extractor`` runs those steps.
"""

from airflow_provider_distjob.builders.shipping.call import ship_actor, ship_function
from airflow_provider_distjob.builders.shipping.unpickling import install_finder

# Every task of a DAG file that has a job imports this package, and any of them may load what the job has pickled.
install_finder()

__all__ = ["ship_actor", "ship_function"]
