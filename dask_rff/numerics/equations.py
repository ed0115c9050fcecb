"""The normal equations C (S + penalty·I) = G0, and the factorisation that suits them."""

from dataclasses import dataclass

import numpy as np

from dask_rff.numerics import lapack
from dask_rff.numerics.whitening import (
    CholeskyWhitening,
    SpectralWhitening,
    Tridiagonal,
    TridiagonalWhitening,
    Whitening,
)
from dask_rff.utils.arrays import Array
from dask_rff.utils.caching import cached_property

_EPSILON = float(np.finfo(np.float64).eps)
# Eigenvalues err by epsilons of the largest, so features of very unlike scales need Cholesky.
_WIDEST_SPREAD = 1e8


def _cholesky(S: Array, added: Array | float) -> Array | None:
    """The lower factor of S plus a diagonal, or None if that is not positive definite."""
    # S is symmetric, so its transpose is the same matrix in the order LAPACK works in.
    shifted = S.T.copy(order="F")
    shifted[np.diag_indices_from(shifted)] += added
    return shifted if lapack.cholesky(shifted) else None


def exceeds(S: Array, penalty: float, floor: Array) -> bool:
    """Whether S + penalty·I is above the diagonal matrix `floor` in every direction."""
    return penalty > floor.max() or _cholesky(S, penalty - floor) is not None


@dataclass(frozen=True, eq=False)
class Equations:
    """S, G0, each output's ‖y‖², and the size of the rounding error of S along each feature.

    With `shared`, many penalties are expected, and one reduction of S serves them all.
    """

    S: Array
    G0: Array
    y_squares: Array
    noise: Array
    shared: bool = False

    def exceeds(self, penalty: float, floor: Array) -> bool:
        if self.shared and self._least_eigenvalue + penalty > floor.max():
            return True
        return exceeds(self.S, penalty, floor)

    @property
    def varying(self) -> Array:
        """Which features have a sum of squares above its rounding error."""
        return self.S.diagonal() > self.noise

    def has_unlike_scales(self, penalty: float) -> bool:
        sizes = self.S.diagonal()[self.varying] + penalty
        return len(sizes) > 0 and bool(sizes.max() > _WIDEST_SPREAD * sizes.min())

    def whiten(self, penalty: float) -> Whitening:
        floor = self.noise + len(self.S) * _EPSILON * self.S.diagonal()
        if self.exceeds(penalty, floor):
            reduced = self.shared and not self.has_unlike_scales(penalty)
            if reduced and self._least_eigenvalue + penalty > floor.max():
                return TridiagonalWhitening(self._reduced, penalty)
            if (factor := _cholesky(self.S, penalty)) is not None:
                return CholeskyWhitening(factor, self.G0, penalty)
        if penalty == 0 and self.has_unlike_scales(0):
            # At one scale, no feature is lost for being small. The norm is least at that scale.
            units = self.varying / np.sqrt(np.where(self.varying, self.S.diagonal(), 1))
            (values, vectors), floor = _eigenpairs(self.S, units), floor * units**2
        else:
            values, vectors = self._spectrum
        hidden = max(floor.max(), 8 * _EPSILON * values[-1])
        first = int(np.searchsorted(values, hidden, side="right"))
        return SpectralWhitening(values[first:], vectors[:, first:], self.G0, penalty)

    @property
    def _least_eigenvalue(self) -> float:
        return self._reduced.smallest - 8 * _EPSILON * self._reduced.largest

    @cached_property
    def _reduced(self) -> Tridiagonal:
        return Tridiagonal(self.S, self.G0)

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        return _eigenpairs(self.S, np.ones(len(self.S)))


def _eigenpairs(S: Array, units: Array) -> tuple[Array, Array]:
    """Return the eigenvalues of S in these units, and their vectors in the original ones.

    One triangle of S is the workspace, and is restored from the other. So a singular solve holds
    no more memory than a Cholesky solve.
    """
    A, diagonal = np.require(S, np.float64, ["C_CONTIGUOUS", "WRITEABLE"]).T, S.diagonal().copy()
    try:
        for j, unit in enumerate(units):
            A[j:, j] *= unit * units[j:]
        values, vectors = lapack.lean_eigenpairs(A)
    finally:
        for j, entry in enumerate(diagonal):
            A[j, j], A[j + 1 :, j] = entry, A[j, j + 1 :]
    vectors *= units[:, None]
    return values, vectors
