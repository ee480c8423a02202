"""The driver and the actors of an actor pool."""
