"""Chooses a job's first size, resizes jobs and clusters, and waits for capacity."""
