"""The base of `GramSearchCV` and the self-tuning models, which delegate to their best estimator."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from dask_rff.utils.arrays import Array


class BestEstimatorMixin:
    """Reports the input columns of `best_estimator_`, which a subclass sets when it is fitted."""

    # A regressor or a classifier. Each subclass knows which methods it has.
    best_estimator_: Any

    @property
    def n_features_in_(self) -> int:
        return self._best.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        return self._best.feature_names_in_

    @property
    def _best(self) -> Any:
        """`best_estimator_`. Before a fit, this raises scikit-learn's NotFittedError."""
        # scikit-learn's check is slow, so it is called only if it will fail.
        if "best_estimator_" not in vars(self):
            check_is_fitted(self, "best_estimator_")
        return self.best_estimator_
