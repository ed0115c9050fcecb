"""What a loaded object must satisfy. A checksum shows only that its file is whole.

Compiled loops and LAPACK check no index, so every shape and index is checked here first.
Importing this package registers the checks of each kind.
"""

from dask_rff.saving.checks import encodings, estimators, maps, predictors, tuning

__all__ = ["encodings", "estimators", "maps", "predictors", "tuning"]
