"""Supervises a whole job, on backends that have no controller to do so: this machine and Ray."""
