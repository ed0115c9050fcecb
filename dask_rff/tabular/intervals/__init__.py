"""Normalised split-conformal prediction intervals."""
