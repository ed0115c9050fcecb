"""Ridge regression from a summary: its coefficients, its penalty and its posterior variance.

The summary gives S = Z'Z (D×D) and G0 = Y'Z (P×D), and the coefficients are G0 (S + penalty·I)⁻¹.
Every formula here goes through a `Whitening`, which is a matrix E with E E' = (S + penalty·I)⁻¹,
such as the inverse of a Cholesky factor. Its `target` is G0 E, and `restore` multiplies by E'.

In the Bayesian view, y has normal noise of variance σ², and each coefficient a normal prior of
variance σ² / penalty. That gives both alpha="auto" and `return_std` to `ridge/estimators.py`.

A *summary* is the means and cross-products of some rows' features and targets (a `Gram`). A
*mixing* is the last linear step of a feature map, such as the whitening of Nyström features. There
are D features and P outputs.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dask_rff.features.base import FeatureMap
from dask_rff.linear.gram.system import CHOLESKY_MATRICES, Solved, System
from dask_rff.linear.ridge.marginal_likelihood import PenaltySearch
from dask_rff.numerics.draws import Stream, generator
from dask_rff.numerics.precision import (
    ROUNDINGS,
    coef_is_inexact,
    residuals_are_inexact,
    safe_penalty,
)
from dask_rff.numerics.trials import Trial, ridge_trial
from dask_rff.numerics.whitening import Whitening
from dask_rff.utils.arrays import Array, Matrix, default_block_size, row_slices
from dask_rff.utils.saved import saved_as

# A typical penalty for features of norm 1. It stands for alpha="auto" until that is chosen, and is
# where the search starts. A heuristic.
TYPICAL_PENALTY = 0.1
# The bounds on a chosen penalty, relative to the mean of ‖z‖² and to its sum. Heuristics.
_MIN_RELATIVE_PENALTY = 1e-7
_MAX_RELATIVE_PENALTY = 1e4
# The limit on the penalties that are tried, each of which costs a factorisation. A heuristic.
_MAX_PENALTY_STEPS = 12

# The random vectors with which a trace is estimated. A heuristic.
_N_TRACE_PROBES = 32
# With fewer rows per feature, the degrees of freedom weigh enough to need the exact trace.
# A heuristic.
_MIN_ROWS_PER_FEATURE_TO_PROBE = 4

# A chosen penalty is itself only a rough estimate. So rounding may move its fit by this many times
# the usual tolerance. A heuristic.
_CHOSEN_PENALTY_TOLERANCE_FACTOR = 10.0
# Rounding may also force the penalty above the best one, by up to this `excess`: see
# `_choose_penalty`. That costs about 0.1% of the root mean squared error.
_MAX_EXCESS = 0.01
# A change in the fitted values of 0.1% of y, squared: the tolerance of precision="auto".
_SQUARED_TOLERANCE = 1e-6

# Floors that keep divisions and logarithms finite. The first is about float64's epsilon.
_MIN_RELATIVE_RSS = 1e-16
_MIN_DEGREES_OF_FREEDOM = 1e-9
_MIN_RESIDUAL_DEGREES_OF_FREEDOM = 1e-6
_TINY = 1e-300


@saved_as("ridge_settings", "penalty centred reports_residuals", penalty="alpha")
@dataclass(frozen=True)
class RidgeSolver:
    """The `Solver` that minimises Σ w ‖y - z(x) coef' - intercept‖² + alpha ‖coef‖²."""

    # None chooses the penalty by the marginal likelihood.
    alpha: float | None
    # Whether there is an intercept.
    centred: bool
    # Whether users see the residual variance, as they do of a regressor.
    reports_residuals: bool

    @property
    def penalty(self) -> float:
        return TYPICAL_PENALTY if self.alpha is None else self.alpha

    @property
    def chooses_penalty(self) -> bool:
        return self.alpha is None

    @property
    def trial(self) -> Trial:
        return partial(ridge_trial, penalty=self.alpha, centred=self.centred)

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        return CHOLESKY_MATRICES

    def solve(self, system: System) -> Solved:
        """Solve the normal equations, and judge whether rounding error has spoilt the result."""
        moments = system.moments
        equations = system.equations
        # Only the precisions that "auto" may choose as a shortcut, and can fall back from.
        is_tolerance_widened = (
            self.alpha is None and ROUNDINGS[system.precision].fallback is not None
        )
        tolerance_factor = _CHOSEN_PENALTY_TOLERANCE_FACTOR if is_tolerance_widened else 1.0

        if self.alpha is None:
            whitening, excess = _choose_penalty(system, tolerance_factor)
        else:
            whitening = equations.whiten(self.alpha)
            excess = 0.0
        coef, rss = _coef_and_rss(system, whitening)
        intercept = moments.y_mean - coef @ moments.z_mean if self.centred else np.zeros(len(coef))

        if is_tolerance_widened and _is_overpenalised(excess, rss, equations.y_squares):
            inexact_coef = True
        else:
            inexact_coef = coef_is_inexact(
                moments,
                equations,
                coef,
                whitening.penalty,
                system.precision,
                whitening.truncated,
                tolerance_factor,
            )
        return Solved(
            coef,
            intercept,
            inexact_coef=inexact_coef,
            inexact_residuals=self.reports_residuals and _is_rss_inexact(system, coef, rss),
            attributes={"alpha_": whitening.penalty},
        )

    def posterior_std(
        self, system: System, feature_map: FeatureMap, *, single_output: bool
    ) -> "PosteriorStd":
        """Return the function that gives each row's posterior standard deviation. Costs O(D³).

        The noise variance is estimated as RSS / (rows - effective degrees of freedom). With
        `single_output`, the function returns a vector in place of one column.
        """
        moments = system.moments
        whitening = system.equations.whiten(self.penalty)
        E = whitening.matrix()
        coef, rss = _coef_and_rss(system, whitening)
        rank = E.shape[1]

        degrees_of_freedom = rank - self.penalty * np.einsum("ij,ij->", E, E)
        if self.centred:
            degrees_of_freedom += 1
        residual_degrees_of_freedom = moments.n_weighted - degrees_of_freedom
        if residual_degrees_of_freedom < _MIN_RESIDUAL_DEGREES_OF_FREEDOM:
            raise ValueError(
                f"The fit spends {degrees_of_freedom:.1f} degrees of freedom on "
                f"{moments.n_weighted} rows, which leaves none to estimate the noise for "
                "return_std. Raise alpha."
            )
        noise_std = np.sqrt(rss / residual_degrees_of_freedom)

        return PosteriorStd(
            raw_map=feature_map.raw,
            mixing=feature_map.mixing,
            raw_whitening=feature_map.raw_coefficients(E.T).T,
            whitened_mean=moments.z_mean @ E if self.centred else np.zeros(rank),
            intercept_variance=1 / moments.weight if self.centred else 0.0,
            penalty=self.penalty,
            noise_std=noise_std[0] if single_output else noise_std,
            inexact_residuals=_is_rss_inexact(system, coef, rss),
        )


@dataclass(frozen=True, eq=False)
class PosteriorStd:
    """The posterior standard deviation of the fitted function, as a function of the rows:

        σ · sqrt(‖(z(x) - z̄) E‖² + 1 / Σw + (1 - ‖z(x)‖²) / penalty).

    The first two terms are the variances due to the coefficients and to the intercept. The third
    is for Nyström features alone: the prior variance that their landmarks do not capture.
    """

    # The features are z(x) = raw_map(x) @ mixing. Only a Nyström map has a mixing.
    raw_map: FeatureMap
    mixing: Array | None
    # E, with any mixing multiplied in so that it applies to the raw features.
    raw_whitening: Array
    # z̄ E and 1 / Σw, which are zero for a model without an intercept.
    whitened_mean: Array
    intercept_variance: float
    penalty: float
    # σ for each output, or a scalar if y was a vector.
    noise_std: Array
    # Whether rounding error may dominate the residuals from which σ was estimated.
    inexact_residuals: bool

    def __call__(self, X: Matrix) -> Array:
        """Return the standard deviations of these encoded rows: n×P, or n for a scalar σ."""
        n_rows = X.shape[0]
        # In units of σ².
        variances = np.empty(n_rows)
        for block in row_slices(n_rows, default_block_size(len(self.raw_whitening))):
            raw_features = self.raw_map.transform(X[block])
            whitened = raw_features @ self.raw_whitening
            whitened -= self.whitened_mean
            variances[block] = np.einsum("ij,ij->i", whitened, whitened)
            if self.mixing is not None and self.penalty > 0:
                Z = raw_features @ self.mixing
                variances[block] += np.maximum(1 - np.vecdot(Z, Z), 0) / self.penalty
        return np.multiply.outer(np.sqrt(variances + self.intercept_variance), self.noise_std)


def _choose_penalty(system: System, tolerance_factor: float) -> tuple[Whitening, float]:
    """Maximise the marginal likelihood of y over one penalty for all outputs (MacKay 1992).

    The penalty is kept high enough to outweigh the summary's rounding error, whose tolerance is
    widened by `tolerance_factor`. Returns the whitening at that penalty, and the *excess*. This is
    0 unless that lower bound holds the penalty up, and is then about four times the relative
    increase in the squared error that the bound causes.
    """
    equations = system.equations
    n_rows = system.moments.n_weighted
    trace = float(equations.S.trace()) or 1.0
    exact_min_penalty = _MIN_RELATIVE_PENALTY * trace / n_rows
    min_penalty = max(
        safe_penalty(system.moments, system.precision) / tolerance_factor, exact_min_penalty
    )
    max_penalty = _MAX_RELATIVE_PENALTY * trace
    initial_penalty = max(TYPICAL_PENALTY * trace / n_rows, min_penalty)
    needs_exact_trace = n_rows < _MIN_ROWS_PER_FEATURE_TO_PROBE * len(equations.S)

    search = PenaltySearch(initial_penalty, min_penalty, max_penalty)
    for _ in range(_MAX_PENALTY_STEPS):
        whitening = equations.whiten(search.penalty)
        coef, rss = _coef_and_rss(system, whitening)
        degrees_of_freedom = _degrees_of_freedom(whitening, exact=needs_exact_trace)
        rss = np.maximum(rss, _MIN_RELATIVE_RSS * equations.y_squares)
        noise_variance = rss / max(n_rows - 1 - degrees_of_freedom, 1)
        # A constant output says nothing about the penalty.
        varies = noise_variance > 0
        if not varies.any():
            return whitening, 0.0
        # ‖coef‖² / σ², averaged over the outputs.
        signal_to_noise = np.mean(np.square(coef).sum(axis=1)[varies] / noise_variance[varies])
        if not search.advance(degrees_of_freedom / max(signal_to_noise, _TINY)):
            break

    is_near_lower_bound = search.penalty < 2 * min_penalty
    is_bound_due_to_rounding = min_penalty > exact_min_penalty
    if not (is_near_lower_bound and is_bound_due_to_rounding):
        return whitening, 0.0
    # The two terms are equal at the best penalty.
    excess = (whitening.penalty * signal_to_noise - degrees_of_freedom) / n_rows
    return whitening, excess


def _is_overpenalised(excess: float, rss: Array, y_squares: Array) -> bool:
    """Whether the `excess` of `_choose_penalty` costs enough accuracy to call for float64."""
    added_squared_error = excess / 4 * rss.sum()
    # If y has no noise, any penalty has a large excess, even one that moves no prediction by 0.1%.
    is_noticeable = added_squared_error > _SQUARED_TOLERANCE * y_squares.sum()
    return bool(excess > _MAX_EXCESS and is_noticeable)


def _degrees_of_freedom(whitening: Whitening, *, exact: bool) -> float:
    """Return the trace of the hat matrix, which is rank - penalty · trace((S + penalty·I)⁻¹).

    Unless `exact`, the last trace is estimated with random sign vectors (Hutchinson's estimator),
    at O(D²) in place of O(D³).
    """
    rank = whitening.target.shape[1]
    if exact or rank <= _N_TRACE_PROBES:
        inverse_trace = float(np.square(whitening.matrix()).sum())
    else:
        probes = generator(0, Stream.STARTS).choice([-1.0, 1.0], (_N_TRACE_PROBES, rank))
        inverse_trace = float(np.square(whitening.restore(probes)).sum()) / _N_TRACE_PROBES
    return max(rank - whitening.penalty * inverse_trace, _MIN_DEGREES_OF_FREEDOM)


def _coef_and_rss(system: System, whitening: Whitening) -> tuple[Array, Array]:
    """Return the ridge coefficients (P×D) and each output's residual sum of squares (P).

    At the solution, RSS = ‖y‖² - ‖G0 E‖² - penalty ‖coef‖².
    """
    coef = whitening.restore(whitening.target)
    explained = np.square(whitening.target).sum(axis=1)
    penalty_term = whitening.penalty * np.square(coef).sum(axis=1)
    rss = np.maximum(system.equations.y_squares - explained - penalty_term, 0)
    return coef, rss


def _is_rss_inexact(system: System, coef: Array, rss: Array) -> bool:
    """Whether rounding error is a noticeable part of any output's residual sum of squares."""
    return bool(residuals_are_inexact(rss, coef, system.moments, system.precision).any())
