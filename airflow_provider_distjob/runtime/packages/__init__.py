"""Installs packages on a node. This ships only with a Ray job, or with a job that needs to be set up."""
