"""A run's state and its folder: starting, resuming and logging."""
