"""Kernel ridge regression and classification."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import is_regressor

from dask_rff.engine.mapping import map_rows
from dask_rff.engine.runner import Progress
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.transformer import map_of
from dask_rff.fit.estimator import flattened
from dask_rff.fit.pipeline import Fitted
from dask_rff.linear.gram.estimator import GramClassifier, GramModel, GramRegressor
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import System
from dask_rff.linear.ridge.solver import RidgeSolver, Spread
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Data
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Posterior:
    """The uncertainty of a fit. Its D×D matrix is derived on first use, and never pickled."""

    g: Gram
    solver: RidgeSolver

    def __getstate__(self) -> dict[str, Any]:
        return {"g": self.g, "solver": self.solver}

    @cached_property
    def spread(self) -> Spread:
        system = System.of(self.g._moments, self.g.precision, centred=self.solver.centred)
        with driver_threads(self.g.n_components):
            return self.solver.spread(system, map_of(self.g.features), flat=self.g._flat)


@saved_as(None, "alpha_")
class _Ridge(GramModel):
    alpha_: float

    def __init__(
        self,
        features: Any = None,
        *,
        alpha: float | str = "auto",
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
        return RidgeSolver(
            arguments.number_or_auto("alpha", self.alpha), centred, is_regressor(self)
        )


@saved_as("KernelRidge", solved_by="_solved_by")
class KernelRidge(GramRegressor, _Ridge):
    """Minimises Σ w ‖y - z(x) A - c‖² + alpha ‖A‖², as scikit-learn's `Ridge` does on features z.

    Fitting is one pass over the rows and a Cholesky solve that holds 20·D² bytes, whatever N is.
    Predicting is one pass that holds a block of features at a time.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. A fitted map, or one in `FrozenEstimator`, is used
        as it is; an unfitted one is cloned and fitted.
    alpha : "auto" or float
        The penalty. "auto" takes the one that makes y most likely, from the summary alone. At 0,
        a singular S gets the minimum-norm solution.
    fit_intercept : bool
        Whether to fit c, which is not penalised.
    block_size, method, device, progress
        As for `gram`. They apply to predictions too.
    precision : "auto", "float64", "float32", "int16" or "int8"
        "auto" rounds the products of a large job where that keeps results within 1e-3 of float64.

    Attributes
    ----------
    coef_ : array of P×D, or of D for a vector y
    intercept_ : array of P, or a float for a vector y
    alpha_ : float
        The penalty that was used.
    features_ : the fitted map
    precision_ : "float64", "float32", "int16" or "int8"
    noise_variance_ : array of P, or a float for a vector y
        The variance of y about the fitted function, for a row of weight 1. A new observation
        varies by this plus the square of `return_std`. The first use costs O(D³).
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
        """Predict each row.

        Parameters
        ----------
        X : table, path or array of N×p
        return_std : bool
            Also return the posterior standard deviation of the fitted function. It leaves out the
            noise of a new observation, and costs O(D²) a row.

        Returns
        -------
        array of N or N×P, as y was
            With `return_std`, a pair of such arrays. Lazy for Dask or Zarr input.
        """
        mean = self._predict(rows := self._open(X))
        if not arguments.flag("return_std", return_std):
            return mean
        spread = self._posterior.spread
        if spread.mixing is not None and spread.penalty == 0:
            warn(
                "At alpha=0 a Nyström model has no prior, so return_std falls towards zero away "
                "from the landmarks. Fit with alpha above 0."
            )
        if spread.inexact_residuals:
            remedy = (
                "Fit with precision='float64'"
                if self.precision_ != "float64"
                else "Fit the residuals of y from a first model instead"
            )
            warn(
                f"The residuals are too small beside y for a {self.precision_} summary to measure, "
                f"so return_std may be off by more than {ROUNDINGS[self.precision_].tolerance}. "
                f"{remedy}.",
                LinAlgWarning,
            )
        return mean, map_rows(
            rows, spread, mean.shape[1:], float, TaskSize.of(len(spread.E)), "spread"
        )

    @property
    def noise_variance_(self) -> Any:
        if not hasattr(self, "_posterior"):
            raise AttributeError("noise_variance_ needs a fitted model.")
        return np.square(self._posterior.spread.sigma)

    def _assign(self, fitted: Fitted) -> Self:
        super()._assign(flattened(fitted))
        self._solved_by = replace(self._solver(), alpha=self.alpha_)
        return self

    @property
    def _solved_by(self) -> RidgeSolver:
        """The settings of the fit, which `return_std` follows whatever is set later."""
        return self._posterior.solver

    @_solved_by.setter
    def _solved_by(self, solver: RidgeSolver) -> None:
        self._posterior = Posterior(self.gram_, solver)


@saved_as("KernelRidgeClassifier")
class KernelRidgeClassifier(GramClassifier, _Ridge):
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
