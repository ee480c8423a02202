"""Moves files between a node and an object store. This ships only with a Ray job, or one that needs to be set up."""
