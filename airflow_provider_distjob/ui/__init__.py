"""The Job tab of a task instance: a static page that reads Airflow's REST API with the user's login."""
