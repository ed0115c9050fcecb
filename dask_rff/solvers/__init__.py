"""Coefficients from a summary or from passes, on arrays in memory."""
