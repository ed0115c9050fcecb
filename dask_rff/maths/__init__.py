"""Sums over rows and the solvers that use them, on arrays in memory."""
