"""Kernel ridge regression and classification."""

from typing import Any

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import is_regressor

from dask_rff import arguments
from dask_rff.arrays import Array, Data
from dask_rff.engine.mapping import map_rows
from dask_rff.engine.progress import Progress
from dask_rff.engine.spans import Grain
from dask_rff.estimators.base import SummaryModel
from dask_rff.estimators.ridge_solver import Posterior, RidgeSolver
from dask_rff.estimators.solving import Solved
from dask_rff.estimators.targets import Classifier, Regressor
from dask_rff.summary.precision import tolerance
from dask_rff.warning import warn


class _Ridge(SummaryModel):
    coef_: Array
    intercept_: Any

    def __init__(
        self,
        features: Any = None,
        *,
        alpha: float = 0.1,
        fit_intercept: bool = True,
        block_size: int | None = None,
        precision: str = "auto",
        method: str = "auto",
        device: str = "cpu",
        progress: Progress = "auto",
    ) -> None:
        self.features = features
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.block_size = block_size
        self.precision = precision
        self.method = method
        self.device = device
        self.progress = progress

    def _solver(self) -> RidgeSolver:
        centred = arguments.flag("fit_intercept", self.fit_intercept)
        return RidgeSolver(arguments.number("alpha", self.alpha), centred, is_regressor(self))

    def _keep(self, solved: Solved) -> None:
        self.coef_, self.intercept_ = solved.coef, solved.intercept

    def _outputs(self) -> tuple[Array, Array]:
        return np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_)


class KernelRidge(Regressor, _Ridge):
    """Minimises Σ w ‖y - z(x) A - c‖² + alpha ‖A‖², as scikit-learn's `Ridge` does on features z.

    Fitting is one pass over the rows and a Cholesky solve that holds 20·D² bytes, whatever N is.
    Predicting is one pass that holds a block of features at a time.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. A fitted map, or one in `FrozenEstimator`, is used
        as it is; an unfitted one is cloned and fitted.
    alpha : float
        The penalty. At 0, a singular S gets the minimum-norm solution.
    fit_intercept : bool
        Whether to fit c, which is not penalised.
    block_size, method, device, progress
        As for `gram`. They apply to predictions too.
    precision : "auto", "float32", "float64" or "int8"
        "auto" takes float32 for a large job where that keeps results within 1e-3 of float64.

    Attributes
    ----------
    coef_ : array of P×D, or of D for a vector y
    intercept_ : array of P, or a float for a vector y
    features_ : the fitted map
    precision_ : "float32", "float64" or "int8"
    gram_ : Gram
        The summary of all rows seen, from which `fit_gram` can solve other models.

    Examples
    --------
    >>> import numpy as np
    >>> from dask_rff import KernelRidge
    >>> X = np.linspace(0, 3, 200)[:, None]
    >>> KernelRidge(alpha=1e-4).fit(X, np.sin(X[:, 0])).predict([[np.pi / 2]]).round(2)
    array([1.])
    """

    def predict(self, X: Data, return_std: bool = False) -> Any:
        """Predictions, N or N×P as y was; lazy for Dask or Zarr input.

        With `return_std`, also the posterior standard deviation of the fitted function, of the
        same shape. It leaves out the noise of a new observation, and costs O(D²) a row.
        """
        rows = self._open(X)
        mean = self._predict_rows(rows)
        if not arguments.flag("return_std", return_std):
            return mean
        spread = self._posterior.spread
        if spread.mixing is not None and spread.penalty == 0:
            warn(
                "At alpha=0 a Nyström model has no prior, so return_std falls towards zero away "
                "from the landmarks. Fit with alpha above 0."
            )
        if spread.blurred:
            remedy = (
                "Fit with precision='float64'"
                if self.precision_ != "float64"
                else "Fit the residuals of y from a first model instead"
            )
            warn(
                f"The residuals are too small beside y for a {self.precision_} summary to measure, "
                f"so return_std may be off by more than {tolerance(self.precision_)}. {remedy}.",
                LinAlgWarning,
            )
        return mean, map_rows(
            rows, spread, mean.shape[1:], float, Grain.of(len(spread.E)), "spread"
        )

    def _keep(self, solved: Solved) -> None:
        super()._keep(solved)
        if self.gram_._flat:
            self.coef_, self.intercept_ = self.coef_[0], float(self.intercept_[0])
        self._solved_by = self._solver()
        self._posterior = Posterior(self.gram_, self._solved_by)


class KernelRidgeClassifier(Classifier, _Ridge):
    """`KernelRidge` on one-hot labels, with the same parameters, attributes and costs.

    Attributes
    ----------
    classes_ : array of P labels

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from dask_rff import KernelRidgeClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> KernelRidgeClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def decision_function(self, X: Data) -> Any:
        """Each class's fitted indicator (N×P); for two classes, the second less the first (N)."""
        rows, scores = self._open(X), self._scores()
        if len(self.classes_) == 2:
            return self._map_rows(rows, scores.margin, ())
        return self._map_rows(rows, scores.outputs, (len(self.classes_),))
