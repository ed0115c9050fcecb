"""The interface of a solver that works from a `Gram` summary: `System` in, `Solved` out.

With Z (N×D) the features, Y (N×P) the targets and W the row weights, a *summary* holds the
cross-product matrices S = Z'WZ and G0 = Y'WZ, with the means. These are sufficient statistics for
the squared error of any linear model, so a `Solver` never sees a row.

`gram/method.py` calls a solver for a fit, and `search/scoring.py` for each fold of a search.
`RidgeSolver` is an example, and docs/extending.md describes how to add another.

There are N rows, D features and P outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from dask_rff.numerics.equations import Equations
from dask_rff.numerics.moments import Moments
from dask_rff.numerics.trials import Trial
from dask_rff.utils.arrays import Array, Precision

# The memory of a Cholesky solve, in D×D float64 matrices: the packed triangle of the summary
# (one half), S, and the Cholesky factor.
CHOLESKY_MATRICES = 2.5
# The memory of a solve that also holds eigenvectors and LAPACK's workspace for them.
SPECTRAL_MATRICES = 4.5


def _ignore_progress(message: str) -> None:
    """The default of `System.report`."""


@dataclass(frozen=True, eq=False)
class System:
    """The normal equations C (S + penalty·I) = G0 of some rows, for coefficients C (P×D).

    Attributes
    ----------
    moments : Moments
        The row counts, the total weight, the weighted means `z_mean` (D) and `y_mean` (P), and the
        centred cross-products.
    precision : "float64", "float32", "int16" or "int8"
        The type in which the cross-products were computed. The totals are always float64.
    equations : Equations
        `S` (D×D), `G0` (P×D) and each output's sum of squares, `y_squares` (P). They are centred
        about the means if the solver is `centred`. A search passes the same arrays to every
        candidate, so a solver must not change them.
    start : Solved or None
        The solution of nearly the same equations, which an iterative solver may use as a warm
        start. It is given while missing values of y are being imputed, or a fit is being refined.
    report : function of one string
        An iterative solver may call this once for each iteration, to advance the progress bar.
    """

    moments: Moments
    precision: Precision
    equations: Equations
    start: "Solved | None" = None
    report: Callable[[str], None] = _ignore_progress

    @classmethod
    def of(
        cls, moments: Moments, precision: Precision, *, centred: bool, shared: bool = False
    ) -> "System":
        """Build the normal equations from moments. This allocates one D×D matrix.

        With `centred`, the cross-products are taken about the means, which eliminates an
        unpenalised intercept. With `shared`, the equations expect to be solved for many penalties,
        and tridiagonalise S once in place of a Cholesky factorisation for each.
        """
        if centred:
            S = moments.centred_products()
            G0 = moments.yz
            y_squares = moments.yy
        else:
            S = moments.feature_products()
            G0 = moments.cross_products()
            y_squares = moments.response_squares()
        return cls(moments, precision, Equations(S, G0, y_squares, moments.noise, shared))


@dataclass(frozen=True, eq=False)
class Solved:
    """A solver's result: the linear model that predicts z(x) @ coef.T + intercept.

    Attributes
    ----------
    coef : array of P×D
    intercept : array of P
        Zeros for a model without an intercept.
    inexact_coef : bool
        Whether the rounding error of the summary may have changed the predictions noticeably.
        With precision="auto" the fit is then refined, or the pass is repeated in float64. If
        neither is possible or helps, the user is warned.
    inexact_residuals : bool
        Whether the model reports a figure based on the residual sum of squares, and rounding error
        may dominate that sum. This too makes precision="auto" repeat the pass.
    attributes : dict
        Further fitted attributes to set on the estimator, such as `{"alpha_": 0.1}`. To be saved,
        they must also be listed in the estimator's `@saved_as`.
    unconverged : str or None
        The text of a `ConvergenceWarning`, if the solver stopped before it converged.
    """

    coef: Array
    intercept: Array
    inexact_coef: bool = False
    inexact_residuals: bool = False
    attributes: dict[str, Any] = field(default_factory=dict)
    unconverged: str | None = None


class Solver(Protocol):
    """A model's validated settings, and the algorithm that takes a `System` to coefficients.

    Only `solve` computes the fit. The other members are read before the pass over the rows, to
    plan its memory and to choose its precision and the kernel's bandwidth. Plain attributes may
    stand in for the properties. A search calls `solve` from several threads at once, so a solver
    should be immutable.
    """

    @property
    def penalty(self) -> float:
        """The ridge penalty that will be added to the diagonal of S, or a guess at it; 0 if none.

        A larger penalty tolerates more rounding error, and so allows a faster precision.
        """

    @property
    def chooses_penalty(self) -> bool:
        """Whether `solve` estimates the penalty from the data, and so raises it for a noisy y."""

    @property
    def centred(self) -> bool:
        """Whether the model has an intercept, and so takes equations centred about the means."""

    @property
    def reports_residuals(self) -> bool:
        """Whether users see a figure, such as a standard error, based on the residual variance.

        If so, precision="auto" takes float64 where the model fits y almost exactly.
        """

    @property
    def trial(self) -> Trial:
        """A quick fit on a sample, whose validation error ranks the bandwidths for gamma="auto"."""

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        """Return the peak memory of `solve` in D×D float64 matrices, the summary included.

        A Cholesky solve holds 2.5, and an eigendecomposition 4.5. The arguments are P and D, or
        None if only the data can tell. No row has been read yet, so this is also the place to
        raise ValueError for settings that do not suit those sizes.
        """

    def solve(self, system: System) -> Solved:
        """Return the fitted coefficients, leaving `system` unchanged.

        One fit may call this several times, so report any problem in the result, not by a warning.
        """


def sum_squared_errors(moments: Moments, fits: Sequence[Solved]) -> Array:
    """Return the weighted sum of squared errors (fits × P) on the rows that `moments` summarises.

    For one output with coefficients c and intercept b, and with centred S, G0 and y, it is

        (‖y‖² - 2 c·G0 + c S c')  +  (total weight) · (ȳ - b - c·z̄)²,

    which is the variation of the errors about their mean, plus the squared bias.
    """
    coef = np.array([fit.coef for fit in fits])
    intercept = np.array([fit.intercept for fit in fits])
    n_components = coef.shape[2]
    coef_times_S = (coef.reshape(-1, n_components) @ moments.centred_products()).reshape(coef.shape)
    about_mean = moments.yy + np.einsum("cpd,cpd->cp", coef, coef_times_S - 2 * moments.yz)
    bias = (moments.y_mean - intercept) - coef @ moments.z_mean
    # Cancellation can leave the first term slightly negative.
    return np.maximum(about_mean, 0) + moments.weight * bias**2
