"""The public estimators `KernelRidge` and `KernelRidgeClassifier`.

They inherit fitting and prediction from `gram/estimator.py`, which summarises the rows in one pass
as a `Gram` (Z'Z and Y'Z, for the features Z). The mathematics is in `ridge/solver.py`. This file
adds the parameters, and the posterior standard deviation of a regressor's predictions.

There are N rows, D features and P outputs.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.linalg import LinAlgWarning
from sklearn.base import is_regressor
from sklearn.frozen import FrozenEstimator

from dask_rff.engine.mapping import map_rows
from dask_rff.engine.runner import Progress
from dask_rff.engine.spans import TaskSize
from dask_rff.engine.threads import driver_threads
from dask_rff.features.transformer import Features, map_of
from dask_rff.fit.estimator import squeeze_single_output
from dask_rff.fit.pipeline import Fitted
from dask_rff.linear.gram.estimator import GramClassifier, GramModel, GramRegressor
from dask_rff.linear.gram.summary import Gram
from dask_rff.linear.gram.system import System
from dask_rff.linear.ridge.solver import PosteriorStd, RidgeSolver
from dask_rff.numerics.precision import ROUNDINGS
from dask_rff.utils import arguments
from dask_rff.utils.arrays import Array, Data
from dask_rff.utils.caching import cached_property
from dask_rff.utils.saved import saved_as
from dask_rff.utils.warning import warn


@dataclass(frozen=True, eq=False)
class Posterior:
    """What a fit keeps in order to give its uncertainty: its summary and its settings."""

    summary: Gram
    solver: RidgeSolver

    @cached_property
    def std(self) -> PosteriorStd:
        """The function behind `return_std`. It costs O(D³), so it is made only on first use."""
        summary = self.summary
        system = System.of(summary._moments, summary.precision, centred=self.solver.centred)
        with driver_threads(summary.n_components):
            return self.solver.posterior_std(
                system, map_of(summary.features), single_output=summary._flat
            )

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached `std`, whose D×D matrix can be derived again."""
        return {"summary": self.summary, "solver": self.solver}


@saved_as(None, "alpha_")
class _RidgeModel(GramModel):
    """The parameters and the solver that the regressor and the classifier share."""

    alpha_: float

    def __init__(
        self,
        features: Features | FrozenEstimator | None = None,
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
        fit_intercept = arguments.flag("fit_intercept", self.fit_intercept)
        alpha = arguments.number_or_auto("alpha", self.alpha)
        return RidgeSolver(alpha, centred=fit_intercept, reports_residuals=is_regressor(self))


@saved_as("KernelRidge", solved_by="_solved_by")
class KernelRidge(GramRegressor, _RidgeModel):
    """Minimises Σ w ‖y - z(x) A - c‖² + alpha ‖A‖², as scikit-learn's `Ridge` does on features z.

    Fitting is one pass over the rows and a Cholesky solve that holds 20·D² bytes, whatever N is.
    Predicting is one pass that holds a block of features at a time.

    Parameters
    ----------
    features : feature map, optional
        By default `RandomFourierFeatures()`. A fitted map, or one in `FrozenEstimator`, is used
        as it is; an unfitted one is cloned and fitted.
    alpha : "auto" or float
        The penalty. "auto" maximises the marginal likelihood of y, from the summary alone. At 0,
        a singular Z'Z gets the minimum-norm solution.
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
        rows = self._open(X)
        mean = self._predict(rows)
        if not arguments.flag("return_std", return_std):
            return mean
        posterior_std = self._posterior.std
        self._warn_if_std_is_unreliable(posterior_std)
        task_size = TaskSize.of(len(posterior_std.raw_whitening))
        row_shape = mean.shape[1:]
        std = map_rows(rows, posterior_std, row_shape, float, task_size, "std")
        return mean, std

    @property
    def noise_variance_(self) -> Array | float:
        if not hasattr(self, "_posterior"):
            raise AttributeError("noise_variance_ needs a fitted model.")
        return np.square(self._posterior.std.noise_std)

    def _warn_if_std_is_unreliable(self, posterior_std: PosteriorStd) -> None:
        """Warn if the model has no prior, or if its noise variance is lost in rounding error."""
        is_nystrom = posterior_std.mixing is not None
        if is_nystrom and posterior_std.penalty == 0:
            warn(
                "At alpha=0 a Nyström model has no prior, so return_std falls towards zero away "
                "from the landmarks. Fit with alpha above 0."
            )
        if posterior_std.inexact_residuals:
            if self.precision_ == "float64":
                remedy = "Fit the residuals of y from a first model instead"
            else:
                remedy = "Fit with precision='float64'"
            warn(
                f"The residuals are too small beside y for a {self.precision_} summary to measure, "
                f"so return_std may be off by more than {ROUNDINGS[self.precision_].tolerance}. "
                f"{remedy}.",
                LinAlgWarning,
            )

    def _assign(self, fitted: Fitted) -> Self:
        """Adopt a fit, and record the penalty that it used in place of any "auto"."""
        super()._assign(squeeze_single_output(fitted))
        self._solved_by = replace(self._solver(), alpha=self.alpha_)
        return self

    @property
    def _solved_by(self) -> RidgeSolver:
        """The settings of the fit, which `return_std` follows even after `set_params`.

        They are saved with the model, and assigning them on loading rebuilds `_posterior`.
        """
        return self._posterior.solver

    @_solved_by.setter
    def _solved_by(self, solver: RidgeSolver) -> None:
        self._posterior = Posterior(self.gram_, solver)


@saved_as("KernelRidgeClassifier")
class KernelRidgeClassifier(GramClassifier, _RidgeModel):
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
