"""Models that are linear in the features z(x): ridge, other losses, and their cross-validation.

`gram/` sums Z'Z and Y'Z in one pass over the rows. `ridge/` solves from those sums, and `search/`
cross-validates from them. `glm/` minimises any other loss, with one pass for each gradient.
"""
