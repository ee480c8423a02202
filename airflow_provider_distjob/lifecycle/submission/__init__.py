"""One job per task: the saved record, the state machine over it, and what carries its actions out."""
