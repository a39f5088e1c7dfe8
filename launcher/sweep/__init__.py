"""Sweeps: the search space, the scheduler, and the processes that run the trials."""
