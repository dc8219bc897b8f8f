"""Parallel execution of per-file tasks on threads, worker processes or a Dask cluster."""
