"""The normal equations of ridge regression, and the choice of a factorisation for them.

The equations are C (S + penalty·I) = G0, for the coefficients C (P×D), the cross-product matrix
S = Z'Z (D×D) of the features, and G0 = Y'Z (P×D). The solvers of ridge and NMF call
`Equations.whiten`, which returns one of the factorisations of `whitening`.

There are D features and P outputs.
"""

from dataclasses import dataclass

import numpy as np

from dask_rff.numerics import lapack
from dask_rff.numerics.whitening import (
    CholeskyWhitening,
    SpectralWhitening,
    TridiagonalForm,
    TridiagonalWhitening,
    Whitening,
)
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

_EPSILON = float(np.finfo(np.float64).eps)
# The error of every computed eigenvalue, as a share of the largest one. A heuristic.
_EIGENVALUE_ERROR = 8 * _EPSILON
# So if the diagonal spans more than this ratio, the small features lose over half their digits in
# an orthogonal factorisation, though none in Cholesky's.
_MAX_DIAGONAL_RATIO = 1e8


@dataclass(frozen=True, eq=False)
class Equations:
    """The normal equations, with any factorisation that several penalties can share."""

    S: Array
    G0: Array
    # Each response's sum of squares, of length P.
    y_squares: Array
    # The size of the rounding error of S, as the D entries of a diagonal matrix.
    noise: Array
    # Whether many penalties are expected, so that one tridiagonal reduction of S pays off.
    has_many_penalties: bool = False

    @property
    def varying(self) -> Array:
        """For each feature, whether its sum of squares is above its rounding error."""
        return self.S.diagonal() > self.noise

    def exceeds(self, penalty: float, floor: Array) -> bool:
        """Whether S + penalty·I - diag(floor) is positive definite."""
        if self.has_many_penalties and self._eigenvalues_exceed(penalty, floor):
            return True
        return exceeds(self.S, penalty, floor)

    def whiten(self, penalty: float) -> Whitening:
        """Factorise S + penalty·I, by the fastest method that is accurate for it.

        If it is singular to within rounding error, the result leaves out the null directions.
        """
        # The error of the sums, plus that of factorising them.
        error = self.noise + len(self.S) * _EPSILON * self.S.diagonal()
        if self.exceeds(penalty, floor=error):
            if (
                self.has_many_penalties
                and not self._is_badly_scaled(penalty)
                and self._eigenvalues_exceed(penalty, floor=error)
            ):
                return TridiagonalWhitening(self._tridiagonal_form, penalty)
            factor = _shifted_cholesky(self.S, penalty)
            if factor is not None:
                return CholeskyWhitening(factor, self.G0, penalty)
        return self._whiten_singular(penalty, error)

    def _whiten_singular(self, penalty: float, error: Array) -> SpectralWhitening:
        """Whiten with only those eigenvectors of S whose eigenvalues are above the error."""
        if penalty == 0 and self._is_badly_scaled(0):
            # On a unit diagonal, no feature is lost for being small. The solution then has the
            # minimum norm in those units. Constant features get a scale of 0.
            is_varying = self.varying
            scales = is_varying / np.sqrt(np.where(is_varying, self.S.diagonal(), 1))
            eigenvalues, eigenvectors = _scaled_eigenpairs(self.S, scales)
            error = error * scales**2
        else:
            eigenvalues, eigenvectors = self._eigenpairs
        cutoff = max(error.max(), _EIGENVALUE_ERROR * eigenvalues[-1])
        n_null = int(np.searchsorted(eigenvalues, cutoff, side="right"))
        return SpectralWhitening(eigenvalues[n_null:], eigenvectors[:, n_null:], self.G0, penalty)

    def _is_badly_scaled(self, penalty: float) -> bool:
        """Whether the varying features' scales differ too much for an orthogonal factorisation."""
        diagonal = self.S.diagonal()[self.varying] + penalty
        return len(diagonal) > 0 and bool(diagonal.max() > _MAX_DIAGONAL_RATIO * diagonal.min())

    def _eigenvalues_exceed(self, penalty: float, floor: Array) -> bool:
        """Whether every eigenvalue of S + penalty·I is surely above every entry of `floor`."""
        form = self._tridiagonal_form
        lower_bound = form.smallest_eigenvalue - _EIGENVALUE_ERROR * form.largest_eigenvalue
        return lower_bound + penalty > floor.max()

    @cached_property
    def _tridiagonal_form(self) -> TridiagonalForm:
        return TridiagonalForm(self.S, self.G0)

    @cached_property
    def _eigenpairs(self) -> tuple[Array, Array]:
        return _scaled_eigenpairs(self.S, scales=np.ones(len(self.S)))


def exceeds(S: Array, penalty: float, floor: Array) -> bool:
    """Whether S + penalty·I - diag(floor) is positive definite, for a positive semidefinite S."""
    return penalty > floor.max() or _shifted_cholesky(S, penalty - floor) is not None


def _shifted_cholesky(S: Array, shift: Array | float) -> Array | None:
    """Return the lower Cholesky factor of S + diag(shift), or None if it has none."""
    # S is symmetric, so its transpose is the same matrix in the order that LAPACK works in.
    factor = S.T.copy(order="F")
    factor[np.diag_indices_from(factor)] += shift
    is_positive_definite = lapack.cholesky(factor)
    return factor if is_positive_definite else None


def _scaled_eigenpairs(S: Array, scales: Array) -> tuple[Array, Array]:
    """For W = diag(scales), return the ascending eigenvalues of W S W, and W times its vectors.

    One triangle of S is the workspace, and is restored from the other. So a singular solve holds
    no more memory than a Cholesky solve.
    """
    A = np.require(S, np.float64, ["C_CONTIGUOUS", "WRITEABLE"]).T
    diagonal = S.diagonal().copy()
    try:
        for j, scale in enumerate(scales):
            A[j:, j] *= scale * scales[j:]
        eigenvalues, eigenvectors = lapack.low_memory_eigenpairs(A)
    finally:
        for j, diagonal_entry in enumerate(diagonal):
            A[j, j] = diagonal_entry
            A[j + 1 :, j] = A[j, j + 1 :]
    eigenvectors *= scales[:, None]
    return eigenvalues, eigenvectors
