"""Keeps to one job per task: the saved record, the state machine over it, and the code that carries out its actions."""
