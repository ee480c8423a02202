"""Builds a job's Kubernetes objects. ``pod.py`` builds the pod template."""
