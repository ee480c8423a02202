"""Code that runs inside a Ray cluster."""
