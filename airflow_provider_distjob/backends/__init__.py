"""The places where a job can run. ``api`` and ``testing`` are public, for backends in other packages."""
