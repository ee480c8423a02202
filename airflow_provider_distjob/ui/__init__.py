"""The Job tab of a task instance. It is a static page, which reads Airflow's own API with the user's login."""
