"""The Job tab."""
