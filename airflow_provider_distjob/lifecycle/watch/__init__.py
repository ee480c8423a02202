"""Watches a job until it ends, enforces its time limits and works out the verdict."""
