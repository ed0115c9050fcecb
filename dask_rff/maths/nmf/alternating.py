"""Least squares for C in closed form, inside every step on X (variable projection).

With X = U diag(s) V', the best C is V diag(1/s) T, where row q of T is the ridge solution for
the response U[:, q]'G0 with penalty alpha / s_q². That leaves f a function of X alone. Plain
alternation zigzags along its flat valleys, so the X step is a short run of L-BFGS-B, on a
non-negative matrix that is rescaled to the constraint inside f.
"""

from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.optimize

from dask_rff.maths.nmf.problem import Settings, Solution
from dask_rff.maths.whitening import Whitening
from dask_rff.utils.arrays import Array

_ITERATIONS_PER_STEP = 40
# Columns of X that are dependent to this degree count as one, so that C stays of usable size.
_SMALLEST_SINGULAR_VALUE = 1e-6
# A slope below this share of f is rounding error.
_FLAT = 1e-9


class AlternatingLeastSquares:
    """After the factorisation, an evaluation of f costs O(PQD).

    While every singular value of X gives the whitening's own penalty, as for X = I or for
    alpha = 0, its Cholesky factor is enough. Its spectrum is computed when that first fails.
    """

    def __init__(self, whitening: Whitening, y_squares: float, settings: Settings) -> None:
        self._whitening, self._y_squares, self._settings = whitening, y_squares, settings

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
        return Solution(X, self._coefficients(X), history, converged)

    def _is_stationary(self, X: Array, value: float, slope: Array) -> bool:
        downhill = np.where(X > 0, np.abs(slope), -slope).max() * X.max()
        return bool(value == 0 or downhill <= _FLAT * value + 1e-14 * self._y_squares)

    def _improve(self, X: Array, value: float) -> Array:
        unit = X.max()

        def relative(entries: Array) -> tuple[float, Array]:
            trial, slope = self._value_and_slope(entries.reshape(X.shape) * unit)
            return trial / value, slope.ravel() * (unit / value)

        result = scipy.optimize.minimize(
            relative,
            X.ravel() / unit,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(0, np.inf),
            options={"maxiter": _ITERATIONS_PER_STEP, "ftol": 1e-14, "gtol": _FLAT},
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
        U, s, Vt = _singular_parts(X)
        penalties = settings.alpha / s**2
        fits, sizes_of_fits = self._ridge_products(U, penalties)
        explained = U.T @ fits
        # (G0 - X C S) T', without S: the normal equations give the part along U.
        pull = fits - U @ (explained - penalties[:, None] * sizes_of_fits)
        own, neighbours = settings.smoothing_pulls(X)
        slope = 2 * (settings.overlap_pull(X) - pull / s @ Vt) + own - neighbours
        if settings.constraint in ("l1", "l2"):
            slope -= (slope * X).sum(axis=0) * (X if settings.constraint == "l2" else 1)
        elif settings.constraint == "total":
            slope -= np.vdot(slope, X)
        error = max(self._y_squares - np.trace(explained), 0)
        return float(error + settings.basis_penalty(X)), slope / sizes

    def _ridge_products(self, U: Array, penalties: Array) -> tuple[Array, Array]:
        """G0 T' and T T'."""
        if self._shares_penalty(penalties):
            fits, sizes = self._ridge_roots
            return fits.T @ (fits @ U), (sizes @ U).T @ (sizes @ U)
        rows = self._spectral_rows(U, penalties)
        return self._spectral_target @ rows.T, rows * self._whitening.lengths @ rows.T

    def _coefficients(self, X: Array) -> Array:
        U, s, Vt = _singular_parts(X)
        penalties = self._settings.alpha / s**2
        if self._shares_penalty(penalties):
            rows = U.T @ self._whitening.target
        else:
            rows = self._whitening.rotate(self._spectral_rows(U, penalties), back=True)
        return Vt.T / s @ self._whitening.restore(rows)

    def _shares_penalty(self, penalties: Array) -> bool:
        own = self._whitening.penalty
        return bool((np.abs(penalties - own) <= 1e-12 * own).all())

    def _spectral_rows(self, U: Array, penalties: Array) -> Array:
        lengths = self._whitening.lengths
        data_share = np.maximum(1 - self._whitening.penalty * lengths, 0)
        return U.T @ self._spectral_target / (data_share + penalties[:, None] * lengths)

    @cached_property
    def _spectral_target(self) -> Array:
        return self._whitening.rotate(self._whitening.target)

    @cached_property
    def _ridge_roots(self) -> tuple[Array, Array]:
        """The smallest R with R'R = A A', for A the whitened target and the ridge solution."""
        target = self._whitening.target
        ridge = self._whitening.restore(target)
        first, second = (scipy.linalg.qr(A.T, mode="raw")[1] for A in (target, ridge))
        return first, second


def _singular_parts(X: Array) -> tuple[Array, Array, Array]:
    U, s, Vt = np.linalg.svd(X, full_matrices=False)
    kept = s > _SMALLEST_SINGULAR_VALUE * s[0]
    return U[:, kept], s[kept], Vt[kept]
