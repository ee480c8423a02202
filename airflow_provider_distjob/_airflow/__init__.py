"""Every call into Airflow, and every private name of Airflow's. The lifecycle below it imports no Airflow."""
