"""The judge's end of the processes that run users' code."""
