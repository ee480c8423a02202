"""Submits, watches, resizes and cleans up jobs, with the same code on every backend, waiting or deferred. Internal."""
