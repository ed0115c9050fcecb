"""The optimal signed coefficients C for a basis W, without `l1`, for `alternating.py`.

They minimise ‖Y' - W C Z'‖² + alpha ‖C‖², and have a closed form. With the singular value
decomposition W = U diag(s) V',

    C = V diag(1/s) T,

where row q of T is the ridge solution for the response Y U[:, q], with the penalty alpha / s_q².

The ridge problems are solved through a `Whitening`: a matrix E with E'(S + λI)E = I, for S = Z'Z
and one penalty λ. Its `target` is G0 E, for G0 = Y'Z. Its `inverse_eigenvalues` are those of E'E,
which are 1 / (σ + λ) for the eigenvalues σ of S.

This is part of NMF with covariates and the squared loss. The *basis* W has a column for each of the
Q parts, and Q is the rank. There are D features and P columns of Y.

This serves `SignedNMF` and `SignedNMFClassifier`, and not `KernelRidge`.
"""

import numpy as np
import scipy.linalg

from dask_rff.factors.from_gram.alternating import Profile
from dask_rff.numerics.whitening import Whitening
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

# Singular values of W below this fraction of the largest are dropped, so that nearly dependent
# columns do not make C huge. A heuristic.
_MIN_SINGULAR_VALUE_RATIO = 1e-6
# Penalties that agree to this relative error differ only by rounding.
_PENALTY_TOLERANCE = 1e-12


class RidgeCoefficients:
    """A `CoefficientSolver`. Once S is factorised, each new basis costs O(PQD).

    While every singular value of W gives the whitening's own penalty, as for W = I or alpha = 0,
    its Cholesky factor is enough. Its eigenvectors are computed when that first fails.
    """

    # A closed form is exact up to rounding, and costs the same however far W moves.
    tolerance = 1e-14
    first_step_size = 1.0

    def __init__(self, whitening: Whitening, alpha: float) -> None:
        self._whitening = whitening
        self._alpha = alpha

    def optimal_coef(self, W: Array) -> Array:
        U, s, Vt = _truncated_svd(W)
        penalties = self._alpha / s**2
        if self._match_whitening(penalties):
            whitened_T = U.T @ self._whitening.target
        else:
            whitened_T = self._whitening.rotate(self._solve_in_eigenbasis(U, penalties), back=True)
        return Vt.T / s @ self._whitening.restore(whitened_T)

    def profile(self, W: Array) -> Profile:
        U, s, Vt = _truncated_svd(W)
        penalties = self._alpha / s**2
        G0_Tt, T_Tt = self._solution_products(U, penalties)
        explained = U.T @ G0_Tt
        # This is (G0 - W C S) T'. It needs no S, since by the normal equations
        # T S = U'G0 - diag(penalties) T.
        residual_products = G0_Tt - U @ (explained - penalties[:, None] * T_Tt)
        return Profile(float(np.trace(explained)), residual_products / s @ Vt)

    def _solution_products(self, U: Array, penalties: Array) -> tuple[Array, Array]:
        """Return G0 T' (P×Q) and T T' (Q×Q), without forming T."""
        if self._match_whitening(penalties):
            target_root = self._target_root
            solution_root = self._solution_root
            G0_Tt = target_root.T @ (target_root @ U)
            T_Tt = (solution_root @ U).T @ (solution_root @ U)
            return G0_Tt, T_Tt
        rotated_T = self._solve_in_eigenbasis(U, penalties)
        G0_Tt = self._rotated_target @ rotated_T.T
        T_Tt = rotated_T * self._whitening.inverse_eigenvalues @ rotated_T.T
        return G0_Tt, T_Tt

    def _match_whitening(self, penalties: Array) -> bool:
        """Whether all of these penalties are the one for which S was factorised."""
        factorised_penalty = self._whitening.penalty
        differences = np.abs(penalties - factorised_penalty)
        return bool((differences <= _PENALTY_TOLERANCE * factorised_penalty).all())

    def _solve_in_eigenbasis(self, U: Array, penalties: Array) -> Array:
        """Return T in whitened coordinates, rotated so that each ridge problem is diagonal."""
        inverse_eigenvalues = self._whitening.inverse_eigenvalues
        # These are σ / (σ + λ), the eigenvalues of E'SE.
        whitened_eigenvalues = np.maximum(1 - self._whitening.penalty * inverse_eigenvalues, 0)
        diagonals = whitened_eigenvalues + penalties[:, None] * inverse_eigenvalues
        return U.T @ self._rotated_target / diagonals

    @cached_property
    def _rotated_target(self) -> Array:
        """G0 E in the eigenvectors of E'E."""
        return self._whitening.rotate(self._whitening.target)

    @cached_property
    def _target_root(self) -> Array:
        """The `_triangular_root` of G0 E."""
        return _triangular_root(self._whitening.target)

    @cached_property
    def _solution_root(self) -> Array:
        """The `_triangular_root` of the ridge solution for every output, G0 (S + λI)⁻¹."""
        return _triangular_root(self._whitening.restore(self._whitening.target))


def _triangular_root(A: Array) -> Array:
    """Return R with R'R = A A', for a P×D matrix A. R has only min(P, D) rows."""
    _, R = scipy.linalg.qr(A.T, mode="raw")
    return R


def _truncated_svd(W: Array) -> tuple[Array, Array, Array]:
    """Return U, s and V' of W, without the directions whose singular values are negligible."""
    U, s, Vt = np.linalg.svd(W, full_matrices=False)
    is_large = s > _MIN_SINGULAR_VALUE_RATIO * s[0]
    return U[:, is_large], s[is_large], Vt[is_large]
