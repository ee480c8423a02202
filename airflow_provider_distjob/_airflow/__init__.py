"""Holds the calls into Airflow and the uses of its private names, so that the lifecycle imports no Airflow."""
