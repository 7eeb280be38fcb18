"""The optimality check, which decides a run's status and imports no solver."""
