"""The files that an actor pool reads and writes. Only the modules for Arrow data import pyarrow."""
