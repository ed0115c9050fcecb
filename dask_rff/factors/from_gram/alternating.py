"""The best C, found inside every step on X (variable projection).

That leaves f a function of X alone. Plain alternation zigzags along its flat valleys, so the X
step is a short run of L-BFGS-B, on a non-negative matrix that is rescaled to the constraint
inside f.
"""

from typing import Protocol

import numpy as np
import scipy.optimize

from dask_rff.factors.from_gram.problem import Settings, Solution
from dask_rff.utils.arrays import Array

_ITERATIONS_PER_STEP = 40
# A slope below this share of f is rounding error.
_FLAT = 1e-9


class Coefficients(Protocol):
    """The convex problem in C that remains once the basis X is given."""

    # An iteration on X that lowers f by less than this share is not worth another.
    precision: float
    # The length of the first trial move of X, as a share of its largest entry.
    first_step: float

    def best(self, X: Array) -> Array:
        """Return the C that minimises f."""

    def gain(self, X: Array) -> tuple[float, Array]:
        """Return how far the best C lowers f, and (G0 - X C S) C', which is half its gradient."""


class AlternatingLeastSquares:
    """Minimises f from a given basis."""

    def __init__(self, coefficients: Coefficients, y_squares: float, settings: Settings) -> None:
        self._coefficients, self._y_squares, self._settings = coefficients, y_squares, settings

    def solve(self, basis: Array) -> Solution:
        settings = self._settings
        X = basis / settings.column_sizes(basis)
        value, slope = self._value_and_slope(X)
        history: list[float] = []
        converged = False
        while not converged and len(history) < settings.max_iter:
            before = value
            if settings.constraint != "fixed" and not self._is_stationary(X, value, slope):
                moved = self._improve(X, value)
                moved_value, moved_slope = self._value_and_slope(moved)
                if moved_value < value:
                    X, value, slope = moved, moved_value, moved_slope
            history.append(value)
            converged = value == before or settings.has_settled(before, value)
        return Solution(X, self._coefficients.best(X), history, converged)

    def _is_stationary(self, X: Array, value: float, slope: Array) -> bool:
        downhill = np.where(X > 0, np.abs(slope), -slope).max() * X.max()
        return bool(value == 0 or downhill <= _FLAT * value + 1e-14 * self._y_squares)

    def _improve(self, X: Array, value: float) -> Array:
        unit, ftol = X.max() * self._coefficients.first_step, self._coefficients.precision

        def relative(entries: Array) -> tuple[float, Array]:
            trial, slope = self._value_and_slope(entries.reshape(X.shape) * unit)
            return trial / value, slope.ravel() * (unit / value)

        result = scipy.optimize.minimize(
            relative,
            X.ravel() / unit,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(0, np.inf),
            options={"maxiter": _ITERATIONS_PER_STEP, "ftol": ftol, "gtol": _FLAT},
        )
        moved = result.x.reshape(X.shape) * unit
        return moved / self._settings.column_sizes(moved)

    def _value_and_slope(self, unscaled: Array) -> tuple[float, Array]:
        """f at the rescaled matrix and its best C, and the gradient for the unscaled matrix."""
        settings = self._settings
        sizes = settings.column_sizes(unscaled)
        X = unscaled / sizes
        if settings.constraint in ("l1", "l2") and not X.any(axis=0).all():
            # An empty column cannot be rescaled: send the line search back.
            return 2 * (self._y_squares + settings.basis_penalty(X)), np.zeros_like(X)
        gain, pull = self._coefficients.gain(X)
        own, neighbours = settings.smoothing_pulls(X)
        slope = 2 * (settings.overlap_pull(X) - pull) + own - neighbours
        if settings.constraint in ("l1", "l2"):
            slope -= (slope * X).sum(axis=0) * (X if settings.constraint == "l2" else 1)
        elif settings.constraint == "total":
            slope -= np.vdot(slope, X)
        error = max(self._y_squares - gain, 0)
        settings.report(f"objective {error:.7g}")
        return float(error + settings.basis_penalty(X)), slope / sizes
