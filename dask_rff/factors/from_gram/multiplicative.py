"""Multiplicative updates for C = Cp - Cn and X (after Ding, Li and Jordan 2010)."""

import numpy as np

from dask_rff.factors.from_gram.problem import Settings, Solution
from dask_rff.utils.arrays import Array

_TINY = 1e-16


def _split(A: Array) -> tuple[Array, Array]:
    """The positive and negative parts of A."""
    positive = np.maximum(A, 0)
    return positive, positive - A


class MultiplicativeUpdates:
    """Each step costs four Q×D×D products, and converges slowly."""

    def __init__(self, S: Array, G0: Array, y_squares: float, settings: Settings) -> None:
        self._S_parts = _split(S)
        self._G0, self._y_squares, self._settings = G0, y_squares, settings

    def solve(self, basis: Array, positive: Array, negative: Array) -> Solution:
        settings = self._settings
        sizes = settings.column_sizes(basis)
        X = basis / sizes
        # Each part of C is stacked with its products by S₊ and S₋, which later steps reuse.
        Cp, Cn = (self._with_products(part * sizes[:, None]) for part in (positive, negative))
        history = [self._objective(X, Cp, Cn)]
        converged = False
        while not converged and len(history) <= settings.max_iter:
            M, (G_plus, G_minus) = X.T @ X, _split(X.T @ self._G0)
            Cp = self._update_part(Cp, Cn, M, G_plus, G_minus)
            Cn = self._update_part(Cn, Cp, M, G_minus, G_plus)
            if settings.constraint != "fixed":
                X = self._update_basis(X, *_signed(Cp, Cn))
                sizes = settings.column_sizes(X)
                X, Cp, Cn = X / sizes, Cp * sizes[:, None], Cn * sizes[:, None]
            history.append(self._objective(X, Cp, Cn))
            converged = settings.has_settled(*history[-2:])
        return Solution(X, Cp[0] - Cn[0], history[1:], converged)

    def _with_products(self, part: Array) -> Array:
        return np.stack([part, part @ self._S_parts[0], part @ self._S_parts[1]])

    def _update_part(self, own: Array, other: Array, M: Array, gain: Array, loss: Array) -> Array:
        alpha = self._settings.alpha
        up = gain + M @ (own[2] + other[1]) + alpha * other[0]
        down = loss + M @ (own[1] + other[2]) + alpha * own[0]
        return self._with_products(own[0] * up / (down + _TINY))

    def _update_basis(self, X: Array, C: Array, CS: Array) -> Array:
        (A_plus, A_minus), (H_plus, H_minus) = _split(self._G0 @ C.T), _split(CS @ C.T)
        own, neighbours = self._settings.smoothing_pulls(X)
        up = A_plus + X @ H_minus + neighbours
        down = A_minus + X @ H_plus + self._settings.overlap_pull(X) + own
        return X * up / (down + _TINY)

    def _objective(self, X: Array, Cp: Array, Cn: Array) -> float:
        C, CS = _signed(Cp, Cn)
        error = self._y_squares + np.vdot(C, X.T @ X @ CS - 2 * X.T @ self._G0)
        penalty = self._settings.alpha * np.vdot(C, C) + self._settings.basis_penalty(X)
        return float(max(error, 0) + penalty)


def _signed(Cp: Array, Cn: Array) -> tuple[Array, Array]:
    """C and C S."""
    C, times_plus, times_minus = Cp - Cn
    return C, times_plus - times_minus
