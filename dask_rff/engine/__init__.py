"""Dask graphs that sample, reduce and map rows, on threads or on a cluster."""
