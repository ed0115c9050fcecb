"""The best signed C for a basis X without `l1`, which has a closed form.

With X = U diag(s) V', the best C is V diag(1/s) T, where row q of T is the ridge solution for
the response U[:, q]'G0 with penalty alpha / s_q².
"""

import numpy as np
import scipy.linalg

from dask_rff.numerics.whitening import Whitening
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# Columns of X that are dependent to this degree count as one, so that C stays of usable size.
_SMALLEST_SINGULAR_VALUE = 1e-6


class RidgeCoefficients:
    """After the factorisation of S, the best C for another X costs O(PQD).

    While every singular value of X gives the whitening's own penalty, as for X = I or for
    alpha = 0, its Cholesky factor is enough. Its spectrum is computed when that first fails.
    """

    precision, first_step = 1e-14, 1.0

    def __init__(self, whitening: Whitening, alpha: float) -> None:
        self._whitening, self._alpha = whitening, alpha

    def gain(self, X: Array) -> tuple[float, Array]:
        U, s, Vt = _singular_parts(X)
        penalties = self._alpha / s**2
        fits, sizes_of_fits = self._ridge_products(U, penalties)
        explained = U.T @ fits
        # (G0 - X C S) T', without S: the normal equations give the part along U.
        pull = fits - U @ (explained - penalties[:, None] * sizes_of_fits)
        return float(np.trace(explained)), pull / s @ Vt

    def best(self, X: Array) -> Array:
        U, s, Vt = _singular_parts(X)
        penalties = self._alpha / s**2
        if self._shares_penalty(penalties):
            rows = U.T @ self._whitening.target
        else:
            rows = self._whitening.rotate(self._spectral_rows(U, penalties), back=True)
        return Vt.T / s @ self._whitening.restore(rows)

    def _ridge_products(self, U: Array, penalties: Array) -> tuple[Array, Array]:
        """G0 T' and T T'."""
        if self._shares_penalty(penalties):
            fits, sizes = self._ridge_roots
            return fits.T @ (fits @ U), (sizes @ U).T @ (sizes @ U)
        rows = self._spectral_rows(U, penalties)
        return self._spectral_target @ rows.T, rows * self._whitening.lengths @ rows.T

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
