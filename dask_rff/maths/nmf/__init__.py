"""Signed non-negative matrix factorisation with covariates."""
