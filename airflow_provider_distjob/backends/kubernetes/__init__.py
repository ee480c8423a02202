"""Runs jobs on Kubernetes: by default as Indexed Jobs, which need no controller, or else as a custom resource."""
