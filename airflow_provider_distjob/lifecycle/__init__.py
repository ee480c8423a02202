"""Attach or submit, follow, judge, clean up: the same steps on every backend, waiting or deferred. Internal."""
