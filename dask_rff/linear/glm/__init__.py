"""Penalised generalised linear models, fitted by L-BFGS with one pass for each gradient."""
