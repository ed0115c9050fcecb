"""What a search and a self-tuning model share: once fitted, they stand for their best estimator."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from dask_rff.utils.arrays import Array


class BestEstimatorMixin:
    """Takes its schema from `best_estimator_`, which a subclass sets when it is fitted."""

    best_estimator_: Any

    @property
    def n_features_in_(self) -> int:
        return self._best.n_features_in_

    @property
    def feature_names_in_(self) -> Array:
        return self._best.feature_names_in_

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_
