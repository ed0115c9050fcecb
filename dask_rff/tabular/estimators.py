"""The regressor and the classifier that need no settings. `base.py` has what they share."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Literal, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from dask_rff.engine.runner import Progress
from dask_rff.features.nystrom import NystromFeatures
from dask_rff.linear.glm.estimators import KernelClassifier, KernelRegressor
from dask_rff.tabular.base import AutoModel
from dask_rff.tabular.intervals.predictor import predict_intervals, predict_quantiles
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.atomic import atomic
from dask_rff.utils.saved import saved_as


@saved_as("AutoKernelRegressor")
class AutoKernelRegressor(RegressorMixin, AutoModel):
    """Kernel regression that tunes itself: a raw table goes in, and no setting is needed.

    The model is a smooth Matérn kernel with a length scale for each column, plus sparse trees and
    grids that are chosen on its residuals. A table of up to 500,000 rows is fitted in memory. A
    longer one is cut into regions, and Dask's workers fit kernels and trees to all rows of each.

    Parameters
    ----------
    n_components : "auto" or int
        D, the number of landmarks. "auto" is 12·√N, up to a bound on time and memory.
    loss : "squared", "poisson", "huber" or "tweedie"
        As for `KernelRegressor`. Huber's `delta` is set from the held-out residuals.
    power : float
        For the Tweedie loss, above 1 and at most 2, which is the gamma loss.
    categorical : list of column names or positions, optional
        As for `TableEncoder`.
    time_limit : float, optional
        The seconds in which a fit is to end, roughly. The model then depends on the machine.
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
    layers_ : pandas.DataFrame
        The `kind` of each regional layer, its number of `regions`, and its `bytes`.
    feature_importances_ : array of p
        Each input column's share of `importance` on the sample.
    validation_ : dict
        The `metric`, its `score` on `n_rows` held-out rows, a `constant` prediction's, and the
        `split`: "random", "groups", "time" or "given". Of several targets, each has a score. With
        `time`, `naive` is the score of repeating the last season.
    held_out_ : pandas.DataFrame
        The `y`, `prediction` and `weight` of up to 65,536 of those rows, by their `row` number in
        X or in the given validation rows. It is not saved.
    held_out_summary_ : pandas.DataFrame
        For each `output` and bin of ten or more of those rows, from a `threshold` of the prediction
        up: `n_rows`, `weight`, the mean `prediction`, the mean `observed` y and the `rmse`.
    cut_short_ : list of str
        What `time_limit` has cut short.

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
        power: float = 1.5,
        categorical: Sequence[str | int] | None = None,
        time_limit: float | None = None,
        progress: Progress = "auto",
        random_state: object = 0,
    ) -> None:
        self.n_components = n_components
        self.loss = loss
        self.power = power
        self.categorical = categorical
        self.time_limit = time_limit
        self.progress = progress
        self.random_state = random_state

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return R², in one pass that gathers no rows."""
        return self._best.score(X, y, sample_weight)

    def predict_interval(self, X: Data, coverage: float = 0.9) -> Data:
        """Return bounds for a new observation of each row, whose width follows the local noise.

        Parameters
        ----------
        X : table, path or array of N×p
        coverage : float
            The share of new observations that fall inside, if they are like those of the fit.

        Returns
        -------
        array of N×2, or N×P×2 for several targets
            The lower and upper bounds; lazy for a lazy X.
        """
        coverage = arguments.number("coverage", coverage)
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must be between 0 and 1, such as 0.9; got {coverage}.")
        check_is_fitted(self)
        self._interval_models[0].check_coverage(coverage)
        bounds = partial(predict_intervals, self._interval_models, self._best._routed(), coverage)
        return self._map_outputs(X, bounds, width=2)

    def predict_quantiles(self, X: Data, q: float | Sequence[float]) -> Data:
        """Return quantiles of a new observation of each row. They follow skew, and never cross.

        Parameters
        ----------
        X : table, path or array of N×p
        q : float or list of floats, each above 0 and below 1

        Returns
        -------
        array of N×len(q), or N×P×len(q) for several targets
            Lazy for a lazy X.
        """
        levels = arguments.finite_array("q", np.atleast_1d(q), (None,))
        if not 0 < levels.min() <= levels.max() < 1:
            raise ValueError(
                f"Each q must be between 0 and 1, such as 0.95; got {levels.tolist()}."
            )
        check_is_fitted(self)
        quantiles = partial(predict_quantiles, self._interval_models, self._best._routed(), levels)
        return self._map_outputs(X, quantiles, width=len(levels))

    def partial_fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Take new rows, and keep the settings, the intervals and what earlier rows taught.

        The kernel and the grids move as far as the new rows outweigh the earlier ones. The trees
        stay, and each series moves on to its latest row. A model that is not fitted yet is fitted.
        """
        return self._partial_fit(X, y, sample_weight)

    def _map_outputs(self, X: Data, function: Callable[[Array], Array], width: int) -> Data:
        """Apply a function that gives `width` numbers for each encoded row and target."""
        best = self._best
        n_targets = len(self._interval_models)
        shape = (width,) if best._predictor.targets.flat else (n_targets, width)
        return best._map_rows(best._open(X), function, shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _make_best_estimator(
        self,
        features: NystromFeatures,
        alpha: float | Literal["auto"] = "auto",
        delta: float | Literal["auto"] = "auto",
    ) -> KernelRegressor:
        return KernelRegressor(
            features,
            loss=self.loss,
            power=self.power,
            alpha=alpha,
            delta=delta,
            progress=self.progress,
        )


@saved_as("AutoKernelClassifier")
class AutoKernelClassifier(ClassifierMixin, AutoModel):
    """Kernel logistic regression that tunes itself, as `AutoKernelRegressor` does, by log loss.

    Parameters
    ----------
    n_components, categorical, time_limit, progress, random_state
        As for `AutoKernelRegressor`.
    class_weight : None, "balanced" or a dict from labels to weights
        As for `KernelClassifier`. It counts in the held-out loss too.

    Attributes
    ----------
    best_estimator_ : KernelClassifier
    classes_ : array of labels
    held_out_ : pandas.DataFrame
        The label `y`, each `probability_<class>` and the `weight` of rows that were held out.
    held_out_summary_, feature_importances_, grids_, layers_, validation_, cut_short_
        As for `AutoKernelRegressor`. The summary's outputs are the classes' 0/1 indicators.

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
        class_weight: Literal["balanced"] | Mapping[Hashable, float] | None = None,
        categorical: Sequence[str | int] | None = None,
        time_limit: float | None = None,
        progress: Progress = "auto",
        random_state: object = 0,
    ) -> None:
        self.n_components = n_components
        self.class_weight = class_weight
        self.categorical = categorical
        self.time_limit = time_limit
        self.progress = progress
        self.random_state = random_state

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """Return the accuracy, in one pass that gathers no rows."""
        return self._best.score(X, y, sample_weight)

    def predict_proba(self, X: Data) -> Data:
        """Return the probability of each class (N×P); lazy for a lazy X."""
        return self._best.predict_proba(X)

    def decision_function(self, X: Data) -> Data:
        """Return each class's score (N×P), or for two classes the log odds of the second (N)."""
        return self._best.decision_function(X)

    @atomic
    def partial_fit(
        self,
        X: Data,
        y: Data,
        classes: Sequence[Hashable] | None = None,
        sample_weight: Data = None,
    ) -> Self:
        """Take new rows, as `AutoKernelRegressor` does. The first batch must hold every class."""
        self._partial_fit(X, y, sample_weight)
        if classes is not None and set(classes) != set(self.classes_):
            raise ValueError(
                f"classes={list(classes)} are not those of the fit, {self.classes_.tolist()}."
            )
        return self

    @property
    def classes_(self) -> Array:
        return self._best.classes_

    def _make_best_estimator(
        self,
        features: NystromFeatures,
        alpha: float | Literal["auto"] = "auto",
        delta: float | Literal["auto"] = "auto",
    ) -> KernelClassifier:
        return KernelClassifier(
            features, alpha=alpha, class_weight=self.class_weight, progress=self.progress
        )
