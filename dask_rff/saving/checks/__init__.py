"""Validation of loaded objects. A checksum shows only that a file is whole, not that it is sound.

The compiled loops and LAPACK do no bounds checking, so every shape and index is checked here first.
`base.py` has the registry. Importing this package registers the checks that all models share. Those
of a family are imported with the first of its objects, so a model loads no other family's code.
"""

from dask_rff.saving.checks import encodings, estimators, maps, predictors

__all__ = ["encodings", "estimators", "maps", "predictors"]
