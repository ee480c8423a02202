"""Runs jobs on Kubernetes as Indexed Jobs behind a headless Service, which need no controller."""
