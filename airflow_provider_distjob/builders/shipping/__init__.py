"""Extracts a function and what it uses from the DAG file, so that it can run without Airflow or the DAG.

``source_file`` lists the file's statements, ``tracing`` finds their effects, ``selection``, ``settings`` and
``on_demand`` choose among them, and ``assembly`` writes the module. ``extractor`` runs those steps.
"""

from airflow_provider_distjob.builders.shipping.call import ship_actor, ship_function
from airflow_provider_distjob.builders.shipping.unpickling import install_finder

# Every task of a DAG file that has a job imports this package, and any of them may load what the job has pickled.
install_finder()

__all__ = ["ship_actor", "ship_function"]
