import logging

from airflow_provider_distjob._airflow.services import AirflowServices

SERVICES = AirflowServices(logging.getLogger("distjob"))
