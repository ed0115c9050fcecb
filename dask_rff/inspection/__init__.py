"""Explanations of a fitted model: permutation importance and additive contributions."""
