"""Runs jobs on a Ray cluster, through its HTTP job API."""
