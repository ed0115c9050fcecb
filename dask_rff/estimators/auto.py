"""The regressor and the classifier that need no settings."""

from functools import partial
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin

from dask_rff.engine.runner import Progress
from dask_rff.estimators.auto_base import AutoModel
from dask_rff.estimators.by_passes import KernelClassifier, KernelRegressor
from dask_rff.fit.tuning.intervals import Noise
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.saved import saved_as


@saved_as("AutoKernelRegressor")
class AutoKernelRegressor(RegressorMixin, AutoModel):
    """Kernel regression that tunes itself: a raw table goes in, and no setting is needed.

    The model is a smooth Matérn kernel with a length scale for each column, plus sparse trees and
    grids that are chosen on its residuals. Both are learnt on a sample of up to 500,000 rows. Any
    other rows are read once more, and update the grids in up to nine passes out of core.

    Parameters
    ----------
    n_components : "auto" or int
        D, the number of landmarks. "auto" is 12·√N, up to a bound on time and memory.
    loss : "squared", "poisson" or "huber"
        As for `KernelRegressor`. Huber's `delta` is set from the held-out residuals.
    categorical : list of column names or positions, optional
        As for `TableEncoder`.
    progress : "auto" or bool
    random_state : int
        Seeds the sample, the folds and the landmarks.

    Attributes
    ----------
    best_estimator_ : KernelRegressor
        It predicts as this model does, and can be saved alone. Its `coef_` and its settings are
        those of the smooth part, so a refit has no trees or grids.
    grids_ : pandas.DataFrame
        The `columns` that grids cut, their number of `cells`, and their `share` of the grids' gain.
    feature_importances_ : array of p
        Each input column's share of `importance` on the sample.
    validation_ : dict
        The `metric`, its `score` on `n_rows` held-out rows, a `constant` prediction's, and the
        `split`: "random", "groups", "time" or "given".

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import AutoKernelRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(150, 3))
    >>> model = AutoKernelRegressor().fit(X, np.sin(2 * X[:, 1]) + rng.normal(0, 0.1, 150))
    >>> int(model.feature_importances_.argmax()), model.predict_interval(X).shape
    (1, (150, 2))
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        loss: str = "squared",
        categorical: Any = None,
        progress: Progress = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.loss = loss
        self.categorical = categorical
        self.progress = progress
        self.random_state = random_state

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return R², in one pass that gathers no rows."""
        return self._best.score(X, y, sample_weight)

    def predict_interval(self, X: Data, coverage: float = 0.9) -> Any:
        """Return bounds for a new observation of each row, whose width follows the local noise.

        Parameters
        ----------
        X : table, path or array of N×p
        coverage : float
            The share of new observations that fall inside, if they are like those of the fit.

        Returns
        -------
        array of N×2
            The lower and upper bounds; lazy for a lazy X.
        """
        return self._intervals(X, coverage, Noise.bounds_of, 2)

    def _predict_with_interval(self, X: Data, coverage: float = 0.9) -> Any:
        """Return the predictions and then their bounds (N×3), at the cost of the bounds alone."""
        return self._intervals(X, coverage, Noise.intervals, 3)

    def _intervals(self, X: Data, coverage: float, function: Any, width: int) -> Any:
        if not 0 < arguments.number("coverage", coverage) < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9; got {coverage}.")
        best = self._best
        self._noise.require(coverage)
        return best._map_rows(
            best._open(X), partial(function, self._noise, best._routed(), coverage), (width,)
        )

    def _final(self, features: Any, alpha: Any, delta: Any) -> Any:
        return KernelRegressor(
            features, loss=self.loss, alpha=alpha, delta=delta, progress=self.progress
        )


@saved_as("AutoKernelClassifier")
class AutoKernelClassifier(ClassifierMixin, AutoModel):
    """Kernel logistic regression that tunes itself, as `AutoKernelRegressor` does, by log loss.

    Parameters
    ----------
    n_components, categorical, progress, random_state
        As for `AutoKernelRegressor`.
    class_weight : None, "balanced" or a dict from labels to weights
        As for `KernelClassifier`. It counts in the held-out loss too.

    Attributes
    ----------
    best_estimator_ : KernelClassifier
    classes_ : array of labels
    feature_importances_, grids_, validation_
        As for `AutoKernelRegressor`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dask_rff import AutoKernelClassifier
    >>> X, y = load_iris(return_X_y=True, as_frame=True)
    >>> AutoKernelClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        class_weight: Any = None,
        categorical: Any = None,
        progress: Progress = "auto",
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.class_weight = class_weight
        self.categorical = categorical
        self.progress = progress
        self.random_state = random_state

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the accuracy, in one pass that gathers no rows."""
        return self._best.score(X, y, sample_weight)

    def predict_proba(self, X: Data) -> Any:
        """Return the probability of each class (N×P); lazy for a lazy X."""
        return self._best.predict_proba(X)

    def decision_function(self, X: Data) -> Any:
        """Return each class's score (N×P), or for two classes the log odds of the second (N)."""
        return self._best.decision_function(X)

    @property
    def classes_(self) -> Array:
        return self._best.classes_

    def _final(self, features: Any, alpha: Any, delta: Any) -> Any:
        return KernelClassifier(
            features, alpha=alpha, class_weight=self.class_weight, progress=self.progress
        )
