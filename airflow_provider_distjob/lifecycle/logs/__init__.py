"""Reads a job's logs, shows their lines in the task's log and extracts the messages in them."""
