"""Ridge regression from a summary, and the spread of its posterior."""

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

# The penalty that is expected, and from which the search starts, for features of unit length.
USUAL_PENALTY = 0.1
_MOST_STEPS, _PROBES = 12, 32
# A chosen penalty is rough itself. So rounding may move its fit so many times further than usual,
# and may hold it up by this excess, which costs about 0.1% of the root mean squared error.
_CHOSEN_SLACK, _MOST_EXCESS = 10.0, 0.01


@saved_as("ridge_settings", "penalty centred reports_residuals", penalty="alpha")
@dataclass(frozen=True)
class RidgeSolver:
    # None is chosen from the summary.
    alpha: float | None
    centred: bool
    reports_residuals: bool

    @property
    def penalty(self) -> float:
        return USUAL_PENALTY if self.alpha is None else self.alpha

    @property
    def chooses_penalty(self) -> bool:
        return self.alpha is None

    @property
    def trial(self) -> Trial:
        return partial(ridge_trial, penalty=self.alpha, centred=self.centred)

    def matrices(self, n_outputs: int | None, n_components: int | None) -> float:
        return CHOLESKY_MATRICES

    def solve(self, system: System) -> Solved:
        moments, equations = system.moments, system.equations
        may_spend = self.alpha is None and ROUNDINGS[system.precision].fallback is not None
        slack = _CHOSEN_SLACK if may_spend else 1.0
        if self.alpha is None:
            whitening, excess = _most_likely(system, slack)
        else:
            whitening, excess = equations.whiten(self.alpha), 0.0
        coef, errors = _coefficients_and_errors(system, whitening)
        intercept = moments.y_mean - coef @ moments.z_mean if self.centred else np.zeros(len(coef))
        inexact_residuals = residuals_are_inexact(errors, coef, moments, system.precision)
        solve = coef, whitening.penalty, system.precision, whitening.truncated
        # Without noise any penalty is a large excess, though it moves no prediction by 0.1%.
        is_felt = excess / 4 * errors.sum() > 1e-6 * equations.y_squares.sum()
        is_held_up = may_spend and excess > _MOST_EXCESS and is_felt
        return Solved(
            coef,
            intercept,
            inexact_coef=is_held_up or coef_is_inexact(moments, equations, *solve, slack),
            inexact_residuals=self.reports_residuals and bool(inexact_residuals.any()),
            attributes={"alpha_": whitening.penalty},
        )

    def spread(self, system: System, feature_map: FeatureMap, *, flat: bool) -> "Spread":
        """Return the posterior deviation of the fitted function, which is a vector if `flat`."""
        moments, centred, penalty = system.moments, self.centred, self.penalty
        whitening = system.equations.whiten(penalty)
        E, (coef, errors) = whitening.matrix(), _coefficients_and_errors(system, whitening)
        used = E.shape[1] - penalty * np.einsum("ij,ij->", E, E) + centred
        if moments.n_weighted - used < 1e-6:
            raise ValueError(
                f"The fit spends {used:.1f} degrees of freedom on {moments.n_weighted} rows, "
                "which leaves none to estimate the noise for return_std. Raise alpha."
            )
        sigma = np.sqrt(errors / (moments.n_weighted - used))
        return Spread(
            feature_map.raw,
            feature_map.raw_coefficients(E.T).T,
            moments.z_mean @ E * centred,
            centred / moments.weight,
            sigma[0] if flat else sigma,
            bool(residuals_are_inexact(errors, coef, moments, system.precision).any()),
            feature_map.mixing,
            penalty,
        )


@dataclass(frozen=True, eq=False)
class Spread:
    """sigma · sqrt(‖z(x) E - centre‖² + floor + remainder), for each output's sigma.

    The remainder, (1 - ‖z(x)‖²) / penalty, is the prior variance that landmarks do not capture.
    """

    feature_map: FeatureMap
    E: Array
    centre: Array
    floor: float
    sigma: Array
    # Whether the residuals behind sigma are lost in rounding.
    inexact_residuals: bool
    # The matrix that whitens a Nyström map's raw features, where there is a remainder.
    mixing: Array | None
    penalty: float

    def __call__(self, X: Matrix) -> Array:
        squares = np.empty(X.shape[0])
        for rows in row_slices(len(squares), default_block_size(len(self.E))):
            raw = self.feature_map.transform(X[rows])
            whitened = raw @ self.E
            whitened -= self.centre
            squares[rows] = np.einsum("ij,ij->i", whitened, whitened)
            if self.mixing is not None and self.penalty > 0:
                Z = raw @ self.mixing
                squares[rows] += np.maximum(1 - np.vecdot(Z, Z), 0) / self.penalty
        return np.multiply.outer(np.sqrt(squares + self.floor), self.sigma)


def _most_likely(system: System, slack: float) -> tuple[Whitening, float]:
    """Return the equations at the penalty that makes y most likely, by MacKay's (1992) updates.

    It stays high enough to outweigh the summary's rounding error. If that holds it up, the second
    result is about four times the share that is added to the squared error.
    """
    moments, equations = system.moments, system.equations
    n_rows, size = moments.n_weighted, float(equations.S.trace()) or 1.0
    smallest, most = 1e-7 * size / n_rows, 1e4 * size
    least = max(safe_penalty(moments, system.precision) / slack, smallest)
    search = PenaltySearch(max(USUAL_PENALTY * size / n_rows, least), least, most)
    for _ in range(_MOST_STEPS):
        whitening = equations.whiten(search.penalty)
        coef, errors = _coefficients_and_errors(system, whitening)
        used = _degrees_of_freedom(whitening, exact=n_rows < 4 * coef.shape[1])
        noise = np.maximum(errors, 1e-16 * equations.y_squares) / max(n_rows - 1 - used, 1)
        if not (noise > 0).any():
            return whitening, 0.0
        signal = np.mean(np.square(coef).sum(axis=1)[noise > 0] / noise[noise > 0])
        if not search.moved(used / max(signal, 1e-300)):
            break
    is_held_up = search.penalty < 2 * least and least > smallest
    return whitening, (whitening.penalty * signal - used) / n_rows * is_held_up


def _degrees_of_freedom(whitening: Whitening, *, exact: bool) -> float:
    """Return the trace of the hat matrix. Beside many rows, an estimate from probes will do."""
    rank = whitening.target.shape[1]
    if exact or rank <= _PROBES:
        return max(rank - whitening.penalty * float(np.square(whitening.matrix()).sum()), 1e-9)
    probes = generator(0, Stream.STARTS).choice([-1.0, 1.0], (_PROBES, rank))
    inverse_trace = float(np.square(whitening.restore(probes)).sum()) / _PROBES
    return max(rank - whitening.penalty * inverse_trace, 1e-9)


def _coefficients_and_errors(system: System, whitening: Whitening) -> tuple[Array, Array]:
    """The ridge solution, and each output's residual sum of squares."""
    coef = whitening.restore(whitening.target)
    explained = np.square(whitening.target).sum(axis=1)
    shrunk = whitening.penalty * np.square(coef).sum(axis=1)
    return coef, np.maximum(system.equations.y_squares - explained - shrunk, 0)
