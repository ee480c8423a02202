"""The formats that a job and its watchers share: variables, messages, the plan and the status files."""
