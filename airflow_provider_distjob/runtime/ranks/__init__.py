"""Code that runs inside a rank's own process: the public functions, the function runner and start-up hooks."""
