"""Validation of loaded objects. A checksum shows only that a file is whole, not that it is sound.

The compiled loops and LAPACK do no bounds checking, so every shape and index is checked here first.
`base.py` has the registry. Importing this package registers the checks in the other modules.
"""

from dask_rff.saving.checks import encodings, estimators, layers, maps, predictors
from dask_rff.saving.checks import tabular as tuning

__all__ = ["encodings", "estimators", "layers", "maps", "predictors", "tuning"]
