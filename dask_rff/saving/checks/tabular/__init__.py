"""Load-time checks of the self-tuning models. Importing this package registers them."""

# The checks of layers rely on those of the predictor, which must be registered first.
from dask_rff.saving.checks.tabular import predictors  # isort: skip
from dask_rff.saving.checks.tabular import estimators, forecasts, layers

__all__ = ["estimators", "forecasts", "layers", "predictors"]
