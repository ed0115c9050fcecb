"""Sums over rows, LAPACK and compiled kernels, on arrays in memory."""
